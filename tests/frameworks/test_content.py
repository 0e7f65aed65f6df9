import traceback

import pytest
from pydantic import TypeAdapter, ValidationError

from adktrace.redaction.third_party_spans import scrub_message, scrub_stack

PRIVATE = "confidential-words"


def create_validation_error():
    try:
        TypeAdapter(list[int]).validate_python([PRIVATE, {"nested": PRIVATE}])
    except ValidationError as error:
        return error


@pytest.mark.parametrize(
    ("message", "retained_text"),
    [
        (str(create_validation_error()), "Input should be a valid integer [type=int_type"),
        (create_validation_error().json(indent=2), "int_parsing"),
        (repr({"error": repr(create_validation_error().errors())}), "int_parsing"),
        (f'Invalid JSON input for tool search: {{"q": "{PRIVATE}', "tool search"),
        (f"invalid literal for int() with base 10: '{PRIVATE}'", "invalid literal"),
        (f'Bad request: {{"input": {{\n  "q": "{PRIVATE}"\n}}}}', "Bad request"),
        (f"Invalid JSON when parsing {PRIVATE} for TypeAdapter", "Invalid JSON"),
        (f"Content filter triggered, body:\n{{\n {PRIVATE}\n}}", "Content filter triggered"),
        (f"failed\n[SQL: INSERT]\n[parameters: ('{PRIVATE}',)]", "INSERT"),
        ("long " * 300 + PRIVATE, "long"),
    ],
)
def test_quoted_input_is_removed_from_error_message(message, retained_text):
    scrubbed = scrub_message(message, keep_content=False)
    assert PRIVATE not in scrubbed
    assert retained_text in scrubbed
    assert scrub_message(message, keep_content=True) is message


def test_python_traceback_retains_frames_and_causes():
    try:
        raise ExceptionGroup("both failed", [create_validation_error()]) from KeyError(len("confidential-words"))
    except ExceptionGroup:
        stack = traceback.format_exc()
    assert stack.count(PRIVATE) >= 3
    scrubbed = scrub_stack(stack)
    assert PRIVATE not in scrubbed
    for line in ("KeyError: 18", "in test_python_traceback_retains_frames_and_causes", "both failed"):
        assert line in scrubbed


def test_javascript_stack_trace_retains_frames():
    frames = "    at parse (/app/tool.js:3:9)\n    at async run (/app/main.js:1:1)"
    stack = f'ZodError: [\n  {{"received": "{PRIVATE}"}}\n]\n{frames}'
    assert scrub_stack(stack) == f"ZodError: [\n{frames}"


def test_traceback_in_a_status_message_loses_its_source_lines():
    frame = '  File "app.py", line 3, in ask'
    message = f"ValueError('down')Traceback (most recent call last):\n{frame}\n    run('{PRIVATE}')\nValueError: down"
    expected = f"ValueError('down')Traceback (most recent call last):\n{frame}\nValueError: down"
    assert scrub_message(message, keep_content=False) == expected
