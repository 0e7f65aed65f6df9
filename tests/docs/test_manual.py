import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import find_free_port

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/**/*.md")]


def find_code_blocks(language):
    return [
        pytest.param(match[1], id=f"{page.name}:{text.count(chr(10), 0, match.start()) + 1}")
        for page in PAGES
        for text in [page.read_text(encoding="utf-8")]
        for match in re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    ]


def read_without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("code", find_code_blocks("python"))
def test_every_python_block_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code, encoding="utf-8")
    environment = {key: value for key, value in os.environ.items() if not key.endswith("_API_KEY")}
    environment |= {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{find_free_port()}",
        "XDG_DATA_HOME": str(tmp_path),
    }
    process = subprocess.run(
        [sys.executable, "example.py"], cwd=tmp_path, env=environment, input="", capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_without_code(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_reference_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["render_page"](), "run: make generate"
