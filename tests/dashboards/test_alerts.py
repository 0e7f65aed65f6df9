"""Each committed alert, just above and just below each of its thresholds."""

import re
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from tests.dashboards.grafana import ALERTS
from tests.dashboards.promtool import build_series, run_promtool, run_rule_tests

RULES = {rule["alert"]: rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]}
SHOP, JAEGER = {"service": "shop"}, {"instance": "a", "destination": "grpc://jaeger:4317"}


def build_burst(name, amount, **labels):
    """Return a counter series that starts in minute 25. Alerts are checked in minute 30."""
    return build_series(f"adktrace_{name}", f"_x25 {amount}x5", **labels)


def build_turns(failed, ok, origin="turn"):
    common = {**SHOP, "agent": "clerk", "origin": origin}
    return [
        build_burst("invocations_total", failed, outcome="error", **common),
        build_burst("invocations_total", ok, outcome="ok", **common),
    ]


def build_tool_calls(failed, ok, outcome="error"):
    common = {**SHOP, "agent": "clerk", "tool": "search"}
    return [
        build_burst("tool_calls_total", failed, outcome=outcome, **common),
        build_burst("tool_calls_total", ok, outcome="ok", **common),
        build_burst("tool_calls_total", 1000, outcome="ok", **common | {"tool": "healthy"}),
    ]


def build_decision(outcome, decided_by):
    return [build_burst("permission_decisions_total", 1, **SHOP, tool="refund", outcome=outcome, decided_by=decided_by)]


def build_open_step(status, minutes):
    return [build_series("adktrace_open_steps", f"_x{30 - minutes} 1x{minutes}", **SHOP, step="tool", status=status)]


def build_approval_gauge(name, value, minutes, tool="refund"):
    """Return the same series from two sidecars."""
    values = f"_x{30 - minutes} {value}x{minutes}"
    return [build_series(f"adktrace_{name}", values, instance, **SHOP, tool=tool) for instance in "ab"]


def build_costs(*dollars):
    return [
        build_burst("model_cost_usd_total", amount, **SHOP, model="large", instance=instance)
        for amount, instance in zip(dollars, "ab", strict=True)
    ]


def build_model_calls(truncated, complete, reason="length"):
    common = {**SHOP, "model": "large", "outcome": "ok"}
    return [
        build_burst("model_calls_total", truncated, finish_reason=reason, **common),
        build_burst("model_calls_total", complete, finish_reason="stop", **common),
    ]


def build_findings(kind, count):
    return [build_burst("findings_total", count, **SHOP, agent="clerk", kind=kind)]


def build_saves(up_to_50, above):
    common = {**SHOP, "agent": "clerk", "scope": "session"}
    return [
        build_burst("artifact_version_bucket", up_to_50, le="50.0", **common),
        build_burst("artifact_version_count", up_to_50 + above, **common),
    ]


def build_backlog(values, sent):
    return [
        build_series("adktrace_sidecar_forward_backlog_spans", values, **JAEGER),
        build_series("adktrace_sidecar_forwarded_spans_total", f"5+{sent}x30", result="sent", **JAEGER),
    ]


def build_forwarded(result):
    return [build_burst("sidecar_forwarded_spans_total", 1, result=result, **JAEGER)]


def build_down_target(minutes, job, served_metrics=False):
    accepted = build_series("adktrace_sidecar_spans_total", "7x5 stale", "c", job, result="accepted")
    return [build_series("up", f"1x{29 - minutes} 0x{minutes}", "c", job), *[accepted] * served_metrics]


class Case(NamedTuple):
    labels: dict
    summary: str
    firing: list
    inactive: list


CASES = {
    "AdktraceTurnsFailing": Case(
        SHOP,
        "6% of the turns of shop failed in the last 10 minutes.",
        [build_turns(3, 47)],
        [build_turns(5, 95), build_turns(2, 0), build_turns(3, 47, "task")],
    ),
    "AdktraceToolFailing": Case(
        SHOP | {"tool": "search"},
        "30% of the calls to search in shop failed in the last 10 minutes.",
        [build_tool_calls(3, 7)],
        [build_tool_calls(3, 9), build_tool_calls(2, 0), build_tool_calls(3, 7, "denied")],
    ),
    "AdktracePermissionDenied": Case(
        SHOP | {"tool": "refund", "decided_by": "user"},
        "Requests of refund in shop denied in the last 10 minutes: 1.",
        [build_decision("denied", "user")],
        [build_decision("allowed", "user"), build_decision("denied", "timeout")],
    ),
    "AdktracePromptTimedOut": Case(
        SHOP | {"tool": "refund"},
        "Prompts of refund in shop left unanswered in the last 10 minutes: 1.",
        [build_decision("denied", "timeout")],
        [build_decision("denied", "user")],
    ),
    "AdktraceApprovalOverdue": Case(
        SHOP | {"tool": "refund"},
        "A request of refund in shop has waited 4h 1m 0s.",
        [build_approval_gauge("oldest_pending_approval_seconds", 14_460, 5)],
        [
            build_approval_gauge("oldest_pending_approval_seconds", 14_400, 20),
            build_approval_gauge("oldest_pending_approval_seconds", 14_460, 4),
        ],
    ),
    "AdktraceApprovalBacklog": Case(
        SHOP,
        "51 requests in shop are waiting for an answer.",
        [build_approval_gauge("pending_approvals", 50, 15) + build_approval_gauge("pending_approvals", 1, 15, "pay")],
        [build_approval_gauge("pending_approvals", 50, 20), build_approval_gauge("pending_approvals", 51, 14)],
    ),
    "AdktraceTurnStalled": Case(
        SHOP | {"instance": "a"},
        "The sidecar at a sees steps of shop that make no progress.",
        [build_open_step("stalled", 5), build_open_step("loop_blocked", 5)],
        [build_open_step("stalled", 4), build_open_step("awaiting_permission", 20), build_open_step("running", 20)],
    ),
    "AdktraceTurnLost": Case(
        SHOP | {"instance": "a"},
        "The sidecar at a stopped receiving reports from a process of shop in the middle of a turn.",
        [build_open_step("lost", 1)],
        [build_open_step("lost", 0), build_open_step("running", 20)],
    ),
    "AdktraceCostBurn": Case(
        SHOP, "shop spent 10.01 US dollars on models in the last hour.", [build_costs(5, 5.01)], [build_costs(5, 5)]
    ),
    "AdktraceAnswersTruncated": Case(
        SHOP | {"model": "large"},
        "6% of the answers of large in shop were cut off in the last 10 minutes.",
        [build_model_calls(3, 47), build_model_calls(3, 47, "max_tokens")],
        [build_model_calls(5, 95), build_model_calls(2, 0), build_model_calls(3, 47, "tool_call")],
    ),
    "AdktraceFindings": Case(
        SHOP | {"kind": "tool_loop"},
        "Turns of shop with the finding tool_loop in the last 10 minutes: 1.",
        [build_findings("tool_loop", 1)],
        [build_findings("cache_miss", 2)],
    ),
    "AdktraceArtifactRewriteLoop": Case(
        SHOP | {"agent": "clerk"},
        "clerk in shop saved 20 versions above number 50 in the last 10 minutes.",
        [build_saves(51, 20)],
        [build_saves(51, 19), build_saves(5000, 0)],
    ),
    "AdktraceSpansRejected": Case(
        {"instance": "a"},
        "The sidecar at a rejected spans in the last 10 minutes: 1.",
        [[build_burst("sidecar_spans_total", 1, result="rejected")]],
        [
            [build_burst("sidecar_spans_total", 0, result="rejected")],
            [build_burst("sidecar_spans_total", 9, result="duplicate")],
        ],
    ),
    "AdktraceForwardingBacklog": Case(
        JAEGER,
        "The sidecar at a has had spans waiting for grpc://jaeger:4317 for 10 minutes.",
        [build_backlog("0x19 10001x10", sent=50), build_backlog("0x19 1x10", sent=0)],
        [build_backlog("10000x30", sent=50), build_backlog("0x20 10001x9", sent=0), build_backlog("0x30", sent=0)],
    ),
    "AdktraceForwardingLostSpans": Case(
        JAEGER,
        "The sidecar at a dropped spans for grpc://jaeger:4317 in the last 10 minutes: 1.",
        [build_forwarded("refused"), build_forwarded("expired")],
        [build_forwarded("sent"), build_forwarded("sampled_out")],
    ),
    "AdktraceSidecarDown": Case(
        {"instance": "c"},
        "The sidecar at c fails its scrapes.",
        [build_down_target(2, "default/adktrace"), build_down_target(2, "pods", served_metrics=True)],
        [build_down_target(1, "default/adktrace"), build_down_target(20, "pods")],
    ),
}


def test_promtool_accepts_the_rules():
    run_promtool("check", "rules", "--lint-fatal", ALERTS)


@pytest.mark.parametrize("name", RULES)
def test_alert_fires_only_above_threshold(name, tmp_path):
    case, rule = CASES[name], RULES[name]
    alert = {
        "exp_labels": case.labels | rule["labels"],
        "exp_annotations": rule["annotations"] | {"summary": case.summary},
    }
    tests = [
        {
            "input_series": [build_series("up", "1x30"), build_series("up", "1x30", "b"), *inputs],
            "alert_rule_test": [{"alertname": name, "eval_time": "30m", "exp_alerts": expected}],
        }
        for histories, expected in ((case.firing, [alert]), (case.inactive, []))
        for inputs in histories
    ]
    run_rule_tests(tmp_path, *tests, with_rules=True)


def test_alerts_and_runbook_entries_match():
    runbooks = (Path(__file__).parents[2] / "docs" / "runbooks.md").read_text()
    assert re.findall(r"^## (Adktrace\w+)$", runbooks, re.MULTILINE) == list(RULES)
    for name, rule in RULES.items():
        assert rule["annotations"]["runbook"] == f"docs/runbooks.md#{name.lower()}"
