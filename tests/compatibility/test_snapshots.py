"""The structure of the public interfaces matches the files in snapshots/. Prose is not compared.

After an intended change, regenerate the files and review their diff:

    UPDATE_SNAPSHOTS=1 python -m pytest tests/compatibility/test_snapshots.py
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
from annotationlib import Format
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

import adktrace
import adktrace.testing
from adktrace.testing import call, say
from tests.compatibility.released import DATA_DIRECTORY, RETENTION_FLAGS, create_runner
from tests.support.programs import wait_until
from tests.support.sidecar import SidecarProcess, run_command

SNAPSHOT_DIRECTORY = Path(__file__).parent / "snapshots"
PROTOCOL_METHODS = {
    "__call__",
    "__enter__",
    "__exit__",
    "__aenter__",
    "__aexit__",
    "__getitem__",
    "__setitem__",
    "__delitem__",
    "__iter__",
    "__aiter__",
    "__len__",
    "__bool__",
}


def assert_snapshot(file_name, lines):
    path, actual = SNAPSHOT_DIRECTORY / file_name, "\n".join(lines) + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS") == "1":
        path.write_text(actual, encoding="utf-8")
    assert actual == path.read_text(encoding="utf-8"), f"{file_name} differs. UPDATE_SNAPSHOTS=1 regenerates it."


def remove_prose(value):
    if isinstance(value, list):
        return [remove_prose(item) for item in value]
    if not isinstance(value, dict):
        return value
    # A property with one of these names has a schema as its value, and is kept.
    return {
        key: remove_prose(item)
        for key, item in value.items()
        if not (key in ("description", "summary", "title") and isinstance(item, str))
    }


def test_openapi_document(tmp_path):
    with SidecarProcess(tmp_path) as sidecar:
        document = remove_prose(sidecar.get("/api/openapi.json"))
    del document["info"]["version"]
    assert_snapshot("openapi.json", [json.dumps(document, indent=1, sort_keys=True)])


async def scrape_during_streamed_turn(sidecar):
    """Scrape during a tool call, so that open steps and the time to the first chunk have samples."""
    monitor, expositions = adktrace.TracingMonitor(sidecar.endpoint), []

    def scrape_metrics() -> str:
        """Record the response of /metrics."""
        monitor.flush()
        wait_until(lambda: sidecar.read_metric("adktrace_open_steps"))
        sidecar.wait_until_forwarded()
        expositions.append(sidecar.http.get("/metrics").raise_for_status().text)
        return "Scraped."

    runner = create_runner([call("scrape_metrics"), say("Done.")], [scrape_metrics], monitors=[monitor])
    async with runner.stream("Scrape") as events:
        async for _ in events:
            pass
    monitor.flush()
    return expositions[0]


async def test_metric_names_types_and_labels(tmp_path):
    # Label names are visible only on samples, so the sidecar has stored turns and a forwarding destination.
    shutil.copytree(DATA_DIRECTORY / "ca22d4a" / "store", tmp_path / "data")
    with (
        SidecarProcess(tmp_path / "destination") as destination,
        SidecarProcess(tmp_path, *RETENTION_FLAGS, "--forward", destination.url) as sidecar,
    ):
        exposition = await scrape_during_streamed_turn(sidecar)
    labels = defaultdict(set)
    for family in text_string_to_metric_families(exposition):
        name = family.name + ("_total" if family.type == "counter" else "")
        if not name.startswith(("process_", "python_")):
            labels[name, family.type].update(label for sample in family.samples for label in sample.labels)
    lines = [" ".join([*key, *sorted(names)]) for key, names in sorted(labels.items())]
    assert_snapshot("metrics.txt", lines)


def read_help(*command):
    """Return the usage line, and each section's entries as pairs of a term and its description."""
    result = run_command(*command, "--help", env={"COLUMNS": "200", "NO_COLOR": "1"})
    assert result.returncode == 0, result.stderr
    sections = {}
    for title, body in re.findall(r"^(Options|Arguments|Commands):\n((?:  .*\n)+)", result.stdout, re.MULTILINE):
        entries = [entry.strip().partition("  ") for entry in re.split(r"\n(?=  \S)", body)]
        sections[title] = [(" ".join(term.split()), " ".join(description.split())) for term, _, description in entries]
    return result.stdout.splitlines()[0], sections


def test_command_line():
    lines = []
    for command in [(), *((name,) for name, _ in read_help()[1]["Commands"])]:
        usage, sections = read_help(*command)
        lines.append(usage)
        for title, entries in sections.items():
            lines.append(f"  {title}:")
            for term, description in entries:
                # Of a default that is a sentence, only the literal values are structural.
                default = re.search(r"Default: (.*?)(?:\.(?: |$)|$)", description)
                literals = re.findall(r"\S*(?:\d|[A-Z]_)[^\s,;]*|^\w+(?=,|$)", default[1]) if default else []
                details = [f"[default: {', '.join(literals)}]"] if literals else []
                lines.append(" ".join([f"    {term}", *details, *re.findall(r"\[[^\]]*\]$", description)]))
    assert_snapshot("commands.txt", lines)


def format_default(value):
    """Format a default without module names, private class names or memory addresses."""
    if value is None or isinstance(value, str | bytes | int | float | tuple):
        return repr(value)
    if isinstance(value, Mapping):
        return repr(dict(value))
    return repr(value) if dataclasses.is_dataclass(value) and type(value).__name__ in adktrace.__all__ else "..."


def format_callable(name, value):
    try:
        signature = inspect.signature(value, annotation_format=Format.STRING)
    except ValueError:
        return name
    parameters = []
    for parameter in signature.parameters.values():
        default = (
            parameter.empty if parameter.default is parameter.empty else SourceText(format_default(parameter.default))
        )
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{'async ' if inspect.iscoroutinefunction(value) else ''}{name}{inspect.Signature(parameters)}"


class SourceText(str):
    """A string whose repr has no quotes."""

    __repr__ = str.__str__


def describe_class(name, cls):
    yield f"class {format_callable(name, cls)}"
    public_bases = [
        base for base in cls.__mro__[1:-1] if base.__module__ == "builtins" or base.__name__ in adktrace.__all__
    ]
    if public_bases:
        yield f"  bases: {', '.join(base.__name__ for base in public_bases)}"
    own_classes = [base for base in cls.__mro__ if base.__module__.startswith("adktrace")]
    members = {
        member for base in own_classes for member in [*vars(base), *inspect.get_annotations(base, format=Format.STRING)]
    }
    for member in sorted(members):
        if not member.startswith("_") or member in PROTOCOL_METHODS:
            value = getattr(cls, member, None)
            is_method = inspect.isfunction(value) or inspect.ismethod(value)
            yield f"  {format_callable(member, value) if is_method else member}"


def test_public_names():
    lines = []
    for module in (adktrace, adktrace.testing):
        for name in sorted(module.__all__):
            value, qualified_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                lines.extend(describe_class(qualified_name, value))
            else:
                lines.append(format_callable(qualified_name, value) if inspect.isfunction(value) else qualified_name)
    assert_snapshot("public_names.txt", lines)
