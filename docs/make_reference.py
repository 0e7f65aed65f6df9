"""Writes docs/reference.md from adktrace.conventions. Run it with `make generate`."""

import ast
import inspect
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from adktrace.metrics import aggregation
from adktrace.metrics.definitions import METRICS
from adktrace.semconv import attributes

PAGE = Path(__file__).with_name("reference.md")

SPANS = f"""# Spans and metrics

<!-- Written by docs/make_reference.py from adktrace/conventions. Change those, then run `make generate`. -->

## Spans

One step is one span, in the scope `{attributes.SCOPE}`. Names follow the OpenTelemetry GenAI conventions where those
have one. Only model spans carry token counts.

| `{attributes.STEP}` | span name |
| --- | --- |
| `invocation` | `invoke_runner {{agent}}` |
| `agent` | `invoke_agent {{agent}}`, or `invoke_workflow {{agent}}` for a workflow |
| `model` | `chat {{model}}` |
| `tool` | `execute_tool {{tool}}` |
| `callback` | `callback {{point}}` |
| `permission` | `request_permission {{kind}}` |
| `artifact` | `save_artifact`, `load_artifact`, `list_artifacts`, `delete_artifact` |
| `task` | `run_task {{kind}}` |
"""

LABELS = f"""
### Labels

No id, user or file name is ever a label. A missing value, and a tool name that the model made up, read `unknown`.

| label | values |
| --- | --- |
| `kind` of token | `input` is `plain`, `cache_read` or `cache_write`; `output` is `plain` or `reasoning` |
| `outcome` | A step's outcome. On permissions, `allowed` or `denied`. On artifacts, `ok`, `missing` or `error`. |
| `model` | The model that was asked for |
| `status` | `running`, `awaiting_permission`, `stalled`, `loop_blocked` or `lost` |
| `result` | See [guarantees](guarantees.md) and [forwarding](forwarding.md) |

`service`, `agent`, `model`, `tool`, `finish_reason` and a task's `kind` each keep {aggregation.MAX_LABEL_VALUES} values
of up to {aggregation.MAX_LABEL_LENGTH} characters. A counter keeps {aggregation.MAX_SERIES["counter"]:,} series
and a histogram {aggregation.MAX_SERIES["histogram"]:,}. The rest count under `other`, so sums stay exact.

When a place is needed in a sidecar, values that have been idle for the whole retention period give up theirs. Their
counts move to an `other` series with the further label `retired="true"`. Include it in totals, and leave it out of
rates with `retired=""`.

### Cost

Cost is the list price at the time of the call, from the table in the installed `genai-prices` package; upgrade that
package for newer prices. The model that answered sets the price, or else the one that was asked for. A call whose price
or token counts are unknown adds to `adktrace_model_unpriced_calls_total` and makes its turn's cost unknown. A failed
call that reports no tokens costs nothing. A cancelled one may still be billed, so it is unpriced, as is a call whose
provider is a server that you run yourself, such as `ollama` or `vllm`.
"""


def attribute_tables() -> Iterator[str]:
    source = inspect.getsource(attributes)
    lines = source.splitlines()
    for assignment, after in pairwise(ast.parse(source).body):
        if isinstance(assignment, ast.Assign) and isinstance(after, ast.Expr):
            if (comment := lines[assignment.lineno - 2]).startswith("# "):
                yield f"\n### {comment[2:]}\n\n| attribute | meaning |\n| --- | --- |"
            meaning = " ".join(ast.literal_eval(after.value).split())
            yield f"| `{ast.literal_eval(assignment.value)}` | {meaning} |"


def metric_table() -> Iterator[str]:
    yield "\n## Metrics\n\nHistograms carry exemplars with a `trace_id`.\n"
    yield "| name | type | labels | meaning |\n| --- | --- | --- | --- |"
    for metric in METRICS.values():
        labels = ", ".join(f"`{label}`" for label in metric.labels)
        yield f"| `{metric.name}` | {metric.type} | {labels} | {metric.help} |"


def render() -> str:
    return "\n".join([SPANS.rstrip(), *attribute_tables(), *metric_table(), LABELS])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
