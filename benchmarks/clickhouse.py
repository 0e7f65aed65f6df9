"""Bulk-loads the embedded engine, then measures a server's disk use, queries and ingest rate."""

import os
import time
from functools import partial
from pathlib import Path

from benchmarks.clickhouse_load import load_spans
from benchmarks.ingest import REQUESTS, SPANS, WARM_UP_REQUESTS, convert_for_jaeger, measure_jaeger
from benchmarks.load import SPANS_PER_TURN, LoadGenerator
from benchmarks.report import format_duration, measure_median_seconds, print_table
from benchmarks.senders import SENDERS, create_grpc_connector, send_all
from tests.support.sidecar import ServerProcess

FLEET_SENDERS = 32
QUERY_PATHS = (
    "/api/turns",
    "/api/turns?outcome=error",
    "/api/turns?label=tenant:tenant-7&tool=tool_3",
    "/api/turns?q=timeout",
    "/api/turns?outcome=lost",
    "/api/turns?sort=cost",
    "/api/breakdown?by=tenant",
    "/api/overview",
    "/api/tools",
    "/api/permissions",
    "/api/artifacts",
)


def run_benchmark(directory: Path, millions: int = 100) -> None:
    server, started = ServerProcess(directory / "server"), time.perf_counter()
    span_count, bytes_by_table, (turn_id, session_id, user_id) = load_spans(server.data, millions * 10**6)
    rows = [[f"`{table}`", f"{size / span_count:.1f}"] for table, size in bytes_by_table.items()]
    rows.append(["total", f"{sum(bytes_by_table.values()) / span_count:.1f}"])
    title = f"Disk for {span_count:,} spans, loaded in {format_duration(time.perf_counter() - started)}"
    print_table(title, ["table", "bytes a span"], rows)

    paths = {
        "a turn by id": f"/api/turns/{turn_id}",
        "a session by id": f"/api/session?session={session_id}",
        "a user's turns": f"/api/turns?user={user_id}",
    } | {f"`{path}`": path for path in QUERY_PATHS}
    load = LoadGenerator(1)
    warm_up = list(load.generate_requests(WARM_UP_REQUESTS))
    requests = {senders: list(load.generate_requests(REQUESTS)) for senders in (SENDERS, FLEET_SENDERS)}
    with server:
        rows = [
            [name, format_duration(measure_median_seconds(partial(server.get, path), 5))]
            for name, path in paths.items()
        ]
        print_table("Queries", ["query", "time"], rows)
        send_all(create_grpc_connector(server.endpoint), warm_up)
        results = {senders: _measure_ingest(server, part, senders) for senders, part in requests.items()}
    translated = [list(map(convert_for_jaeger, part)) for part in (warm_up, requests[SENDERS])]
    jaeger_rate = measure_jaeger(directory / "jaeger", *translated)
    rows = [[f"Jaeger on Badger, {SENDERS} senders", f"{jaeger_rate:,.0f}", ""]]
    rows += [
        [f"server, {senders} senders", f"{rate:,.0f} ({rate / jaeger_rate:.1f}x)", format_duration(cpu_seconds)]
        for senders, (rate, cpu_seconds) in results.items()
    ]
    print_table("Ingest", ["receiver", "spans a second", "CPU a span, with the engine"], rows)


def _measure_ingest(server: ServerProcess, requests: list[bytes], senders: int) -> tuple[float, float]:
    """Return the spans per second and the CPU seconds per span. Raise RuntimeError if a turn is missing."""
    # Only these requests have this tool, which is called once in each turn.
    path = "/api/overview?tool=save_report&since=2h"
    turns_before, cpu_before = server.get(path)["turns"], _read_cpu_seconds(server)
    seconds = send_all(create_grpc_connector(server.endpoint), requests, senders)
    cpu_seconds = _read_cpu_seconds(server) - cpu_before
    if (stored_count := server.get(path)["turns"] - turns_before) != SPANS // SPANS_PER_TURN:
        raise RuntimeError(f"The server stored {stored_count} of {SPANS // SPANS_PER_TURN} turns.")
    return SPANS / seconds, cpu_seconds / SPANS


def _read_cpu_seconds(server: ServerProcess) -> float:
    user_ticks, system_ticks = Path(f"/proc/{server.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")
