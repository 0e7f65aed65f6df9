"""Writes turns as a flat table with one row for each step, in CSV or Parquet."""

import csv
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from importlib.util import find_spec
from io import TextIOWrapper
from itertools import batched
from tempfile import TemporaryFile
from typing import IO, Any

lazy import pyarrow
lazy from pyarrow.parquet import ParquetWriter

from adktrace.cli.output import CommandError
from adktrace.semconv import attributes as names
from adktrace.semconv.values import parse_text
from adktrace.sidecar.storage.results.base import to_datetime
from adktrace.sidecar.storage.results.turns import TurnDetail, TurnSpan

TABLE_FORMATS = ("csv", "parquet")

type _Row = dict[str, Any]
type _Columns = Mapping[str, type]

_COLUMNS: _Columns = {
    "turn_id": str,
    "turn_outcome": str,
    "service": str,
    "user_id": str,
    "session_id": str,
    "trace_id": str,
    "span_id": str,
    "parent_id": str,
    "step": str,
    "name": str,
    "agent": str,
    "model": str,
    "tool": str,
    "outcome": str,
    "started_at": datetime,
    "duration_ms": float,
    "input_tokens": int,
    "output_tokens": int,
    "cost_usd": float,
    "error_type": str,
    "error_message": str,
}
_ROW_GROUP_SIZE = 10_000
# Spreadsheets skip leading whitespace, and some accept the full-width forms of these characters.
_FORMULA_START = r'(?=[\s"]{0,256}[=+\-@\uff1d\uff0b\uff0d\uff20])'
# In many locales a spreadsheet splits lines at semicolons or tabs, where the quotes around a cell do not protect it.
_FORMULA = re.compile(rf"^(?=\s)|(?:^|(?<=[;\t\r\n])){_FORMULA_START}")


def check_format_is_available(table_format: str) -> None:
    """Raise CommandError if `table_format` requires an extra that is not installed."""
    if table_format == "parquet" and find_spec("pyarrow") is None:
        raise CommandError('Parquet requires the parquet extra. Install it with: pip install "adktrace[parquet]"')


class StepTable:
    """The steps of the added turns. The label columns are known only after the last turn, so the rows wait on disk."""

    def __init__(self) -> None:
        self._label_keys: set[str] = set()
        self._spool = TemporaryFile()  # noqa: SIM115 - `close` closes it.

    def add_turn(self, turn: TurnDetail) -> None:
        """Add one row for each step of `turn`."""
        self._label_keys.update(turn.labels)
        pickle.dump((turn.labels, list(_build_rows(turn))), self._spool)

    def write(self, table_format: str, output: IO[bytes]) -> None:
        """Write the rows to `output`, with a `label_KEY` column for each label that any turn has."""
        self._spool.seek(0)
        label_columns = _name_label_columns(self._label_keys)
        columns = {**_COLUMNS, **dict.fromkeys(label_columns.values(), str)}
        write_rows = _write_csv if table_format == "csv" else _write_parquet
        write_rows(_read_rows(self._spool, label_columns), columns, output)

    def close(self) -> None:
        """Delete the rows."""
        self._spool.close()


def _build_rows(turn: TurnDetail) -> Iterator[_Row]:
    for span in turn.spans + turn.live_steps:
        # An uncounted span repeats the work that another span reports.
        if span.step is None or not (span.counted or span.status):
            continue
        yield {
            "turn_id": turn.turn_id,
            "turn_outcome": turn.outcome,
            "service": turn.service,
            "user_id": turn.user_id,
            "session_id": turn.session_id,
            "trace_id": span.trace_id,
            "span_id": span.span_id,
            "parent_id": span.parent_id,
            "step": span.step,
            "name": span.name,
            "agent": _get_text(span, names.TRANSLATED_AGENT, names.AGENT),
            "model": _get_text(span, names.TRANSLATED_MODEL, names.REQUEST_MODEL, names.RESPONSE_MODEL),
            "tool": _get_text(span, names.TRANSLATED_TOOL, names.TOOL, names.PERMISSION_TOOL),
            "outcome": span.outcome,
            "started_at": to_datetime(span.start_ns),
            "duration_ms": span.duration_ms,
            "input_tokens": span.input_tokens,
            "output_tokens": span.output_tokens,
            "cost_usd": span.cost_usd,
            "error_type": span.error and span.error.type,
            "error_message": span.error and span.error.message,
        }


def _get_text(span: TurnSpan, *keys: str) -> str | None:
    return next(filter(None, (parse_text(span.attributes.get(key)) for key in keys)), None)


def _name_label_columns(keys: Iterable[str]) -> dict[str, str]:
    """Return a column name for each of `keys`. The names differ by more than case, which DuckDB ignores."""
    columns, used_names = {}, set()
    for key in sorted(keys):
        name = f"label_{key}"
        while name.lower() in used_names:
            name += "_"
        columns[key] = name
        used_names.add(name.lower())
    return columns


def _read_rows(spool: IO[bytes], label_columns: Mapping[str, str]) -> Iterator[_Row]:
    with suppress(EOFError):
        while True:
            labels, rows = pickle.load(spool)
            label_cells = {label_columns[key]: value for key, value in labels.items()}
            yield from (row | label_cells for row in rows)


def _write_csv(rows: Iterable[_Row], columns: _Columns, output: IO[bytes]) -> None:
    # Without the BOM, Excel decodes the file with the system's code page.
    text_output = TextIOWrapper(output, "utf-8-sig", newline="")
    writer = csv.writer(text_output)
    writer.writerow(map(_format_cell, columns))
    writer.writerows([_format_cell(row.get(name)) for name in columns] for row in rows)
    text_output.detach()


def _format_cell(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat(timespec="microseconds")
    return _FORMULA.sub("'", value) if isinstance(value, str) else value


def _write_parquet(rows: Iterable[_Row], columns: _Columns, output: IO[bytes]) -> None:
    arrow_types = {
        str: pyarrow.string(),
        int: pyarrow.int64(),
        float: pyarrow.float64(),
        datetime: pyarrow.timestamp("us", "UTC"),
    }
    schema = pyarrow.schema([(name, arrow_types[column_type]) for name, column_type in columns.items()])
    with ParquetWriter(output, schema, compression="zstd") as writer:
        for row_group in batched(rows, _ROW_GROUP_SIZE, strict=False):
            writer.write_table(pyarrow.Table.from_pylist(row_group, schema))
