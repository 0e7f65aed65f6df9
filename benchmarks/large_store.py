"""Fills a sidecar past its disk cap, then queries it during ingest."""

import sqlite3
import threading
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.load import SPANS_PER_REQUEST, LoadGenerator
from benchmarks.report import format_duration, format_megabytes, measure_median_seconds, print_table
from benchmarks.senders import (
    create_grpc_connector,
    get_directory_size,
    measure_ingest_rate,
    read_memory_bytes,
    send_all,
)
from tests.support.sidecar import SidecarProcess

# At the default size this holds about ten million spans, so retention is at work for the last quarter of the run.
MAX_DISK_BYTES = 1_600_000_000
ROUNDS_PER_MILLION, REQUESTS_PER_ROUND = 10, 196

QUERY_PATHS = (
    "/api/turns",
    "/api/turns?outcome=error",
    "/api/turns?outcome=lost",
    "/api/turns?agent=agent-3&model=gpt-4o",
    "/api/turns?agent=agent-1&tool=search_2",
    "/api/turns?tool=search_7&outcome=error",
    "/api/turns?user=user-00042",
    "/api/turns?user=nobody",
    "/api/turns?min_duration_ms=2690",
    "/api/turns?min_duration_ms=60000",
    "/api/turns?until=2m",
    "/api/turns?label=tenant:tenant-07",
    "/api/turns?label=tenant:tenant-07&outcome=lost",
    "/api/turns?tool_outcome=error",
    "/api/turns?finding=tool_loop",
    "/api/turns?score=thumbs<1",
    "/api/turns?sort=cost",
    "/api/turns?sort=duration&label=version:1.1",
    "/api/turns?q=connection+reset",
    "/api/turns?q=report",
    "/api/turns?q=absent",
    "/api/overview",
    "/api/breakdown?by=tenant",
    "/api/breakdown?by=tenant&outcome=ok",
    "/api/breakdown?by=model",
    "/api/breakdown?by=user&limit=100",
    "/api/compare?by=version&baseline=1.0&candidate=1.1",
    "/api/denials",
    "/api/permissions?decision=denied",
    "/api/permissions?decided_by=timeout",
    "/api/tools",
    "/api/artifacts?name=report",
    "/api/artifacts?name=absent",
    "/",
    "/?agent=agent-3",
    "/metrics",
)


def run_benchmark(directory: Path, millions: int = 14) -> None:
    load = LoadGenerator(3)
    with SidecarProcess(directory, "--max-disk", f"{MAX_DISK_BYTES}B") as sidecar:
        old_turn = sidecar.get(f"/api/turns/{_fill_store(sidecar, load, millions)}")
        by_id = [f"/api/turns/{old_turn['turn_id']}", f"/api/turns/{old_turn['invocation_ids'][0]}"]
        paths = {"a turn by its id": by_id[0], "by an invocation id": by_id[1], "its page": by_id[0][4:]}
        paths["its session"] = f"/api/turns?session={old_turn['session_id']}"
        done = threading.Event()
        ingest = threading.Thread(target=_send_until_stopped, args=(sidecar, load, done))
        ingest.start()
        try:
            rows = [
                [name, format_duration(measure_median_seconds(partial(_request_path, sidecar, path)))]
                for name, path in (paths | {f"`{path}`": path for path in QUERY_PATHS}).items()
            ]
        finally:
            done.set()
            ingest.join()
        print_table(f"Queries on {_count_stored_spans(sidecar):,} spans, during ingest", ["query", "time"], rows)


def _fill_store(sidecar: SidecarProcess, load: LoadGenerator, millions: int) -> str:
    """Fill the store, and return the id of a turn from the middle of the run."""
    connect, rows, turn_ids = create_grpc_connector(sidecar.endpoint), [], []
    for million in range(1, millions + 1):
        rates, sizes = [], []
        for _ in range(ROUNDS_PER_MILLION):
            requests = load.generate_requests(REQUESTS_PER_ROUND)
            rates.append(measure_ingest_rate(sidecar, connect, requests, REQUESTS_PER_ROUND * SPANS_PER_REQUEST))
            sizes.append(get_directory_size(sidecar.data))
        turn_ids.append(load.recent_turn_id)
        if million in (1, 5, 10, millions):
            sizes_text = map(
                format_megabytes, (read_memory_bytes(sidecar), read_memory_bytes(sidecar, "VmHWM"), max(sizes))
            )
            rows.append(
                [f"{million} million", f"{_count_stored_spans(sidecar):,}", f"{median(rates):,.0f}", *sizes_text]
            )
        if max(sizes) > MAX_DISK_BYTES:
            raise RuntimeError(f"The data directory grew to {max(sizes)} bytes, past its cap.")
    header = ["spans sent", "stored", "spans a second", "memory", "peak memory", "disk"]
    print_table(f"A long run with a disk cap of {format_megabytes(MAX_DISK_BYTES)}", header, rows)
    return turn_ids[millions // 2]


def _send_until_stopped(sidecar: SidecarProcess, load: LoadGenerator, done: threading.Event) -> None:
    while not done.is_set():
        send_all(create_grpc_connector(sidecar.endpoint), load.generate_requests(4), senders=1)


def _request_path(sidecar: SidecarProcess, path: str) -> None:
    sidecar.http.get(path).raise_for_status()


def _count_stored_spans(sidecar: SidecarProcess) -> int:
    with closing(sqlite3.connect(f"file:{sidecar.data / 'spans.db'}?mode=ro", uri=True)) as db:
        return db.execute("SELECT sum(spans) FROM batches").fetchone()[0]
