"""Which queries count the turns that `replay_turn` ran."""

from adktrace.core.labels import REPLAY_LABEL
from adktrace.sidecar.storage.filter_syntax import split_label_filter
from adktrace.sidecar.storage.queries import TurnFilter


def includes_replays(params: TurnFilter, by: str = "") -> bool:
    """Return whether totals include replays, which requires that `params` or the grouping `by` names their label."""
    return REPLAY_LABEL in (by.removeprefix("label:"), *(split_label_filter(item)[0] for item in params.label))
