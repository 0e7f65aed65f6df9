"""The sidecars that forward only a sample of their turns to a server."""

import logging
from operator import attrgetter

from adktrace.semconv.sampling_notice import SamplingNotice
from adktrace.sidecar.live.replicas import ReplicaChannel, SharedMapping
lazy from adktrace.sidecar.storage.results.base import to_datetime
lazy from adktrace.sidecar.storage.results.steps import SampledSidecar

logger = logging.getLogger(__name__)


class SampledSidecars:
    """Retains each notice for `retention_seconds`, because the stored turns are incomplete for that long."""

    def __init__(self, channel: ReplicaChannel, retention_seconds: float) -> None:
        self._ratios = SharedMapping(channel, "sampling_notice", retention_seconds)

    def add_notice(self, notice: SamplingNotice) -> None:
        """Record `notice` for all replicas."""
        if notice.pod not in self._ratios:
            logger.warning("The sidecar in %s forwards only a sample of its turns.", notice.pod)
        self._ratios.add(notice.pod, repr(notice.ratio))

    def list_sidecars(self) -> list[SampledSidecar]:
        """Return the sidecars, most recently reporting first."""
        sidecars = [
            SampledSidecar(pod, float(ratio), to_datetime(int(published_at) * 10**9))
            for pod, (ratio, published_at) in self._ratios.to_dict().items()
        ]
        return sorted(sidecars, key=attrgetter("reported_at", "pod"), reverse=True)
