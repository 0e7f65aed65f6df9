"""Collects the content that a failed step's error text may quote, so that an exporter can remove it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from adktrace.core.content import Content, FunctionCall
from adktrace.core.monitoring import ReadonlyContext
from adktrace.core.steps import Detail, ModelDetail, PrivateValue, StateChange, ToolDetail


def iterate_step_values(detail: Detail, state_changes: Iterable[StateChange]) -> Iterator[PrivateValue]:
    """Yield the arguments and messages in `detail`, and both values of each of `state_changes`."""
    if isinstance(detail, ToolDetail):
        yield from _iterate_call_values(detail.call)
    elif isinstance(detail, ModelDetail):
        for content in detail.contents:
            yield from _iterate_message_values(content)
    for change in state_changes:
        yield PrivateValue("state", change.key, change.before)
        yield PrivateValue("state", change.key, change.after)


def iterate_context_values(ctx: ReadonlyContext) -> Iterator[PrivateValue]:
    """Yield the user's message and the state values of `ctx`."""
    yield from _iterate_message_values(ctx.user_content)
    for key, value in ctx.state.items():
        yield PrivateValue("state", key, value)


def iterate_argument_values(args: Mapping[str, Any]) -> Iterator[PrivateValue]:
    """Yield the arguments `args` of a tool call or a task."""
    for name, value in args.items():
        yield PrivateValue("argument", name, value)


def deduplicate_values(values: Iterable[PrivateValue]) -> tuple[PrivateValue, ...]:
    """Return the first of `values` for each value object, so that no large value is searched twice."""
    values_by_id: dict[int, PrivateValue] = {}
    for value in values:
        values_by_id.setdefault(id(value.value), value)
    return tuple(values_by_id.values())


def _iterate_call_values(call: FunctionCall) -> Iterator[PrivateValue]:
    yield from iterate_argument_values(call.args) if isinstance(call.args, Mapping) else ()
    yield PrivateValue("argument", "", call.malformed_args)


def _iterate_message_values(content: Content | None) -> Iterator[PrivateValue]:
    # A callback may have put any object into a model request.
    for part in content.parts if isinstance(content, Content) else ():
        yield PrivateValue("message", "", part.text)
        if part.function_call is not None:
            yield from _iterate_call_values(part.function_call)
        if part.function_response is not None:
            yield PrivateValue("result", part.function_response.name, part.function_response.response)
