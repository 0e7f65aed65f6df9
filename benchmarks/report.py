"""Times actions and prints results as Markdown tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def format_duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 0.9995 else ("ms", 1e3) if seconds >= 0.0009995 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def format_megabytes(size: float) -> str:
    return f"{size / 1e6:.0f} MB"


def measure_median_seconds(action: Callable[[], object], repetitions: int = 9) -> float:
    samples = []
    for _ in range(repetitions):
        started = time.perf_counter()
        action()
        samples.append(time.perf_counter() - started)
    return statistics.median(samples)
