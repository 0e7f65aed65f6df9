# Generated from alerts.py by `python -m dashboards`.
groups:
- name: adktrace-agents
  rules:
  - alert: AdktraceTurnsFailing
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: '{{ $value | humanizePercentage }} of the turns of {{ $labels.service }} failed in the last 10 minutes.'
      runbook: docs/runbooks.md#adktraceturnsfailing
    expr: |-
      sum by (service) (
        increase(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) and resets(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) > 0
        or last_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) - (
          last_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[90s] offset 10m) <= min_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m])
          or min_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m])
          unless ignoring (service, agent, origin, outcome, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, origin, outcome, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) < ignoring (service, agent, origin, outcome, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) and ignoring (service, agent, origin, outcome, exported_service, retired, started_at) last_over_time(adktrace_invocations_total{retired="true"}[10m]) unless adktrace_invocations_total{origin="turn", outcome="error", retired=""})
          )
        )
        or last_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m])
      ) / (sum by (service) (
        increase(adktrace_invocations_total{origin="turn", retired=""}[10m]) and resets(adktrace_invocations_total{origin="turn", retired=""}[10m]) > 0
        or last_over_time(adktrace_invocations_total{origin="turn", retired=""}[10m]) - (
          last_over_time(adktrace_invocations_total{origin="turn", retired=""}[90s] offset 10m) <= min_over_time(adktrace_invocations_total{origin="turn", retired=""}[10m])
          or min_over_time(adktrace_invocations_total{origin="turn", retired=""}[10m])
          unless ignoring (service, agent, origin, outcome, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, origin, outcome, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_invocations_total{origin="turn", retired=""}[10m]) < ignoring (service, agent, origin, outcome, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_invocations_total{origin="turn", retired=""}[10m]) and ignoring (service, agent, origin, outcome, exported_service, retired, started_at) last_over_time(adktrace_invocations_total{retired="true"}[10m]) unless adktrace_invocations_total{origin="turn", retired=""})
          )
        )
        or last_over_time(adktrace_invocations_total{origin="turn", retired=""}[10m])
      ) > 0) > 0.05 and sum by (service) (
        increase(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) and resets(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) > 0
        or last_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) - (
          last_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[90s] offset 10m) <= min_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m])
          or min_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m])
          unless ignoring (service, agent, origin, outcome, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, origin, outcome, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) < ignoring (service, agent, origin, outcome, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m]) and ignoring (service, agent, origin, outcome, exported_service, retired, started_at) last_over_time(adktrace_invocations_total{retired="true"}[10m]) unless adktrace_invocations_total{origin="turn", outcome="error", retired=""})
          )
        )
        or last_over_time(adktrace_invocations_total{origin="turn", outcome="error", retired=""}[10m])
      ) >= 3
  - alert: AdktraceToolFailing
    for: 2m
    labels:
      severity: warning
    annotations:
      summary: '{{ $value | humanizePercentage }} of the calls to {{ $labels.tool }} in {{ $labels.service }} failed in
        the last 10 minutes.'
      runbook: docs/runbooks.md#adktracetoolfailing
    expr: |-
      sum by (service, tool) (
        increase(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) and resets(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) > 0
        or last_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) - (
          last_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[90s] offset 10m) <= min_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m])
          or min_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m])
          unless ignoring (service, agent, tool, outcome, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, tool, outcome, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) < ignoring (service, agent, tool, outcome, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) and ignoring (service, agent, tool, outcome, exported_service, retired, started_at) last_over_time(adktrace_tool_calls_total{retired="true"}[10m]) unless adktrace_tool_calls_total{outcome="error", retired=""})
          )
        )
        or last_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m])
      ) / (sum by (service, tool) (
        increase(adktrace_tool_calls_total{retired=""}[10m]) and resets(adktrace_tool_calls_total{retired=""}[10m]) > 0
        or last_over_time(adktrace_tool_calls_total{retired=""}[10m]) - (
          last_over_time(adktrace_tool_calls_total{retired=""}[90s] offset 10m) <= min_over_time(adktrace_tool_calls_total{retired=""}[10m])
          or min_over_time(adktrace_tool_calls_total{retired=""}[10m])
          unless ignoring (service, agent, tool, outcome, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, tool, outcome, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_tool_calls_total{retired=""}[10m]) < ignoring (service, agent, tool, outcome, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_tool_calls_total{retired=""}[10m]) and ignoring (service, agent, tool, outcome, exported_service, retired, started_at) last_over_time(adktrace_tool_calls_total{retired="true"}[10m]) unless adktrace_tool_calls_total{retired=""})
          )
        )
        or last_over_time(adktrace_tool_calls_total{retired=""}[10m])
      ) > 0) > 0.25 and sum by (service, tool) (
        increase(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) and resets(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) > 0
        or last_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) - (
          last_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[90s] offset 10m) <= min_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m])
          or min_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m])
          unless ignoring (service, agent, tool, outcome, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, tool, outcome, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) < ignoring (service, agent, tool, outcome, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m]) and ignoring (service, agent, tool, outcome, exported_service, retired, started_at) last_over_time(adktrace_tool_calls_total{retired="true"}[10m]) unless adktrace_tool_calls_total{outcome="error", retired=""})
          )
        )
        or last_over_time(adktrace_tool_calls_total{outcome="error", retired=""}[10m])
      ) >= 3
  - alert: AdktracePermissionDenied
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: 'Requests of {{ $labels.tool }} in {{ $labels.service }} denied in the last 10 minutes: {{ printf "%.0f"
        $value }}.'
      runbook: docs/runbooks.md#adktracepermissiondenied
    expr: |-
      sum by (service, tool, decided_by) (
        increase(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[10m]) and resets(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[10m]) > 0
        or last_over_time(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[10m]) - (
          last_over_time(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[90s] offset 10m) <= min_over_time(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[10m])
          or min_over_time(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[10m])
          unless ignoring (service, tool, resource_kind, outcome, decided_by, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, tool, resource_kind, outcome, decided_by, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[10m]) < ignoring (service, tool, resource_kind, outcome, decided_by, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[10m]) and ignoring (service, tool, resource_kind, outcome, decided_by, exported_service, retired, started_at) last_over_time(adktrace_permission_decisions_total{retired="true"}[10m]) unless adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""})
          )
        )
        or last_over_time(adktrace_permission_decisions_total{outcome="denied", decided_by=~"rule|grant|sandbox|user|no_prompter|error|malformed", retired=""}[10m])
      ) > 0
  - alert: AdktracePromptTimedOut
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: 'Prompts of {{ $labels.tool }} in {{ $labels.service }} left unanswered in the last 10 minutes: {{ printf
        "%.0f" $value }}.'
      runbook: docs/runbooks.md#adktraceprompttimedout
    expr: |-
      sum by (service, tool) (
        increase(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[10m]) and resets(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[10m]) > 0
        or last_over_time(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[10m]) - (
          last_over_time(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[90s] offset 10m) <= min_over_time(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[10m])
          or min_over_time(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[10m])
          unless ignoring (service, tool, resource_kind, outcome, decided_by, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, tool, resource_kind, outcome, decided_by, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[10m]) < ignoring (service, tool, resource_kind, outcome, decided_by, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[10m]) and ignoring (service, tool, resource_kind, outcome, decided_by, exported_service, retired, started_at) last_over_time(adktrace_permission_decisions_total{retired="true"}[10m]) unless adktrace_permission_decisions_total{decided_by="timeout", retired=""})
          )
        )
        or last_over_time(adktrace_permission_decisions_total{decided_by="timeout", retired=""}[10m])
      ) > 0
  - alert: AdktraceApprovalOverdue
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: A request of {{ $labels.tool }} in {{ $labels.service }} has waited {{ $value | humanizeDuration }}.
      runbook: docs/runbooks.md#adktraceapprovaloverdue
    expr: max by (service, tool) (max by (service, tool) (adktrace_oldest_pending_approval_seconds{})) > 4 * 3600
  - alert: AdktraceApprovalBacklog
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: '{{ printf "%.0f" $value }} requests in {{ $labels.service }} are waiting for an answer.'
      runbook: docs/runbooks.md#adktraceapprovalbacklog
    expr: sum by (service) (max by (service, tool) (adktrace_pending_approvals{})) > 50
  - alert: AdktraceTurnStalled
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: The sidecar at {{ $labels.instance }} sees steps of {{ $labels.service }} that make no progress.
      runbook: docs/runbooks.md#adktraceturnstalled
    expr: sum by (service, instance) (adktrace_open_steps{status=~"stalled|loop_blocked"}) > 0
  - alert: AdktraceTurnLost
    for: 1m
    labels:
      severity: warning
    annotations:
      summary: The sidecar at {{ $labels.instance }} stopped receiving reports from a process of {{ $labels.service }}
        in the middle of a turn.
      runbook: docs/runbooks.md#adktraceturnlost
    expr: sum by (service, instance) (adktrace_open_steps{status="lost"}) > 0
  - alert: AdktraceCostBurn
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.service }} spent {{ printf "%.2f" $value }} US dollars on models in the last hour.'
      runbook: docs/runbooks.md#adktracecostburn
    expr: |-
      sum by (service) (
        increase(adktrace_model_cost_usd_total{retired=""}[1h]) and resets(adktrace_model_cost_usd_total{retired=""}[1h]) > 0
        or last_over_time(adktrace_model_cost_usd_total{retired=""}[1h]) - (
          last_over_time(adktrace_model_cost_usd_total{retired=""}[90s] offset 1h) <= min_over_time(adktrace_model_cost_usd_total{retired=""}[1h])
          or min_over_time(adktrace_model_cost_usd_total{retired=""}[1h])
          unless ignoring (service, agent, model, exported_service, retired, started_at) max_over_time(up[90s] offset 1h) == 1
          unless ignoring (service, agent, model, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[1h]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 1h)
          )
          unless (
            count_over_time(adktrace_model_cost_usd_total{retired=""}[1h]) < ignoring (service, agent, model, exported_service, retired, started_at) group_left () sum_over_time(up[1h])
            unless (min_over_time(adktrace_model_cost_usd_total{retired=""}[1h]) and ignoring (service, agent, model, exported_service, retired, started_at) last_over_time(adktrace_model_cost_usd_total{retired="true"}[1h]) unless adktrace_model_cost_usd_total{retired=""})
          )
        )
        or last_over_time(adktrace_model_cost_usd_total{retired=""}[1h])
      ) > 10
  - alert: AdktraceAnswersTruncated
    for: 2m
    labels:
      severity: warning
    annotations:
      summary: '{{ $value | humanizePercentage }} of the answers of {{ $labels.model }} in {{ $labels.service }} were
        cut off in the last 10 minutes.'
      runbook: docs/runbooks.md#adktraceanswerstruncated
    expr: |-
      sum by (service, model) (
        increase(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) and resets(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) > 0
        or last_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) - (
          last_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[90s] offset 10m) <= min_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m])
          or min_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m])
          unless ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) < ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) and ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) last_over_time(adktrace_model_calls_total{retired="true"}[10m]) unless adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""})
          )
        )
        or last_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m])
      ) / (sum by (service, model) (
        increase(adktrace_model_calls_total{retired=""}[10m]) and resets(adktrace_model_calls_total{retired=""}[10m]) > 0
        or last_over_time(adktrace_model_calls_total{retired=""}[10m]) - (
          last_over_time(adktrace_model_calls_total{retired=""}[90s] offset 10m) <= min_over_time(adktrace_model_calls_total{retired=""}[10m])
          or min_over_time(adktrace_model_calls_total{retired=""}[10m])
          unless ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_model_calls_total{retired=""}[10m]) < ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_model_calls_total{retired=""}[10m]) and ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) last_over_time(adktrace_model_calls_total{retired="true"}[10m]) unless adktrace_model_calls_total{retired=""})
          )
        )
        or last_over_time(adktrace_model_calls_total{retired=""}[10m])
      ) > 0) > 0.05 and sum by (service, model) (
        increase(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) and resets(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) > 0
        or last_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) - (
          last_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[90s] offset 10m) <= min_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m])
          or min_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m])
          unless ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) < ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m]) and ignoring (service, agent, model, outcome, finish_reason, exported_service, retired, started_at) last_over_time(adktrace_model_calls_total{retired="true"}[10m]) unless adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""})
          )
        )
        or last_over_time(adktrace_model_calls_total{finish_reason=~"length|max_tokens", retired=""}[10m])
      ) >= 3
  - alert: AdktraceFindings
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: 'Turns of {{ $labels.service }} with the finding {{ $labels.kind }} in the last 10 minutes: {{ printf "%.0f"
        $value }}.'
      runbook: docs/runbooks.md#adktracefindings
    expr: |-
      sum by (service, kind) (
        increase(adktrace_findings_total{retired=""}[10m]) and resets(adktrace_findings_total{retired=""}[10m]) > 0
        or last_over_time(adktrace_findings_total{retired=""}[10m]) - (
          last_over_time(adktrace_findings_total{retired=""}[90s] offset 10m) <= min_over_time(adktrace_findings_total{retired=""}[10m])
          or min_over_time(adktrace_findings_total{retired=""}[10m])
          unless ignoring (service, agent, kind, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, kind, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_findings_total{retired=""}[10m]) < ignoring (service, agent, kind, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_findings_total{retired=""}[10m]) and ignoring (service, agent, kind, exported_service, retired, started_at) last_over_time(adktrace_findings_total{retired="true"}[10m]) unless adktrace_findings_total{retired=""})
          )
        )
        or last_over_time(adktrace_findings_total{retired=""}[10m])
      ) >= 3 or sum by (service, kind) (
        increase(adktrace_findings_total{kind="tool_loop", retired=""}[10m]) and resets(adktrace_findings_total{kind="tool_loop", retired=""}[10m]) > 0
        or last_over_time(adktrace_findings_total{kind="tool_loop", retired=""}[10m]) - (
          last_over_time(adktrace_findings_total{kind="tool_loop", retired=""}[90s] offset 10m) <= min_over_time(adktrace_findings_total{kind="tool_loop", retired=""}[10m])
          or min_over_time(adktrace_findings_total{kind="tool_loop", retired=""}[10m])
          unless ignoring (service, agent, kind, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, kind, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_findings_total{kind="tool_loop", retired=""}[10m]) < ignoring (service, agent, kind, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_findings_total{kind="tool_loop", retired=""}[10m]) and ignoring (service, agent, kind, exported_service, retired, started_at) last_over_time(adktrace_findings_total{retired="true"}[10m]) unless adktrace_findings_total{kind="tool_loop", retired=""})
          )
        )
        or last_over_time(adktrace_findings_total{kind="tool_loop", retired=""}[10m])
      ) > 0
  - alert: AdktraceArtifactRewriteLoop
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: '{{ $labels.agent }} in {{ $labels.service }} saved {{ printf "%.0f" $value }} versions above number 50
        in the last 10 minutes.'
      runbook: docs/runbooks.md#adktraceartifactrewriteloop
    expr: |-
      (sum by (service, agent) (
        increase(adktrace_artifact_version_count{retired=""}[10m]) and resets(adktrace_artifact_version_count{retired=""}[10m]) > 0
        or last_over_time(adktrace_artifact_version_count{retired=""}[10m]) - (
          last_over_time(adktrace_artifact_version_count{retired=""}[90s] offset 10m) <= min_over_time(adktrace_artifact_version_count{retired=""}[10m])
          or min_over_time(adktrace_artifact_version_count{retired=""}[10m])
          unless ignoring (service, agent, scope, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, scope, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_artifact_version_count{retired=""}[10m]) < ignoring (service, agent, scope, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_artifact_version_count{retired=""}[10m]) and ignoring (service, agent, scope, exported_service, retired, started_at) last_over_time(adktrace_artifact_version_count{retired="true"}[10m]) unless adktrace_artifact_version_count{retired=""})
          )
        )
        or last_over_time(adktrace_artifact_version_count{retired=""}[10m])
      ) - sum by (service, agent) (
        increase(adktrace_artifact_version_bucket{le="50.0", retired=""}[10m]) and resets(adktrace_artifact_version_bucket{le="50.0", retired=""}[10m]) > 0
        or last_over_time(adktrace_artifact_version_bucket{le="50.0", retired=""}[10m]) - (
          last_over_time(adktrace_artifact_version_bucket{le="50.0", retired=""}[90s] offset 10m) <= min_over_time(adktrace_artifact_version_bucket{le="50.0", retired=""}[10m])
          or min_over_time(adktrace_artifact_version_bucket{le="50.0", retired=""}[10m])
          unless ignoring (service, agent, scope, le, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (service, agent, scope, le, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_artifact_version_bucket{le="50.0", retired=""}[10m]) < ignoring (service, agent, scope, le, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_artifact_version_bucket{le="50.0", retired=""}[10m]) and ignoring (service, agent, scope, le, exported_service, retired, started_at) last_over_time(adktrace_artifact_version_bucket{retired="true"}[10m]) unless adktrace_artifact_version_bucket{le="50.0", retired=""})
          )
        )
        or last_over_time(adktrace_artifact_version_bucket{le="50.0", retired=""}[10m])
      )) >= 20
- name: adktrace-sidecars
  rules:
  - alert: AdktraceSpansRejected
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: 'The sidecar at {{ $labels.instance }} rejected spans in the last 10 minutes: {{ printf "%.0f" $value }}.'
      runbook: docs/runbooks.md#adktracespansrejected
    expr: |-
      sum by (instance) (
        increase(adktrace_sidecar_spans_total{result="rejected", retired=""}[10m]) and resets(adktrace_sidecar_spans_total{result="rejected", retired=""}[10m]) > 0
        or last_over_time(adktrace_sidecar_spans_total{result="rejected", retired=""}[10m]) - (
          last_over_time(adktrace_sidecar_spans_total{result="rejected", retired=""}[90s] offset 10m) <= min_over_time(adktrace_sidecar_spans_total{result="rejected", retired=""}[10m])
          or min_over_time(adktrace_sidecar_spans_total{result="rejected", retired=""}[10m])
          unless ignoring (result, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (result, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_sidecar_spans_total{result="rejected", retired=""}[10m]) < ignoring (result, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_sidecar_spans_total{result="rejected", retired=""}[10m]) and ignoring (result, exported_service, retired, started_at) last_over_time(adktrace_sidecar_spans_total{retired="true"}[10m]) unless adktrace_sidecar_spans_total{result="rejected", retired=""})
          )
        )
        or last_over_time(adktrace_sidecar_spans_total{result="rejected", retired=""}[10m])
      ) > 0
  - alert: AdktraceForwardingBacklog
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: The sidecar at {{ $labels.instance }} has had spans waiting for {{ $labels.destination }} for 10 minutes.
      runbook: docs/runbooks.md#adktraceforwardingbacklog
    expr: |-
      sum by (instance, destination) (adktrace_sidecar_forward_backlog_spans{}) > 10000 or (sum by (instance, destination) (adktrace_sidecar_forward_backlog_spans{}) > 0 unless sum by (instance, destination) (
        increase(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[10m]) and resets(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[10m]) > 0
        or last_over_time(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[10m]) - (
          last_over_time(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[90s] offset 10m) <= min_over_time(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[10m])
          or min_over_time(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[10m])
          unless ignoring (destination, result, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (destination, result, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[10m]) < ignoring (destination, result, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[10m]) and ignoring (destination, result, exported_service, retired, started_at) last_over_time(adktrace_sidecar_forwarded_spans_total{retired="true"}[10m]) unless adktrace_sidecar_forwarded_spans_total{result="sent", retired=""})
          )
        )
        or last_over_time(adktrace_sidecar_forwarded_spans_total{result="sent", retired=""}[10m])
      ) > 0)
  - alert: AdktraceForwardingLostSpans
    for: 0m
    labels:
      severity: warning
    annotations:
      summary: 'The sidecar at {{ $labels.instance }} dropped spans for {{ $labels.destination }} in the last 10 minutes:
        {{ printf "%.0f" $value }}.'
      runbook: docs/runbooks.md#adktraceforwardinglostspans
    expr: |-
      sum by (instance, destination) (
        increase(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[10m]) and resets(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[10m]) > 0
        or last_over_time(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[10m]) - (
          last_over_time(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[90s] offset 10m) <= min_over_time(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[10m])
          or min_over_time(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[10m])
          unless ignoring (destination, result, exported_service, retired, started_at) max_over_time(up[90s] offset 10m) == 1
          unless ignoring (destination, result, exported_service, retired, started_at) (
            bottomk by (started_at) (1, min_over_time(adktrace_new_totals[10m]))
            unless on (started_at) last_over_time(adktrace_new_totals[600s] offset 10m)
          )
          unless (
            count_over_time(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[10m]) < ignoring (destination, result, exported_service, retired, started_at) group_left () sum_over_time(up[10m])
            unless (min_over_time(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[10m]) and ignoring (destination, result, exported_service, retired, started_at) last_over_time(adktrace_sidecar_forwarded_spans_total{retired="true"}[10m]) unless adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""})
          )
        )
        or last_over_time(adktrace_sidecar_forwarded_spans_total{result=~"refused|expired", retired=""}[10m])
      ) > 0
  - alert: AdktraceSidecarDown
    for: 2m
    labels:
      severity: critical
    annotations:
      summary: The sidecar at {{ $labels.instance }} fails its scrapes.
      runbook: docs/runbooks.md#adktracesidecardown
    expr: max by (instance) (up{job=~".*adktrace.*"} or (up and on (job, instance) last_over_time(adktrace_sidecar_spans_total{result="accepted"}[1d])))
      == 0
