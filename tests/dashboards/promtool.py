"""Runs `promtool test rules` over series with one sample a minute."""

import json
import subprocess

from tests.dashboards.grafana import ALERTS
from tests.support.programs import require_program


def run_promtool(*arguments, stdin=None):
    process = subprocess.run(
        [require_program("promtool"), *map(str, arguments)], input=stdin, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr


def build_series(name, values, instance="a", job="adktrace", **labels):
    """`values` is in promtool's notation: `1x3` is four samples, `_x3` is none for three minutes."""
    pairs = ",".join(f'{label}="{value}"' for label, value in {"job": job, "instance": instance, **labels}.items())
    return {"series": f"{name}{{{pairs}}}", "values": values}


def build_expectation(expression, minute, value):
    """Build a check for `value`, or for an empty result if it is None. It falls between samples, as real queries do."""
    samples = [] if value is None else [{"labels": "{}", "value": value}]
    return {"expr": expression, "eval_time": f"{minute}m1s", "exp_samples": samples}


def run_rule_tests(directory, *tests, with_rules=False):
    file = directory / "tests.yml"
    suite = {"rule_files": [str(ALERTS)] * with_rules, "tests": [{"interval": "1m", **test} for test in tests]}
    file.write_text(json.dumps(suite))
    run_promtool("test", "rules", file)
