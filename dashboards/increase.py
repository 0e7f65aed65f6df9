"""The exact increase of each series of a counter in a window, in plain PromQL.

PromQL's own increase() extrapolates, and misses the first increment of a series that starts above zero. Here the
increase is the last value minus a baseline, which depends on what Prometheus had scraped from the target:

    the series had a value just before the window        that value
    the target was scraped while the series was absent   zero: all of it is new
    the series came with the first scrape of new totals  zero: all of it is recent
    the series came with the target's first scrape       its first value: the rest is of unknown age
"""

from collections.abc import Sequence

from adktrace.metrics.definitions import NEW_TOTALS, NEW_TOTALS_SECONDS

MAX_BASELINE_AGE = "90s"
"""Without this bound, all events of a long scrape gap would be attributed to the first window after it."""


def build_increase_query(name: str, matchers: Sequence[str], metric_labels: Sequence[str], window: str, up: str) -> str:
    """Return the PromQL. `metric_labels` are the labels of the exposition, and `up` selects at least its targets."""
    # A retired series takes over the counts of idle ones, so its increase is not activity.
    series = name + "{" + ", ".join((*matchers, 'retired=""')) + "}"
    inside, before = f"[{window}]", f"[{MAX_BASELINE_AGE}] offset {window}"
    # Job and instance are not enough: when any other label of a target changes, all its series start anew.
    same_target = f"ignoring ({', '.join((*metric_labels, 'exported_service', 'retired', *NEW_TOTALS.labels))})"

    last, first = f"last_over_time({series}{inside})", f"min_over_time({series}{inside})"
    # A sidecar's totals never fall. MetricsMonitor's do, and so do those of a sidecar that lost its data directory.
    was_reset = f"resets({series}{inside}) > 0"
    # A value that fell at the window's edge started again from zero.
    baseline = f"last_over_time({series}{before}) <= {first}"
    target_was_up = f"max_over_time({up}{before}) == 1"
    missed_scrape = f"count_over_time({series}{inside}) < {same_target} group_left () sum_over_time({up}{inside})"
    # A series also misses scrapes once it is retired, so where any was, only those still served count as new.
    any_retired = f'last_over_time({name}{{retired="true"}}{inside})'
    # A sidecar that moves to another address keeps its totals, which are new only on the target that had them first.
    has_new_totals = f"""bottomk by (started_at) (1, min_over_time({NEW_TOTALS.name}{inside}))
      unless on (started_at) last_over_time({NEW_TOTALS.name}[{NEW_TOTALS_SECONDS}s] offset {window})"""
    return f"""
  increase({series}{inside}) and {was_reset}
  or {last} - (
    {baseline}
    or {first}
    unless {same_target} {target_was_up}
    unless {same_target} (
      {has_new_totals}
    )
    unless (
      {missed_scrape}
      unless ({first} and {same_target} {any_retired} unless {series})
    )
  )
  or {last}
"""
