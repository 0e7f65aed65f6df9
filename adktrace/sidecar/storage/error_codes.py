"""Finds the status and error codes in an error message, and ignores its ids and quantities."""

import re
from http import HTTPStatus

_MAX_CODES = 3
_FAILURE_STATUSES = [status for status in HTTPStatus if status >= HTTPStatus.BAD_REQUEST]
_STATUS = "|".join(str(status.value) for status in _FAILURE_STATUSES)
_STATUS_PHRASE = "|".join(re.escape(status.phrase) for status in _FAILURE_STATUSES)
_NOT_A_QUANTITY = r"(?![\w/-]|[.,:]\d|[ ]?(?:%|(?i:ms|s|sec|seconds?|bytes?|[kmg]i?b|rows|items|tokens|times)\b))"

_CODE_PATTERN = re.compile(
    rf"""
    # "status_code=503", "[Errno 111]", "SQLSTATE 40P01", "exit code 2", "StatusCode.UNAVAILABLE"
    (?i:status|errno|sqlstate|error|signal|(?:status|error|exit|return|response|with)[ _]?code|(?<!\w\ )\bcode)
        \W{{1,4}}?(-?(?:\d[\dA-Z]{{0,5}}|[A-Z][A-Z_\d]{{3,40}}))(?:{_NOT_A_QUANTITY})
    # "HTTP/1.1 503", "Request failed: 503", "(503)", "answered 503"
    | (?:^|[:(\[=]\ ?|(?i:\bhttp(?:/[\d.]+)?|answered|returned|responded|failed|with|got|received|response)\ )
        ({_STATUS})(?:{_NOT_A_QUANTITY})
    # "503 Service Unavailable", but not "order 404 not found"
    | (?<![\w-])({_STATUS})\ (?:{_STATUS_PHRASE}|Client\ Error|Server\ Error)
    # "ORA-00060", "E11000", "ECONNRESET"
    | \b((?:ORA|PLS|TNS|DPI|DPY|SQL|ERR)-?\d{{3,5}}[A-Z]?|E\d{{4,5}}|E(?:CONN|HOST|NET|TIMED|NO|ACC|PIPE|AI_)[A-Z]*)\b
    # Any other vendor's code, as the label of the message: "AADSTS50076: ..."
    | (?:^|:\ |\[)([A-Z]{{2,8}}-?\d{{3,6}})[:\]]
    # The first argument of a database driver's exception: "(1213, 'Deadlock found')"
    | \((\d{{4,5}}),\ ["']
    """,
    re.VERBOSE,
)


def find_error_codes(message: str) -> str:
    """Return the first distinct codes in `message`, separated by spaces."""
    codes = dict.fromkeys(match[match.lastindex or 0] for match in _CODE_PATTERN.finditer(message))
    return " ".join(list(codes)[:_MAX_CODES])
