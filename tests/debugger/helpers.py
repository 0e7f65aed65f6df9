"""Sends turns and live reports to a sidecar."""

import time

from adktrace.semconv.live_report import LiveReport, encode_report
from tests.support.spans import build_request

SECOND_NS = 10**9


def get_past_time_ns(age_seconds):
    return time.time_ns() - age_seconds * SECOND_NS


def send_turns(sidecar, *turns, service="shop"):
    sidecar.send(build_request([span for turn in turns for span in turn.spans], service))


def send_live_report(sidecar, process_id, sequence, *steps, service="shop"):
    sidecar.send(encode_report(LiveReport(process_id, sequence, service, steps)).SerializeToString(), "/v1/logs")
