"""The CPU of one turn, untraced and traced, and the time to a first turn, in adktrace and in its peers."""

import json
import subprocess
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.report import format_duration, measure_median_seconds, print_table
from benchmarks.senders import get_accepted_span_count
from tests.support.programs import require_python
from tests.support.sidecar import SidecarProcess, build_environment

PEERS = ("openai-agents", "google-adk", "pydantic-ai")
FRAMEWORKS = ("adktrace", *PEERS)
PASSES, ROUNDS = 3, 6
# Few enough that their spans fit the stock batch processor's queue, which drops what does not.
TURNS_PER_ROUND = {"adktrace": 250, "sdk-alone": 250, **dict.fromkeys(PEERS, 60)}

_WORKER = Path(__file__).with_name("workers") / "main.py"
_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "NO_GCE_CHECK": "true",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def run_benchmark(directory: Path) -> None:
    cases = [(name, tracing) for name in FRAMEWORKS for tracing in ("off", "stock")]
    cases += [("adktrace", "own"), ("sdk-alone", "stock")]
    rounds: dict[tuple[str, str], list[float]] = defaultdict(list)
    spans: dict[str, float] = {}
    with SidecarProcess(directory) as sidecar:
        work = partial(run_turns, f"http://{sidecar.endpoint}")
        for name, tracing in cases * PASSES:
            before = get_accepted_span_count(sidecar)
            rounds[name, tracing] += work(name, tracing, ROUNDS, TURNS_PER_ROUND[name])[1:]
            if tracing != "off":
                spans[name] = (get_accepted_span_count(sidecar) - before) / (ROUNDS * TURNS_PER_ROUND[name])
                if not spans[name] or spans[name] % 1:
                    raise RuntimeError(f"{name} lost spans: {spans[name]} a turn arrived.")
        first = {name: measure_median_seconds(partial(work, name, "off", 1, 1), 5) for name in FRAMEWORKS}

    def get_measurements(name: str, tracing: str) -> tuple[float, ...]:
        off, traced = median(rounds[name, "off"]), median(rounds[name, tracing])
        return off, traced, traced - off, first[name]

    best = [min(column) for column in zip(*(get_measurements(peer, "stock") for peer in PEERS), strict=True)]
    rows = [[peer, f"{spans[peer]:.0f}", *map(format_duration, get_measurements(peer, "stock"))] for peer in PEERS]
    for tracing, label in (("stock", "copied to a stock provider"), ("own", "built-in exporter only")):
        adktrace_results = zip(get_measurements("adktrace", tracing), best, strict=True)
        cells = [f"{format_duration(own)} ({peer / own:.1f}x)" for own, peer in adktrace_results]
        rows.append([f"adktrace, {label}", f"{spans['adktrace']:.0f}", *cells])
    floor = median(rounds["sdk-alone", "stock"])
    rows.append(
        [
            "the stock SDK alone",
            f"{spans['sdk-alone']:.0f}",
            "",
            "",
            f"{format_duration(floor)} ({best[2] / floor:.1f}x)",
            "",
        ]
    )
    print_table("A turn", ["framework", "spans", "untraced", "traced", "tracing adds", "import and first turn"], rows)


def run_turns(endpoint: str, name: str, tracing: str, rounds: int, turns: int) -> list[float]:
    """Start a worker, and return its CPU seconds a turn in each round."""
    python = require_python(name) if name in PEERS else sys.executable
    command = [python, _WORKER, name.replace("-", "_"), tracing, endpoint, str(rounds), str(turns)]
    environment = build_environment(OTEL_EXPORTER_OTLP_ENDPOINT=endpoint, **_OFFLINE)
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
