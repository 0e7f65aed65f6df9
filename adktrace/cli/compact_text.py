"""Formats turns as compact text for a language model.

Text from spans is untrusted, so it is quoted and escaped, and can never start a line of its own.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from adktrace.cli.output import escape_text, format_cost, format_total_cost
from adktrace.semconv import attributes as names
from adktrace.sidecar.debugger.analysis import SpanNode
from adktrace.sidecar.debugger.conversation import parse_conversation
from adktrace.sidecar.debugger.formatting import format_duration, format_value
from adktrace.sidecar.storage.results.turns import TurnDetail, TurnSpan, TurnSummary

MAX_PAGE_BYTES = 9000

_MAX_QUOTE_LENGTH = 200
_MAX_CONTENT_LENGTH = 1500
_MAX_LINE_BYTES = MAX_PAGE_BYTES - 200
_MAX_INDENT_LEVELS = 6
_MAX_ITEMS = 20
_IDENTIFIER = re.compile(r"[\w.:/@+-]{1,200}", re.ASCII)
_NAME_PREFIX = re.compile(r"\A(?:chat|generate_content|execute_tool|invoke_agent|invoke_runner|request_permission) ")


def quote_text(text: str, max_length: int = _MAX_QUOTE_LENGTH) -> str:
    """Return an identifier unchanged, and any other `text` on one line, in quotes, truncated to `max_length`."""
    if _IDENTIFIER.fullmatch(text):
        return text
    escaped = escape_text(text[:max_length].replace("\\", "\\\\").replace('"', '\\"')).plain
    return f'"{escaped}"{"..." if len(text) > max_length else ""}'


def paginate_lines(lines: Sequence[str], offset: int = 0) -> str:
    """Join the `lines` from index `offset` that fit in MAX_PAGE_BYTES, and name the offset of the rest."""
    page, remaining_bytes = [], _MAX_LINE_BYTES + 1
    for index, line in enumerate(lines[offset:], offset):
        encoded = line.encode()[:_MAX_LINE_BYTES]
        if (remaining_bytes := remaining_bytes - len(encoded) - 1) < 0:
            page.append(f"{len(lines) - index} more lines: call again with offset={index}")
            break
        page.append(encoded.decode(errors="ignore"))
    return "\n".join(page) or f"offset={offset} is past the last of {len(lines)} lines"


def format_turn_line(turn: TurnSummary) -> str:
    """Return one line with the id, outcome, usage, labels, findings and scores of `turn`."""
    counts = {"model_calls": turn.model_calls, "tool_calls": turn.tool_calls, "tool_errors": turn.tool_errors}
    identifiers = {"agent": turn.agent, "user": turn.user_id}
    fields = [
        quote_text(turn.turn_id, len(turn.turn_id)),
        f"{turn.started_at:%Y-%m-%dT%H:%M:%SZ}",
        turn.outcome,
        _format_compact_duration(turn.duration_ms),
        format_total_cost(turn, compact=True),
        *(f"{name}={count}" for name, count in counts.items() if count),
        *(f"{name}={quote_text(value)}" for name, value in identifiers.items() if value),
        _format_list("labels", [f"{quote_text(key)}={quote_text(value, 60)}" for key, value in turn.labels.items()]),
        _format_list("findings", sorted({finding.kind for finding in turn.findings})),
        _format_list("scores", [f"{quote_text(score.name)}={score.value:g}" for score in turn.scores]),
    ]
    return " ".join(filter(None, fields))


def format_turn_lines(turn: TurnDetail, nodes: Sequence[SpanNode]) -> Iterator[str]:
    """Yield the summary of `turn`, and a line for each notable one of its `nodes`, numbered by its index."""
    numbers = {node.span.span_id: number for number, node in enumerate(nodes)}
    yield format_turn_line(turn)
    yield f"service={quote_text(turn.service)} session={quote_text(turn.session_id or '-')}"
    for finding in turn.findings:
        yield f"finding {finding.kind} at step {numbers.get(finding.span_id, '?')}: {quote_text(finding.message, 400)}"
    yield from (
        f"comment on {quote_text(item.name)}: {quote_text(item.comment)}" for item in turn.scores if item.comment
    )
    yield "steps (number, kind, name, duration, tokens in>out, cost), without routine callbacks and permissions:"
    first_numbers: dict[str, int] = {}
    for number, node in enumerate(nodes):
        if not _is_notable(node.span):
            continue
        line = f"{number:<3} {' ' * min(node.depth, _MAX_INDENT_LEVELS)}{_format_step(node.span)}"
        if error := node.span.error:
            text = quote_text(": ".join(filter(None, (error.type, error.message))))
            first_number = first_numbers.setdefault(text, number)
            line += f" {text}" if first_number == number else f" as {first_number}"
        yield line


def format_step_lines(span: TurnSpan) -> Iterator[str]:
    """Yield the error, messages and attributes of `span`."""
    yield f"{_format_step(span)} span_id={span.span_id}"
    if span.error:
        yield f"error {quote_text(span.error.type)} {quote_text(span.error.message, _MAX_CONTENT_LENGTH)}"
        # The innermost frames are last.
        yield f"stack {quote_text(span.error.stack[-_MAX_CONTENT_LENGTH:], _MAX_CONTENT_LENGTH)}"
    for key, value in span.attributes.items():
        yield f"{quote_text(key)}={quote_text(format_value(value, indent=False))}"
    for part in parse_conversation(span):
        heading = f"{quote_text(part.role)} {quote_text(part.label or 'text')}"
        yield f"{heading}: {quote_text(part.text, _MAX_CONTENT_LENGTH)}"


def _is_notable(span: TurnSpan) -> bool:
    if span.outcome != "ok" or span.changed_keys or (span.duration_ms or 0) >= 1000:
        return True
    if span.step == "permission":
        return names.PERMISSION_APPROVER in span.attributes
    return span.counted and span.step != "callback"


def _format_step(span: TurnSpan) -> str:
    name = quote_text(_NAME_PREFIX.sub("", span.name), 60)
    fields = [span.step or "span", name, _format_compact_duration(span.duration_ms)]
    if span.step == "model" and span.counted and span.outcome == "ok":
        tokens = ">".join("?" if count is None else str(count) for count in (span.input_tokens, span.output_tokens))
        fields += [tokens, format_cost(span.cost_usd)]
    if span.outcome != "ok":
        fields.append(quote_text(span.status or span.outcome))
    fields += [
        _format_list("changed", map(quote_text, span.changed_keys)),
        quote_text(span.location) if span.location else "",
    ]
    return " ".join(filter(None, fields))


def _format_compact_duration(duration_ms: float | None) -> str:
    return format_duration(duration_ms).replace(" ", "")


def _format_list(name: str, items: Iterable[str]) -> str:
    items = list(items)
    return f"{name}[{' '.join(items[:_MAX_ITEMS])}{' ...' * (len(items) > _MAX_ITEMS)}]" if items else ""
