"""Redaction of exported error messages and stack traces."""

import datetime
import enum
import sqlite3
from contextlib import closing

import jsonschema
import pytest
import sqlalchemy
from pydantic import TypeAdapter
from pydantic_core import PydanticCustomError, SchemaValidator, core_schema

from tests.tracing.receiver import find_span, format_tree, get_attributes
from tests.tracing.test_content import KEY, get_exported_bytes
from tests.tracing.turns import ONE_TOOL_TREE, create_runner, run_and_flush

PRIVATE = "Diagnosis"


def validate_with_error(error):
    def validate_value(value):
        raise error

    SchemaValidator(core_schema.no_info_plain_validator_function(validate_value)).validate_python(PRIVATE)


def insert_row():
    with (
        closing(sqlite3.connect(":memory:")) as database,
        sqlalchemy.create_engine("sqlite://", creator=lambda: database).connect() as connection,
    ):
        connection.execute(sqlalchemy.text("INSERT INTO absent VALUES (:a)"), {"a": PRIVATE})


def raise_error(error):
    raise error


QUOTED_INPUT_CASES = {
    "int": lambda: int(PRIVATE),
    "float": lambda: float(PRIVATE),
    "date": lambda: datetime.date.fromisoformat(PRIVATE),
    "strptime": lambda: datetime.datetime.strptime(PRIVATE, "%Y%z"),
    "enum": lambda: enum.Enum("Colour", "red")(PRIVATE),
    "jsonschema": lambda: jsonschema.validate({"a": PRIVATE}, {"properties": {"a": {"type": "integer"}}}),
    "two lines": lambda: validate_with_error(ValueError(f"Not this:\n{PRIVATE}")),
    "SQL": insert_row,
    "PostgreSQL": lambda: raise_error(OSError(f"DETAIL:  Key (name)=({PRIVATE}) already exists.")),
    "MySQL": lambda: raise_error(OSError(f"Duplicate entry '{PRIVATE}' for key 'name'")),
    "query": lambda: raise_error(OSError(f"GET x.test/find?q=it's+{PRIVATE} failed")),
    "bytes": lambda: raise_error(OSError(f"Cannot read {bytes([137]) + PRIVATE.encode()!r}")),
}
UNMARKED_INPUT_CASES = {
    "custom type": lambda: validate_with_error(PydanticCustomError("unknown", "No {what}", {"what": PRIVATE})),
    "mapping key": lambda: TypeAdapter(dict[str, int]).validate_python({PRIVATE: "x"}),
    "long cause": lambda: raise_error(OSError("line\n" * 200 + PRIVATE)),
}


@pytest.mark.parametrize("raise_case", QUOTED_INPUT_CASES.values(), ids=QUOTED_INPUT_CASES)
async def test_quoted_input_is_removed_from_returned_error(monitor_factory, receiver, raise_case):
    async def do_work():
        try:
            raise_case()
        except Exception as error:  # noqa: BLE001 - Each case raises a different type.
            assert PRIVATE in str(error)  # noqa: PT017 - The tool itself handles the error.
            return {"error": str(error)}

    monitor = monitor_factory()
    spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert get_attributes(find_span(spans, "execute_tool do_work"))["error.type"] == "ToolError"
    assert PRIVATE.encode() not in get_exported_bytes(receiver)


@pytest.mark.parametrize(
    "raise_case", (QUOTED_INPUT_CASES | UNMARKED_INPUT_CASES).values(), ids=QUOTED_INPUT_CASES | UNMARKED_INPUT_CASES
)
async def test_quoted_input_is_removed_from_causes_groups_and_notes(monitor_factory, receiver, raise_case):
    async def do_work():
        try:
            raise_case()
        except Exception as error:
            error.add_note(PRIVATE)
            raise ExceptionGroup("Several", [error, RuntimeError(f"Wrapped: {error}")]) from error

    monitor = monitor_factory()
    spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    stack = get_attributes(find_span(spans, "execute_tool do_work").events[0])["exception.stacktrace"]
    assert "in do_work\nExceptionGroup: Several" in stack
    assert "RuntimeError: Wrapped: " in stack
    assert PRIVATE.encode() not in get_exported_bytes(receiver)


class BrokenError(Exception):
    def __getattr__(self, name):
        raise KeyError(name)

    def __bool__(self):
        raise TypeError


def raise_with_broken_cause():
    raise RuntimeError from BrokenError()


@pytest.mark.parametrize(
    "raise_case", [lambda: SchemaValidator({"type": "no"}), lambda: raise_error(BrokenError()), raise_with_broken_cause]
)
async def test_error_formatting_never_fails_turn(monitor_factory, receiver, raise_case):
    async def do_work():
        raise_case()

    monitor = monitor_factory()
    spans = await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert format_tree(spans) == ONE_TOOL_TREE.replace("do_work", "do_work [error]")


async def test_long_message_is_masked_before_truncation(monitor_factory, receiver):
    async def do_work():
        raise ValueError(". " * 3993 + KEY)

    monitor = monitor_factory(capture_content=True)
    await run_and_flush(create_runner(do_work, monitor), monitor, receiver)
    assert b"Zq7x" not in get_exported_bytes(receiver)
