"""Exports the spans that no receiver but a sidecar may get."""

import logging
from typing import override

from adktrace.tracing.export.exporter import BatchExporter
from adktrace.tracing.export.safe_logging import logger


class SidecarExporter(BatchExporter):
    """Queues spans until the receiver is identified, and discards them unless it is a sidecar.

    Its spans are those that a sampler has dropped. Only a sidecar needs them, because it counts every turn.
    """

    @override
    def _send_batch(self, batch: list[bytes]) -> None:
        if self._identify_sidecar():
            super()._send_batch(batch)


class ProviderCopyExporter(SidecarExporter):
    """Exports copies of the spans of an application's provider, which may itself export to the same receiver.

    Until a sidecar has responded, the application may not be using one, so its absence is logged only once.
    """

    _has_logged_absence = False

    @property
    @override
    def pending_count(self) -> int:
        return 0 if self._is_default_address_unused else super().pending_count

    @override
    def request_flush(self) -> None:
        self._is_default_address_unused = False
        super().request_flush()

    @override
    def _initialize_state(self) -> None:
        super()._initialize_state()
        self._has_found_sidecar = False
        self._is_default_address_unused = False
        """Whether no address is configured and the latest connection failed. Flush and exit then do not wait."""

    @override
    def _identify_sidecar(self) -> bool:
        try:
            is_sidecar = super()._identify_sidecar()
        except Exception:
            self._is_default_address_unused = self._config.is_default_address and not self._has_found_sidecar
            if self._is_default_address_unused:
                self._log_absence("does not respond")
            raise
        self._has_found_sidecar, self._is_default_address_unused = is_sidecar, False
        if not is_sidecar:
            self._log_absence("is not an adktrace sidecar")
        return is_sidecar

    @override
    def _log_unavailable(self, error: Exception) -> None:
        if self._has_found_sidecar:
            super()._log_unavailable(error)
        else:
            self._log_absence(f"does not respond ({self._format_error(error)})")

    @override
    def _log_drops(self) -> None:
        if not self._is_default_address_unused:
            super()._log_drops()

    def _log_absence(self, reason: str) -> None:
        if not self._has_logged_absence and logger.isEnabledFor(logging.WARNING):
            self._has_logged_absence = True
            logger.warning(
                "%s %s, so turns go only to the application's tracer provider until a sidecar runs there. To count "
                "every turn and see live steps, set ADKTRACE_ENDPOINT to the address of `adktrace sidecar`.",
                self._config,
                reason,
            )
