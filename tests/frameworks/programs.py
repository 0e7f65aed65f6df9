"""Runs each framework's scripted program in its own environment, with the setup code in docs/frameworks.md."""

import json
import re
import subprocess
from pathlib import Path

from tests.support.programs import TOOLS_DIRECTORY, require_program, require_python, skip_missing_dependency
from tests.support.sidecar import build_environment

AGENTS_DIRECTORY = Path(__file__).parent / "agents"
MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "frameworks.md"
SNIPPETS = dict(
    re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```', MANUAL_PAGE.read_text("utf-8"), re.DOTALL | re.MULTILINE)
)

# The environment, the program, and the manual's snippets that are prepended to it.
FRAMEWORKS = {
    "google-adk": ("google-adk", "with_google_adk.py", ["provider"]),
    "google-adk-content": ("google-adk", "with_google_adk.py", ["provider"]),
    "google-adk-old-schema": ("google-adk", "with_google_adk.py", ["provider"]),
    "google-adk-1": ("google-adk-1", "with_google_adk.py", ["provider"]),
    "openinference-adk": ("google-adk", "with_google_adk.py", ["provider", "openinference-adk"]),
    "pydantic-ai": ("pydantic-ai", "with_pydantic_ai.py", ["provider", "pydantic-ai"]),
    "openai-agents": ("openai-agents", "with_openai_agents.py", ["provider", "openai-agents"]),
    "adk-ts": ("adk-ts", "with_adk_ts.mjs", ["adk-ts"]),
    "langgraph": ("langgraph", "with_langgraph.py", ["provider", "langgraph"]),
    "vercel-ai": ("vercel-ai", "with_vercel_ai.mjs", ["vercel-ai"]),
    "vercel-ai-legacy": ("vercel-ai", "with_vercel_ai.mjs", ["vercel-ai"]),
}
VARIABLES = {
    "google-adk-content": {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_ONLY"},
    "google-adk-old-schema": {"ADK_TELEMETRY_SCHEMA_VERSION_OPT_IN": "1"},
    "openai-agents": {"OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "10000"},
}
OFFLINE_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "NO_GCE_CHECK": "true",
    "OTEL_NODE_RESOURCE_DETECTORS": "env",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}


def run_scenarios(framework, sidecar, directory):
    """Run the program of `framework`, with that as its service name, and return the counts of each scenario."""
    environment, name, snippets = FRAMEWORKS[framework]
    setup_code = "".join(SNIPPETS[snippet] for snippet in snippets).replace('"travel"', f'"{framework}"')
    if framework == "vercel-ai-legacy":
        setup_code = setup_code.replace("OpenTelemetry", "LegacyOpenTelemetry")
    setup_code, replacement_count = re.subn(
        r"localhost:431([78])", lambda match: _get_address(sidecar, match[1]), setup_code
    )
    assert replacement_count == 1, "the program would send to a sidecar that is not this test's"
    program, counts = directory / name, directory / "counts.json"
    program.write_text(setup_code + (AGENTS_DIRECTORY / name).read_text("utf-8"), "utf-8")
    result = subprocess.run(
        [
            _prepare_node(environment, directory) if name.endswith(".mjs") else require_python(environment),
            program,
            counts,
        ],
        cwd=directory,
        env=build_environment(
            OTEL_SERVICE_NAME=framework,
            # Node's SDK also sends metrics and logs, to the default port unless this variable is set.
            OTEL_EXPORTER_OTLP_ENDPOINT=sidecar.url,
            PYTHONPATH=str(AGENTS_DIRECTORY),
            **OFFLINE_VARIABLES,
            **VARIABLES.get(framework, {}),
        ),
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(counts.read_text())


def _get_address(sidecar, last_digit):
    return f"127.0.0.1:{sidecar.grpc_port if last_digit == '7' else sidecar.http_port}"


def _prepare_node(environment, directory):
    modules = TOOLS_DIRECTORY / environment / "node_modules"
    if not modules.exists():
        skip_missing_dependency(f"The environment {environment}")
    (directory / "node_modules").symlink_to(modules)
    return require_program("node")
