import socket
import ssl

import pytest

from adktrace import DatabaseSessionService
from adktrace.services.sql import asyncpg_driver
from adktrace.services.sql.libpq import translate_parameters
from tests.services.helpers import KEY, increment_counter


async def test_client_side_parameters_connect(postgres, create_service):
    query = (
        "keepalives=1&keepalives_idle=30&keepalives_interval=10&keepalives_count=5&tcp_user_timeout=9000"
        "&gssencmode=prefer&gssdelegation=0&channel_binding=prefer&client_encoding=auto&replication=false"
        "&sslcompression=0&sslsni=1&sslcertmode=allow&requiressl=0&load_balance_hosts=disable&connect_timeout=0"
        "&min_protocol_version=3.0&max_protocol_version=latest&target_session_attrs=read-write&sslnegotiation=postgres"
    )
    sessions = create_service(f"{postgres.create_database()}?{query}")
    await increment_counter(sessions)
    assert (await sessions.get(KEY)).state == {"count": 1}


@pytest.mark.parametrize(
    ("host", "overrides"),
    [
        ("127.0.0.1", {}),
        ("127.0.0.1:1", {}),
        ("", {"host": "127.0.0.1"}),
        ("localhost:1", {"hostaddr": "127.0.0.1"}),
    ],
)
async def test_parameters_take_effect(postgres, host, overrides):
    parameters = {
        "port": str(postgres.port),
        "user": "tester",
        "dbname": "postgres",
        "options": "-c work_mem=5MB",
        "fallback_application_name": "agent",
        "keepalives_interval": "7",
    }
    dsn, arguments, socket_options = translate_parameters(f"nobody@{host}/missing", parameters | overrides)
    connection = await asyncpg_driver.open_connection(dsn, socket_options, **arguments)
    try:
        row = await connection.fetchrow("SELECT current_setting('work_mem'), current_setting('application_name')")
        assert tuple(row) == ("5MB", "agent")
        assert asyncpg_driver.get_socket(connection).getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 7
    finally:
        await connection.close()


def test_system_certificates_imply_full_verification(tmp_path, monkeypatch):
    (tmp_path / "ca.pem").touch()
    monkeypatch.setenv(ssl.get_default_verify_paths().openssl_cafile_env, str(tmp_path / "ca.pem"))
    assert translate_parameters("127.0.0.1", {"sslrootcert": "system"}).dsn.endswith("ca.pem&sslmode=verify-full")


@pytest.mark.parametrize(
    "query",
    [
        "gssencmode=require",
        "require_auth=scram-sha-256",
        "requirepeer=postgres",
        "replication=database",
        "load_balance_hosts=random",
        "sslcertmode=require",
        "sslsni=0",
        "oauth_client_secret=hunter2",
        "keepalives_idle=hunter2",
        "connect_timeout=hunter2",
        "port=hunter2",
        "sslrootcert=system&sslmode=require",
        "hostaddr=127.0.0.1&sslmode=verify-full",
    ],
)
def test_unsupported_parameter_is_named_without_its_value(query):
    with pytest.raises(ValueError, match=query.partition("=")[0]) as error_info:
        DatabaseSessionService(f"postgresql://localhost/db?{query}")
    assert "hunter2" not in str(error_info.value)
