"""Calls a sync or async prompter without letting it block the event loop, the timeout or process exit."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import get_args

from adktrace.core.permissions import Approval, PermissionRequest, Remember
from adktrace.core.threads import run_in_thread

Prompter = Callable[[PermissionRequest], bool | Approval | Awaitable[bool | Approval]]

CANCEL_TIMEOUT_SECONDS = 1.0
"""How long to wait for a cancelled prompter to remove its prompt."""

_prompt_tasks: set[asyncio.Task[Approval | Exception]] = set()


class PrompterUnavailableError(RuntimeError):
    """The prompter cannot display a prompt, for example because there is no terminal."""


def to_approval(value: object) -> Approval:
    """Validate `value`, a bool or an Approval, and return it as an Approval.

    Other types raise TypeError instead of being tested for truth, because the string "no" is truthy.
    """
    if isinstance(value, bool):
        return Approval(value)
    if not isinstance(value, Approval):
        raise TypeError(f"The answer must be True, False or an Approval, got {type(value).__name__}.")
    if not isinstance(value.allow, bool):
        raise TypeError(f"Approval.allow must be True or False, got {type(value.allow).__name__}.")
    if value.remember is not None and value.remember not in get_args(Remember):
        raise ValueError(f'Approval.remember must be None, "session", "user" or "global", got {value.remember!r}.')
    return Approval(value.allow, value.remember, None if value.by is None else str(value.by))


async def run_prompter(
    prompter: Prompter, request: PermissionRequest, timeout: float | None
) -> Approval | Exception | None:
    """Call `prompter` with `request`. Return its approval, the exception it raised, or None after `timeout` seconds."""
    # In a separate task, a prompter that suppresses CancelledError cannot turn a timeout into an approval.
    task = asyncio.create_task(_call_prompter(prompter, request), name="adktrace-prompt")
    _prompt_tasks.add(task)
    task.add_done_callback(_prompt_tasks.discard)
    try:
        await asyncio.wait([task], timeout=timeout)
        if not task.done():
            return None
        return RuntimeError("The prompter was cancelled before it returned.") if task.cancelled() else task.result()
    finally:
        if task.cancel():
            await asyncio.wait([task], timeout=CANCEL_TIMEOUT_SECONDS)


async def _call_prompter(prompter: Prompter, request: PermissionRequest) -> Approval | Exception:
    try:
        is_async = inspect.iscoroutinefunction(prompter) or inspect.iscoroutinefunction(type(prompter).__call__)
        value = prompter(request) if is_async else await run_in_thread(partial(_call_sync_prompter, prompter, request))
        return to_approval(await value if inspect.isawaitable(value) else value)
    except Exception as error:  # noqa: BLE001 - User code; the caller logs the error and denies the request.
        return error
    except SystemExit:
        return RuntimeError("The prompter raised SystemExit.")


def _call_sync_prompter(prompter: Prompter, request: PermissionRequest) -> object:
    # Python aborts if it closes stdin at exit while input() is reading it. This reference keeps stdin open.
    _stdin = sys.stdin
    try:
        return prompter(request)
    except Exception:
        raise
    except BaseException as error:  # noqa: BLE001 - Converted, so that it cannot stop the event loop.
        raise RuntimeError(f"The prompter raised {type(error).__name__}.") from None
