"""The OTLP log record in which a sidecar tells a server that it forwards only a sample of its turns."""

from contextlib import suppress
from typing import NamedTuple

import orjson
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from adktrace.semconv.live_report import encode_event, find_events
from adktrace.semconv.values import parse_text

EVENT_NAME = "adktrace.sampling"


class SamplingNotice(NamedTuple):
    """The sidecar in `pod` runs with `--sample` set to `ratio`."""

    pod: str
    ratio: float


def encode_notice(notice: SamplingNotice) -> ExportLogsServiceRequest:
    """Encode `notice` as one log record."""
    return encode_event(EVENT_NAME, "adktrace-sidecar", orjson.dumps(notice._asdict()).decode())


def decode_notices(request: ExportLogsServiceRequest) -> list[SamplingNotice]:
    """Return the valid notices in `request`."""
    notices = []
    for _, body in find_events(request, EVENT_NAME):
        with suppress(orjson.JSONDecodeError):
            match orjson.loads(body):
                case {"pod": str(pod), "ratio": int(ratio) | float(ratio)} if 0 <= ratio < 1:
                    notices.append(SamplingNotice(parse_text(pod), float(ratio)))
    return notices
