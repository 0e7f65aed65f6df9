import re
import sys
from pathlib import Path

import pytest

from adktrace.sidecar.config import ServerSettings
from adktrace.sidecar.config.options import format_flag
from adktrace.sidecar.errors import StartupError
from adktrace.sidecar.server import Server
from tests.support.programs import find_free_port
from tests.support.sidecar import run_command

ADDRESS_FLAGS = {"grpc": "127.0.0.1:0", "http": "127.0.0.1:0"}


@pytest.mark.parametrize(
    ("module", "url", "extra"),
    [
        ("chdb", None, "chdb"),
        ("clickhouse_connect", None, "chdb"),
        ("clickhouse_connect", "http://127.0.0.1", "clickhouse"),
    ],
)
def test_missing_extra_is_named(module, url, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    settings = ServerSettings.load(clickhouse=url, data=str(tmp_path / "data"), **ADDRESS_FLAGS)
    with pytest.raises(StartupError, match=re.escape(f"pip install 'adktrace[{extra}]'")), Server(settings):
        pass
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("scheme", ["http", "tcp"])
def test_unusable_url_is_reported_without_its_password(scheme):
    url = f"{scheme}://ada:s3cret@127.0.0.1:{find_free_port()}"
    result = run_command("server", "--grpc", "0", "--http", "0", env={"ADKTRACE_CLICKHOUSE": url})
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert "clickhouse" in result.stderr.lower()
    assert "s3cret" not in result.stdout + result.stderr


def test_public_address_requires_a_token():
    with pytest.raises(StartupError, match="ADKTRACE_TOKEN"), Server(ServerSettings.load(http=":4318")):
        pass


def test_manual_documents_every_flag():
    manual = (Path(__file__).parents[2] / "docs" / "server.md").read_text()
    flags = {format_flag(name) for name in ServerSettings.model_fields if ServerSettings.get_option(name).has_flag}
    assert flags <= set(re.findall(r"`(--[a-z-]+)", manual))
