"""The text of every generated file."""

import json
from pathlib import Path

import yaml
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.dashboard import Dashboard

from dashboards.alerts import build_rule_groups
from dashboards.boards import artifacts, health, invocation, models, overview, releases, tools

OUTPUT_DIRECTORY = Path(__file__).parent


class _BlockDumper(yaml.SafeDumper):
    """Writes multi-line strings in block style."""

    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def render_files() -> dict[str, str]:
    """Return the text of each generated file, by its path relative to OUTPUT_DIRECTORY."""
    rules = yaml.dump(build_rule_groups(), Dumper=_BlockDumper, sort_keys=False, width=116)
    files = {"alerts.yml": f"# Generated from alerts.py by `python -m dashboards`.\n{rules}"}
    for module in (overview, models, tools, artifacts, releases, invocation, health):
        board = module.build_board()
        files[f"grafana/{board.uid}.json"] = _format_board(board)
    # Grafana substitutes no environment variable in a dashboard, so the Compose stack's server needs its own copy.
    board = invocation.build_board(debugger_url="http://localhost:4319")
    files[f"../docker/grafana/server/{board.uid}.json"] = _format_board(board)
    return files


def _format_board(board: Dashboard) -> str:
    return json.dumps(board, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
