"""Makes the ingest load quickly: turns of 8 spans of about 520 bytes, with random ids, labels, times and tokens."""

import random
import struct
import time
from collections.abc import Iterator
from typing import Any

from adktrace.otlp.requests import join_request, split_request
from tests.support.spans import TurnSpans, build_request, encode_key_values

SPANS_PER_TURN = 8
TURNS_PER_REQUEST = 64
SPANS_PER_REQUEST = SPANS_PER_TURN * TURNS_PER_REQUEST
USERS = 10_000
TENANTS = 50

_TOKENS = 16_000
_USER_PLACEHOLDER = "user-#####"
_TENANT_PLACEHOLDER = "tenant-##"


def _build_template(rng: random.Random, variant: int) -> tuple[list[bytes], list[int]]:
    """Return one turn's spans with %-placeholders, and their time offsets in nanoseconds."""
    turn = TurnSpans(rng, user=_USER_PLACEHOLDER, agent=f"agent-{variant % 5}")
    failed = variant == 0
    for call in range(3):
        attributes = {"gen_ai.provider.name": "openai", "gen_ai.response.id": f"resp_{turn.turn_id[:12]}{call}"}
        turn.add_model_call(
            _TOKENS + call,
            20 + variant,
            ("gpt-4o", "gpt-4o-mini")[variant % 2],
            attributes,
            start=1 + 300 * call,
            end=280 + 300 * call,
        )
    for call, tool in enumerate((f"search_{variant % 20}", "save_report")):
        attributes = {"gen_ai.tool.call.id": f"call_{turn.turn_id[:12]}{call}"}
        span = turn.add_tool_call(
            tool, attributes, outcome="error" if failed else "ok", start=282 + 300 * call, end=299 + 300 * call
        )
        if failed:
            span.status.message = "Connection reset by the inventory service"
    if variant % 2:
        turn.add_artifact(start=585, end=590)
    else:
        turn.add_permission("denied" if variant % 10 == 0 else "allowed", start=585, end=590)
    turn.add_step("agent", f"invoke_agent {turn.agent}", start=0.5, end=890)
    turn.add_root("error" if failed else "ok", end=900)
    for span in turn.spans:
        span.attributes.extend(encode_key_values({"adktrace.label.tenant": _TENANT_PLACEHOLDER}))

    fields: dict[bytes, str] = {
        turn.trace_id: "trace",
        turn.root_id: "span7",
        turn.turn_id.encode(): "turn",
        turn.turn_id[:12].encode(): "call",
        turn.invocation_id.encode(): "invocation",
        turn.session.encode(): "session",
        _USER_PLACEHOLDER.encode(): "user",
        _TENANT_PLACEHOLDER.encode(): "tenant",
        **{b"\x18" + _encode_varint(_TOKENS + call): f"tokens{call}" for call in range(3)},
    }
    offsets: list[int] = []
    for index, span in enumerate(turn.spans):
        fields[span.span_id] = f"span{index}"
        for time_ns in (span.start_time_unix_nano, span.end_time_unix_nano):
            fields[struct.pack("<Q", time_ns)] = f"time{len(offsets)}"
            offsets.append(time_ns - turn.start_ns)
    spans = [span.SerializeToString().replace(b"%", b"%%") for span in turn.spans]
    for value, name in fields.items():
        spans = [span.replace(value.replace(b"%", b"%%"), f"%({name})b".encode()) for span in spans]
    return spans, offsets


def _encode_varint(value: int) -> bytes:
    return bytes((value & 0x7F | 0x80, value >> 7))


class LoadGenerator:
    def __init__(self, seed: int) -> None:
        self._rng = random.Random(seed)
        self._templates = [_build_template(self._rng, variant) for variant in range(100)]
        self._sources = [
            next(split_request(build_request([], resource={"service.version": version})))[0]
            for version in ("1.0", "1.1")
        ]
        self.recent_turn_id = ""

    def generate_turn(self) -> list[bytes]:
        rng = self._rng
        spans, offsets = rng.choice(self._templates)
        start, time_scale, random_bytes = time.time_ns(), rng.uniform(0.5, 3), rng.randbytes(150)
        self.recent_turn_id = random_bytes[16:32].hex()
        fields: dict[bytes, Any] = {
            b"trace": random_bytes[:16],
            b"turn": self.recent_turn_id.encode(),
            b"invocation": random_bytes[32:48].hex().encode(),
            b"session": random_bytes[48:64].hex().encode(),
            b"call": random_bytes[64:70].hex().encode(),
            b"tenant": b"tenant-%02d" % rng.randrange(TENANTS),
            b"user": b"user-%05d" % rng.randrange(USERS),
        }
        for index in range(SPANS_PER_TURN):
            fields[b"span%d" % index] = random_bytes[70 + 8 * index : 78 + 8 * index]
        for index in range(3):
            fields[b"tokens%d" % index] = b"\x18" + _encode_varint(rng.randrange(200, _TOKENS))
        for index, offset in enumerate(offsets):
            fields[b"time%d" % index] = struct.pack("<Q", start + int(offset * time_scale))
        return [span % fields for span in spans]

    def build_request(self, spans: list[bytes]) -> bytes:
        return join_request([(self._rng.choice(self._sources), spans)])

    def generate_requests(self, count: int) -> Iterator[bytes]:
        for _ in range(count):
            yield self.build_request([span for _ in range(TURNS_PER_REQUEST) for span in self.generate_turn()])
