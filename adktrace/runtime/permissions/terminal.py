"""The prompter that reads approvals from the controlling terminal."""

import asyncio
import getpass
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Windows has no termios, and this module must be importable there.
lazy import termios

from adktrace.core.permissions import Approval, PermissionRequest, Remember, ToolAccess
from adktrace.runtime.permissions.prompters import PrompterUnavailableError

POLL_INTERVAL_SECONDS = 0.05
MAX_FIELD_LENGTH = 500
SCOPE_BY_CHOICE: dict[str, Remember | None] = {
    "y": None,
    "yes": None,
    "s": "session",
    "session": "session",
    "a": "user",
    "always": "user",
}


class _Terminal:
    """Serializes the prompts of all threads and event loops in the process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._expired_count = 0

    async def request_approval(self, request: PermissionRequest) -> Approval:
        """Wait for earlier prompts to finish, then display `request` and read the response."""
        with _open_terminal() as terminal_fd:
            while not self._lock.acquire(blocking=False):
                await asyncio.sleep(POLL_INTERVAL_SECONDS)
            try:
                approval = await self._read_approval(terminal_fd, request)
                self._expired_count = 0
                return approval
            except asyncio.CancelledError:
                self._expired_count += 1
                with suppress(OSError):
                    os.write(terminal_fd, b"\nNo response, so this request is denied.\n")
                raise
            finally:
                self._lock.release()

    async def _read_approval(self, terminal_fd: int, request: PermissionRequest) -> Approval:
        # The user may be about to respond to a prompt that just expired. Requiring a sequence number that only this
        # prompt displays prevents a late response from approving this request.
        sequence_number = str(self._expired_count + 1) if self._expired_count else ""
        choices = (
            f"Allow? y{sequence_number} = once, s{sequence_number} = this session, "
            f"a{sequence_number} = always for this user, n = no: "
        )
        _discard_pending_input(terminal_fd)
        await _write_text(terminal_fd, _format_request(request) + choices)
        while True:
            user_input = (await _read_line(terminal_fd)).strip().lower()
            if user_input in ("", "n", "no", f"n{sequence_number}"):
                return Approval(False, by=_get_login_name())
            choice = user_input.removesuffix(sequence_number)
            if user_input.endswith(sequence_number) and choice in SCOPE_BY_CHOICE:
                return Approval(True, SCOPE_BY_CHOICE[choice], _get_login_name())
            await _write_text(
                terminal_fd, ("An earlier request expired; this is a new one. " if sequence_number else "") + choices
            )


_terminal = _Terminal()


async def terminal_prompter(request: PermissionRequest) -> Approval:
    """Prompt for approval on the terminal attached to standard input, one request at a time.

    Args:
        request: The request to display.

    Returns:
        The user's response, with `by` set to the login name.

    Raises:
        PrompterUnavailableError: Standard input is not a terminal, or the process is a background job. Permissions
            then denies the request with `decided_by="no_prompter"`.
    """
    return await _terminal.request_approval(request)


def _format_request(request: PermissionRequest) -> str:
    lines = [
        f"Permission request from {request.agent_name or 'an agent'}",
        f"  user:    {request.user_id}, session {request.session_id}",
        f"  tool:    {request.tool_name}",
        f"  reason:  {_truncate_field(str(request.reason))}",
        f"  action:  {request.action}",
    ]
    if isinstance(request.access, ToolAccess):
        # Arguments are truncated individually, so that a long one cannot hide the next.
        arguments = (f"{name}={value!r}" for name, value in (request.tool_args or {}).items())
        lines += [f"  with:    {_truncate_field(argument)}" for argument in arguments]
    return "".join(f"\n{_escape_unprintable(line)}" for line in lines) + "\n"


def _truncate_field(text: str) -> str:
    return text if len(text) <= MAX_FIELD_LENGTH else f"{text[:MAX_FIELD_LENGTH]}..."


def _escape_unprintable(text: str) -> str:
    """Escape the characters in `text` that could move the cursor, start a line or reorder the text."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def _get_login_name() -> str | None:
    try:
        return getpass.getuser()
    except KeyError, OSError:
        return None


@contextmanager
def _open_terminal() -> Iterator[int]:
    """Open a separate file descriptor for the terminal, so that O_NONBLOCK does not affect standard input."""
    try:
        terminal_fd = os.open(os.ttyname(sys.stdin.fileno()), os.O_RDWR | os.O_NONBLOCK | os.O_NOCTTY)
    except AttributeError, OSError, ValueError:
        raise PrompterUnavailableError("Standard input is not a terminal. In a server, use SessionPrompter.") from None
    try:
        # The kernel stops a background job that reads from or configures the terminal.
        with suppress(OSError):
            if os.tcgetpgrp(terminal_fd) != os.getpgrp():
                raise PrompterUnavailableError("The process is a background job. Move it to the foreground.")
        yield terminal_fd
    finally:
        os.close(terminal_fd)


def _discard_pending_input(terminal_fd: int) -> None:
    termios.tcflush(terminal_fd, termios.TCIFLUSH)


async def _write_text(terminal_fd: int, text: str) -> None:
    data = text.encode(sys.stdin.encoding, "backslashreplace")
    while data:
        try:
            data = data[os.write(terminal_fd, data) :]
        except BlockingIOError:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)


async def _read_line(terminal_fd: int) -> str:
    line = b""
    while not line.endswith((b"\n", b"\r")):
        try:
            chunk = os.read(terminal_fd, 1024)
        except BlockingIOError:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            continue
        if not chunk:
            return ""
        line += chunk
    return line.decode(errors="replace")
