import logging
import os
import re
from pathlib import Path
from unittest import mock

import pytest

from adktrace.core.tokens import Token, TokenScope, load_token
from adktrace.sidecar.config import Address, ClientSettings, SidecarSettings
from adktrace.sidecar.config.options import format_flag, format_variable
from adktrace.sidecar.config.settings import validate_settings
from adktrace.sidecar.errors import StartupError

DAY = 86_400


def patch_environment(**variables):
    environment = {format_variable(name): value for name, value in variables.items()}
    return mock.patch.dict(os.environ, environment | {"HOME": str(Path.home())}, clear=True)


def load_settings(**variables):
    with patch_environment(**variables):
        settings = SidecarSettings.load()
    validate_settings(settings)
    return settings


def test_defaults_listen_on_loopback_and_remove_content():
    settings = load_settings()
    assert (str(settings.grpc), str(settings.http)) == ("127.0.0.1:4317", "127.0.0.1:4318")
    assert (settings.retention, settings.max_disk, settings.keep_content) == (7 * DAY, 10 << 30, False)


@pytest.mark.parametrize("blank", ["", ' "" '])
def test_blank_variables_are_treated_as_unset(blank):
    assert (
        load_settings(**dict.fromkeys(SidecarSettings.model_fields, blank)).model_dump() == load_settings().model_dump()
    )


@pytest.mark.parametrize("template", ["{}", " {} \r\n", '"{}"', "'{}'\r", "\ufeff{}", "{}\xa0"])
@pytest.mark.parametrize(
    ("name", "texts", "expected"),
    [
        ("retention", ["36h", "36 Hours", "1.5d", "1d12h", "1d 12h", "2160m"], 1.5 * DAY),
        ("max_disk", ["10GiB", "10 gib", "10Gi", "10240MiB", "10737418240"], 10 << 30),
        ("max_disk", ["500MB", "0.5G"], 500_000_000),
        ("grpc", ["5000", "localhost:5000", "LOCALHOST:5000", "http://127.0.0.1:5000/"], Address("127.0.0.1", 5000)),
        ("http", ["::1", "[::1]", "[::1]:4318"], Address("::1", 4318)),
        ("keep_content", ["1", "TRUE", "Yes", "on"], True),
        ("no_auth", ["0", "False", "NO", "off"], False),
        ("max_label_values", ["2000", "2,000", "2_000"], 2000),
        ("sample", ["0.1", ".1", "10%", "10 %"], 0.1),
        ("allow_host", ["a.test,b", "A.test., b:4318", "http://a.test/ b b,"], ("a.test", "b")),
        ("jaeger_url", ["jaeger:16686", "http://jaeger:16686/"], "http://jaeger:16686"),
        ("data", ["~/traces", "~/traces/"], Path.home() / "traces"),
        ("token", ["s3cret"], Token.from_text("s3cret")),
        ("log_level", ["debug", "DEBUG"], logging.DEBUG),
    ],
)
def test_equivalent_spellings_parse_to_same_value(name, texts, expected, template):
    assert {getattr(load_settings(**{name: template.format(text)}), name) for text in texts} == {expected}


@pytest.mark.parametrize(
    ("name", "texts", "expected_message"),
    [
        ("retention", ["30", "0d", "-1d", "1,5d", "7x", "nan", "1M", "1mo"], "with its unit"),
        ("max_disk", ["10", "1,5GB", "1GB 2GB", "lots"], "at least 1MiB"),
        ("grpc", ["70000", "localhost:http", "localhost:4317/v1", "a b"], "a host and a port"),
        ("keep_content", ["maybe"], "true or false"),
        ("sample", ["10", "0,5", "101%"], "from 0 to 1"),
        ("allow_host", ["*", "*.example.test"], "Wildcards"),
        ("forward", ["jaeger:4317", "ftp://a.test"], "Expected a URL"),
        ("log_level", ["verbose", "10"], "debug, info, warning, error"),
        ("tls_cert", ["/no/such/file"], "No such file"),
    ],
)
def test_invalid_value_raises_error_that_names_expected_format(name, texts, expected_message):
    for text in texts:
        with pytest.raises(StartupError, match=f"Cannot use ADKTRACE_{name.upper()}.*{expected_message}"):
            load_settings(**{name: text})


def test_flag_overrides_variable():
    with patch_environment(retention="invalid", allow_host="c", keep_content="1"):
        settings = SidecarSettings.load(retention="1d", allow_host=["a", "b"], keep_content=False)
    assert (settings.retention, settings.allow_host, settings.keep_content) == (DAY, ("a", "b"), True)


@pytest.mark.parametrize("address", ["0.0.0.0", ":5000", "*:5000", "[::]:5000", "192.0.2.1", "0:5000"])
@pytest.mark.parametrize("port", ["grpc", "http"])
def test_non_loopback_address_requires_token_or_no_auth(port, address):
    for variables in ({}, {"token": " "}, {"no_auth": "false"}):
        with pytest.raises(StartupError, match=f"--{port} .* is not a loopback address"):
            load_settings(**{port: address}, **variables)
    for variables in ({"token": "s3cret"}, {"read_token": "s3cret"}, {"no_auth": "true"}):
        assert not getattr(load_settings(**{port: address}, **variables), port).is_loopback


def test_token_file_overrides_token_variable(tmp_path):
    file = tmp_path / "token"
    file.write_text("s3cret\r\n", "utf-8-sig")
    assert load_settings(token_file=str(file), token="other").tokens[TokenScope.FULL].read_value() == "s3cret"
    assert "s3cret" not in repr(load_settings(token_file=str(file)))
    with patch_environment(token_file=str(file), token="other", http="5000", retention="invalid"):
        assert (load_token(TokenScope.FULL).read_value(), ClientSettings.load().http.port) == ("s3cret", 5000)
    file.write_text("\n")
    with pytest.raises(StartupError, match="one line of printable"):
        load_settings(token_file=str(file))


@pytest.mark.parametrize("name", ["token", "forward", "forward_header"])
def test_error_message_omits_secret_value(name):
    with pytest.raises(StartupError) as raised:
        load_settings(**{name: "s3cret\x7f"})
    assert "s3cret" not in str(raised.value)


def test_repr_omits_secret_values():
    settings = load_settings(
        token="s3cret", forward="https://a:s3cret@a.test/s3cret?key=s3cret", forward_header="key=s3cret"
    )
    assert "s3cret" not in repr(settings)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"grpc": "4318"}, "Use different ports"),
        ({"tls_key": __file__}, "requires --tls-cert"),
        ({"forward": "grpc://a.test, grpc://b.test", "forward_header": "key=1"}, "several hosts"),
    ],
)
def test_inconsistent_settings_raise_startup_error(variables, cause):
    with pytest.raises(StartupError, match=cause):
        load_settings(**variables)


def test_manual_documents_every_flag():
    manual = (Path(__file__).parents[2] / "docs" / "sidecar.md").read_text()
    flags = {format_flag(name) for name in SidecarSettings.model_fields if SidecarSettings.get_option(name).has_flag}
    assert set(re.findall(r"`(--[a-z-]+)", manual)) == flags
