"""Three sidecars feed one server while all four are killed. TEST_SERVER_KILLS sets the number of kills."""

import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from random import Random
from threading import Event

import httpx
import pytest

from tests.server.helpers import create_sidecar
from tests.support.sidecar import ServerProcess
from tests.support.spans import TurnSpans, build_request

KILL_COUNT = int(os.environ.get("TEST_SERVER_KILLS", "5"))


def generate_turn(rng):
    turn = TurnSpans(rng, user=f"user-{rng.randrange(20)}")
    for _ in range(rng.randint(1, 3)):
        turn.add_model_call(rng.randint(1, 5000), rng.randint(1, 500), rng.choice(["gpt-4o", "gpt-4o-mini"]))
    for outcome in rng.choices(["ok", "error"], k=rng.randint(0, 3)):
        turn.add_tool_call(outcome=outcome)
    turn.add_root(rng.choice(["ok", "error", "cancelled"]))
    return turn.spans


def send_turns(sidecars, rng, stop_event):
    """Spread shuffled spans over `sidecars`, each request until it is acknowledged. Return the number of turns."""
    turn_count, pending_spans, requests = 0, [], []
    while requests or pending_spans or not stop_event.is_set():
        while len(pending_spans) < 100 and not stop_event.is_set():
            pending_spans += generate_turn(rng)
            turn_count += 1
        rng.shuffle(pending_spans)
        span_count = rng.randint(1, 40)
        if pending_spans:
            requests.append((rng.choice(sidecars), build_request(pending_spans[:span_count])))
            del pending_spans[:span_count]
        for sidecar, request in requests.copy():
            with suppress(httpx.HTTPError):
                sidecar.send(request)
                requests.remove((sidecar, request))
        time.sleep(0.05)
    return turn_count


def list_all_turns(server):
    page = {"next": None}
    while True:
        page = server.get("/api/turns", limit=1000, **({"cursor": page["next"]} if page["next"] else {}))
        yield from page["turns"]
        if not page["next"]:
            return


@pytest.mark.timeout(600 + 30 * KILL_COUNT)
def test_server_totals_equal_the_sum_of_sidecar_metrics(tmp_path):
    rng, stop_event = Random(18), Event()
    (prices := tmp_path / "prices.toml").write_text('[models."gpt-4o"]\ninput = 7\noutput = 11\n')
    with ExitStack() as stack:
        server = stack.enter_context(ServerProcess(tmp_path / "server"))
        sidecars = [
            stack.enter_context(create_sidecar(tmp_path / name, server, *flags, protocol=protocol))
            for name, protocol, flags in (("a", "grpc", ()), ("b", "http", ()), ("c", "grpc", ("--prices", prices)))
        ]
        load = stack.enter_context(ThreadPoolExecutor(1)).submit(send_turns, sidecars, Random(19), stop_event)
        stack.callback(stop_event.set)
        for process in rng.sample([server, server, *sidecars] * -(-KILL_COUNT // 5), KILL_COUNT):
            time.sleep(rng.uniform(0.1, 1.5))
            process.restart()
        stop_event.set()
        turn_count = load.result(120)
        for sidecar in sidecars:
            sidecar.wait_until_forwarded(300)
        scrapes = [sidecar.scrape_metrics() for sidecar in sidecars]
        overview, turns = server.get("/api/overview"), list(list_all_turns(server))

    def sum_metric(name, **labels):
        return sum(scrape.sum_samples(f"adktrace_{name}", **labels) for scrape in scrapes)

    assert sum_metric("sidecar_forwarded_spans_total", result="sent") == sum_metric(
        "sidecar_spans_total", result="accepted"
    )
    assert overview["turns"] == len(turns) == turn_count == sum_metric("invocations_total", origin="turn")
    assert Counter(turn["outcome"] for turn in turns) == {
        outcome: sum_metric("invocations_total", outcome=outcome) for outcome in ("ok", "error", "cancelled")
    }
    assert sum(turn["tool_calls"] for turn in turns) == sum_metric("tool_calls_total")
    assert sum(turn["tool_errors"] for turn in turns) == sum_metric("tool_calls_total", outcome="error")
    assert set(overview["models"]) == {"gpt-4o", "gpt-4o-mini"}
    for model, usage in overview["models"].items():
        assert usage["model_calls"] == sum_metric("model_calls_total", model=model)
        assert usage["input_tokens"] == sum_metric("model_tokens_total", model=model, direction="input")
        assert usage["output_tokens"] == sum_metric("model_tokens_total", model=model, direction="output")
        assert usage["cost_usd"] == pytest.approx(sum_metric("model_cost_usd_total", model=model), rel=1e-12)
    print(f"{KILL_COUNT} kills, {turn_count} turns, {sum_metric('sidecar_spans_total', result='accepted')} spans")
