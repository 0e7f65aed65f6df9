"""`adktrace export` as CSV and Parquet, read back with DuckDB."""

import csv
import random
import re

import duckdb
import pytest

from tests.cli.helpers import capture_output, run_in_terminal
from tests.support.sidecar import SidecarProcess
from tests.support.spans import TurnSpans, build_request

FORMULAS = ["=1+1", "+1+1", "-1+1", "@SUM(1)", "\t=1+1", "\r=1+1", "  =1+1", "a;=1+1", "a\n=1+1", '"=1+1', "\uff1d1+1"]
PLAIN_TEXT = 'a-b, "東京" = \x1b[31m'


def send_turn(sidecar, rng, service, labels, user="ada", tool="search"):
    turn = TurnSpans(rng, user=user)
    turn.add_model_call(1000, 100)
    turn.add_model_call(50, 5, model="in-house")
    turn.add_tool_call(tool, {"error.type": "KeyError"}, outcome="error")
    turn.add_plain_span("GET")
    turn.add_root(labels=labels)
    sidecar.send(build_request(turn.spans, service=service))
    return turn


@pytest.fixture(scope="module")
def table_sidecar(tmp_path_factory):
    rng = random.Random(1)
    with SidecarProcess(tmp_path_factory.mktemp("table")) as sidecar:
        for labels in ({}, {"tenant": "acme"}, {"tenant": "acme"}, {"tenant": PLAIN_TEXT, "Tenant": "upper"}):
            send_turn(sidecar, rng, "shop", labels)
        for formula in FORMULAS:
            send_turn(sidecar, rng, "formulas", {"tenant": formula}, user=formula, tool=formula)
        yield sidecar


@pytest.mark.parametrize("file_name", ["steps.csv", "steps.csv.gz", "steps.parquet"])
def test_table_has_one_row_per_step_with_labels_and_cost(table_sidecar, tmp_path, file_name):
    path = tmp_path / file_name
    capture_output("export", "--service", "shop", "-o", path, "--url", table_sidecar.url)
    with duckdb.connect() as db:
        rows = db.sql(
            "SELECT label_tenant_, count(*), sum(input_tokens), sum(cost_usd), count(cost_usd), max(tool), max(model),"
            f" max(error_type), max(duration_ms), any_value(typeof(started_at)) FROM '{path}' GROUP BY 1 ORDER BY 1"
        ).fetchall()
    common = ("search", "in-house", "KeyError", 100, "TIMESTAMP WITH TIME ZONE")
    assert rows == [
        (PLAIN_TEXT, 4, 1050, pytest.approx(0.0035), 1, *common),
        ("acme", 8, 2100, pytest.approx(0.007), 2, *common),
        (None, 4, 1050, pytest.approx(0.0035), 1, *common),
    ]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_csv_cell_is_a_formula(table_sidecar, tmp_path, delimiter):
    capture_output("export", "-o", tmp_path / "all.csv", "--url", table_sidecar.url)
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.reader(file, delimiter=delimiter))
    assert len(rows) > 4 * (4 + len(FORMULAS))
    assert [cell for row in rows for cell in row if re.match(r"[\t\r]|\s*[=+\-@\uff1d]", cell)] == []


def test_parquet_keeps_text_unchanged(table_sidecar, tmp_path):
    path = tmp_path / "steps"
    capture_output("export", "--format", "parquet", "--service", "formulas", "-o", path, "--url", table_sidecar.url)
    with duckdb.connect() as db:
        assert {user for (user,) in db.read_parquet(str(path)).select("user_id").fetchall()} == set(FORMULAS)


def test_terminal_gets_no_control_characters(table_sidecar):
    output = run_in_terminal("export", "--format", "csv", "--service", "shop", "--url", table_sidecar.url)
    assert "\\x1b[31m" in output
    assert "Pass --output FILE" in run_in_terminal("export", "--format", "parquet", "--url", table_sidecar.url)
