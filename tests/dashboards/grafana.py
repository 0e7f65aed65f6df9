"""Reads the committed dashboards, and fills in variables as Grafana does."""

import json
import re

from dashboards.files import OUTPUT_DIRECTORY

BOARDS = {
    path.stem.removeprefix("adktrace-"): json.loads(path.read_text())
    for path in sorted(OUTPUT_DIRECTORY.glob("grafana/*.json"))
}
ALERTS = OUTPUT_DIRECTORY / "alerts.yml"
VARIABLE = re.compile(r"\$(?:(\w+)|{([\w.]+)(?::\w+)?})")


def get_panel(board, title):
    (result,) = [panel for panel in BOARDS[board]["panels"] if panel["title"] == title]
    return result


def interpolate_variables(text, **values):
    return VARIABLE.sub(lambda match: values[match[1] or match[2]], text)


def get_expression(panel, window="1h", **variables):
    """Return the PromQL of `panel`, with All for variables that are not given."""
    values = {
        "service": ".*",
        "agent": ".*",
        "instance": ".*",
        "job": "(adktrace|pods)",
        "label": "version",
    } | variables
    return interpolate_variables(panel["targets"][0]["expr"], __range=window, __interval=window, **values)
