import argparse
import compileall
import importlib
import tempfile
from pathlib import Path

PARTS = ("turn", "ingest", "runtime_sizes", "sidecar_sizes", "large_store", "clickhouse")

parser = argparse.ArgumentParser("python -m benchmarks", description="Run this while nothing else runs.")
parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(PARTS)}. By default, all.")
parser.add_argument("--millions", type=int, help="The millions of spans in large_store (14) and clickhouse (100).")
arguments = parser.parse_args()
selected_parts = arguments.parts or PARTS
if unknown := set(selected_parts) - set(PARTS):
    parser.error(f"there is no part named {', '.join(unknown)}")
# Installed packages have their bytecode, and a checkout may not.
compileall.compile_dir(Path(__file__).parents[1] / "adktrace", quiet=1)
for part in selected_parts:
    # The system's temporary directory may be in memory, where a commit costs nothing.
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=Path(__file__).parent) as directory:
        options = (
            {"millions": arguments.millions} if arguments.millions and part in ("large_store", "clickhouse") else {}
        )
        importlib.import_module(f"benchmarks.{part}").run_benchmark(Path(directory), **options)
