"""The committed files are current, and are self-contained."""

import json
import re

import pytest

from adktrace.metrics import definitions
from dashboards.files import OUTPUT_DIRECTORY, render_files
from dashboards.queries import QueryBuilder
from tests.dashboards.grafana import ALERTS, BOARDS, VARIABLE, get_panel

BUILT_IN = {"__range", "__interval", "__all", "__url_time_range", "__dashboard.uid", "__value.raw", "__from", "__to"}


def test_committed_files_match_generator_output():
    committed = {
        path.relative_to(OUTPUT_DIRECTORY).as_posix(): path.read_text()
        for path in (ALERTS, *OUTPUT_DIRECTORY.glob("grafana/*"), *OUTPUT_DIRECTORY.glob("../docker/grafana/*/*.json"))
    }
    generated = render_files()
    stale = [name for name in committed | generated if committed.get(name) != generated.get(name)]
    assert not stale, "Run `python -m dashboards`."


def test_every_metric_is_on_a_dashboard():
    text = json.dumps(BOARDS)
    assert [name for name in definitions.METRICS if name not in text] == []


@pytest.mark.parametrize("name", BOARDS)
def test_a_dashboard_declares_the_variables_that_it_uses(name):
    variables = {variable["name"]: variable for variable in BOARDS[name]["templating"]["list"]}
    used = {bare or braced for bare, braced in VARIABLE.findall(json.dumps(BOARDS[name]))}
    assert {item for item in used - BUILT_IN if not item.startswith("__field.labels.")} == set(variables)
    panels = BOARDS[name]["panels"]
    for consumer in (
        *panels,
        *variables.values(),
        *(target for panel in panels for target in panel.get("targets", ())),
    ):
        if source := consumer.get("datasource"):
            source_variable = variables[VARIABLE.fullmatch(source["uid"])[2]]
            assert (source_variable["type"], source_variable["query"]) == ("datasource", source["type"])


@pytest.mark.parametrize("name", BOARDS)
def test_panels_are_described_and_fill_the_grid(name):
    panels, cells = BOARDS[name]["panels"], []
    for panel in panels:
        assert panel["description"]
        if panel.get("datasource", {}).get("type") == "prometheus":
            assert panel["fieldConfig"]["defaults"]["unit"]
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        cells += [24 * row + column for row in range(y, y + height) for column in range(x, x + width)]
    assert sorted(cells) == list(range(len(cells)))
    assert len({panel["id"] for panel in panels}) == len(panels)


def test_unknown_label_or_bucket_raises_value_error():
    queries = QueryBuilder("5m")
    with pytest.raises(ValueError, match="has no label agent"):
        queries.build_increase(definitions.TASKS, agent="clerk")
    with pytest.raises(ValueError, match="has no label tool"):
        queries.build_quantile(0.5, definitions.MODEL_DURATION, "tool")
    with pytest.raises(ValueError, match="has no label tool"):
        queries.build_peak(definitions.OPEN_STEPS, "tool")
    with pytest.raises(ValueError, match="no bucket that ends at 7"):
        queries.build_count_above(7, definitions.ARTIFACT_VERSION)


@pytest.mark.parametrize(
    ("board", "title", "legend", "expected_color"),
    [
        ("overview", "Turns by outcome", "error", "red"),
        ("overview", "Turns by outcome", "cancelled", "blue"),
        ("artifacts", "Operations", "save / error", "red"),
        ("artifacts", "Operations", "load / missing", "orange"),
        ("artifacts", "Tasks by kind", "error / ok", "green"),
        ("artifacts", "Tasks by kind", "ok / a / error", "red"),
        ("tools", "Decisions by who decided", "denied / error", "orange"),
        ("tools", "Failures by tool", "refund", "red"),
        ("tools", "Denials by tool", "refund", "orange"),
        ("health", "Forwarded spans", "jaeger:4317 / refused", "red"),
    ],
)
def test_series_color_follows_outcome(board, title, legend, expected_color):
    config = get_panel(board, title)["fieldConfig"]
    colors = [
        item["properties"][0]["value"] for item in config["overrides"] if re.match(item["matcher"]["options"], legend)
    ]
    (color,) = colors or [config["defaults"]["color"]]
    assert color["fixedColor"] == expected_color


@pytest.mark.parametrize("name", BOARDS)
def test_empty_panels_have_a_text_and_links_keep_variables(name):
    panels = [panel for panel in BOARDS[name]["panels"] if panel["type"] not in ("text", "traces")]
    assert all(panel["fieldConfig"]["defaults"]["noValue"] for panel in panels)
    assert [(link["includeVars"], link["keepTime"]) for link in BOARDS[name]["links"]] == [(True, True)]
