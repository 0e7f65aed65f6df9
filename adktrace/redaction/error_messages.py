"""Removal of the user input that validators, parsers and databases quote in error messages."""

import re

OMITTED = "…"

_QUOTED_INPUT = re.compile(
    "|".join(
        [
            # pydantic: a custom validator's message may span several lines, and ends at "[type=".
            r"(?:Value error,|Assertion failed,|Input tag ')(?:(?s:.){0,1000}?\[type=)?.*",
            r",? ?input_value=(?:(?s:.{0,80}?), input_type=)?.*",
            # JSON error reports. The end of a multi-line value cannot be detected, so the rest is removed.
            r""",? ?["'](?:input|received|failed_generation)\\*["']: ?(?:[\[{]?\r?\n(?s:.*)|.*)""",
            # jsonschema
            r"^.*(?=\n\nFailed validating )|\bOn instance\b.*:\n(?s:.*)",
            # SQLAlchemy and PostgreSQL
            r"(?<=\[parameters: ).*|(?<=Failing row contains ).*",
            r"(?<=\)=\().*?(?=\) (?:already exists|is not present)|$)|(?<=Duplicate entry )'.*?(?= for key |$)",
        ]
    ),
    re.MULTILINE,
)
_INPUT_AFTER_PHRASE = re.compile(
    r"(invalid literal for int\(\) with base \d+: |could not convert string to float: |Invalid isoformat string: "
    r"|unconverted data remains: |invalid input syntax for type [\w ]{1,40}: "
    r"|invalid input for query argument \$\d+: ).*"
)
# Agent frameworks and zod: the rest is a payload of unknown format.
_PAYLOAD_AFTER_PREFIX = re.compile(
    r"(Invalid JSON when parsing |Invalid JSON input for tool [^\s:]{1,200}: |Model refused to produce output: "
    r"|, body:(?=\n|\\n)|, received (?=['\"])).*",
    re.DOTALL,
)
_INPUT_BEFORE_PHRASE = re.compile(
    r"""(?<![^\s(])(?:'[^'\n]*+'|"[^"\n]*+")"""
    r"(?= (?:is not a valid|does not match format|does not appear to be) )"
)


def remove_quoted_input(text: str) -> str:
    """Replace each quoted input value in the error message `text` with `OMITTED`."""
    text = _PAYLOAD_AFTER_PREFIX.sub(rf"\1{OMITTED}", text)
    text = _INPUT_AFTER_PHRASE.sub(rf"\1{OMITTED}", _QUOTED_INPUT.sub(OMITTED, text))
    return _INPUT_BEFORE_PHRASE.sub(OMITTED, text) if " not " in text else text
