"""Finds the spans that a console exporter printed among the other lines of a program's output."""

import json
import re
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from adktrace.otlp.errors import BadRequestError

# Control characters before the first span indicate protobuf, whose attributes may quote a program's output.
_CONSOLE_OUTPUT = re.compile(
    r"""[^\x00-\x06\x0e-\x1a]*?\{[ \t]*+[\r\n]++
    (?:[ ]{4}"name":[ ][^\r\n]*+[\r\n]++[ ]{4}"context":[ ]\{|[ ]{2}(?:resource|traceId):[ ])""",
    re.VERBOSE,
)
_is_first_field = re.compile(r'    "name": |  (?:resource|traceId): ').match
_COLOR_CODE = re.compile(r"\x1b\[[\d;]*+m")

# The syntax of Node.js's `util.inspect` that differs from JSON.
_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|`(?:[^`\\\n]|\\.)*+`"""
_INSPECT_TOKEN = re.compile(
    rf"""(?P<strings>(?:{_STRING})(?:[ ]\+\s++(?:{_STRING}))*+)(?:\.\.\.[ ]\d++[ ]more[ ]characters?)?
    | (?P<omitted>,\s++\.\.\.[ ]\d++[ ]more[ ]items?|\[Object:[ ]null[ ]prototype\][ ](?=\{{)
        |[A-Z]\w*+(?:\(\d++\))?[ ](?=[{{\[]))
    | (?P<key>[A-Za-z_$][\w$]*+(?=:))
    | (?P<null>undefined|\[[A-Z][^\[\]\n]*+\])
    | (?P<arrow>=>)
    | \w++""",
    re.VERBOSE,
)
_STRING_LITERAL = re.compile(_STRING)
_ESCAPE = re.compile(r"\\(?:x([0-9A-Fa-f]{2})|u([0-9A-Fa-f]{4})|(.))")
_CONTROL_CHARACTERS = {"b": "\b", "t": "\t", "n": "\n", "f": "\f", "r": "\r"}


def is_console_output(prefix: str) -> bool:
    """Return whether a file that starts with `prefix` is text in which a console exporter printed a span."""
    return _CONSOLE_OUTPUT.match(prefix) is not None


def read_printed_objects(file: IO[str], max_length: int) -> Iterator[Any]:
    """Yield each object in `file` that starts like a span. Raise BadRequestError if one is invalid or too long."""
    lines: list[str] = []
    previous_line, length, first_line_number = "", 0, 0
    for line_number, colored_line in enumerate(iter(partial(file.readline, max_length), ""), 1):
        line = _COLOR_CODE.sub("", colored_line).rstrip()
        if lines:
            lines.append(line)
            if (length := length + len(colored_line)) > max_length:
                raise BadRequestError(f"The span at line {first_line_number} is over {max_length >> 20} MiB.")
            if line == "}":
                yield _parse_object("\n".join(lines), first_line_number)
                lines = []
        elif previous_line.endswith("{") and not previous_line.startswith(" ") and _is_first_field(line):
            lines, length, first_line_number = ["{", line], len(line), line_number - 1
        previous_line = line
    if lines:
        raise BadRequestError(f"The span at line {first_line_number} is truncated.")


def _parse_object(text: str, line_number: int) -> Any:
    is_json = text.startswith('{\n    "')
    try:
        return json.loads(text if is_json else _INSPECT_TOKEN.sub(_convert_token, text))
    except ValueError, RecursionError:
        raise BadRequestError(f"The span at line {line_number} is malformed, or has other output inside it.") from None


def _convert_token(token: re.Match[str]) -> str:
    match token.lastgroup:
        case "strings":
            literals = _STRING_LITERAL.findall(token["strings"])
            return json.dumps("".join(_ESCAPE.sub(_decode_escape, literal[1:-1]) for literal in literals))
        case "key":
            return json.dumps(token[0])
        case "omitted":
            return ""
        case "null":
            return "null"
        case "arrow":
            return ":"
    return token[0]


def _decode_escape(escape: re.Match[str]) -> str:
    return _CONTROL_CHARACTERS.get(escape[3], escape[3]) if escape[3] else chr(int(escape[1] or escape[2], 16))
