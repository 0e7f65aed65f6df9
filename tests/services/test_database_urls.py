import asyncio
import sqlite3
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from adktrace.services.sessions.sql_service import DatabaseSessionService
from tests.services.helpers import KEY, increment_counter
from tests.support.programs import find_free_port


@pytest.mark.parametrize(
    "url",
    [
        "new dir/x.db",
        Path("new dir/x.db"),
        "~/new dir/x.db",
        "sqlite:///new dir/x.db\n",
        "'new dir/x.db'",
        '\ufeff"SQLite:///new dir/x.db?check_same_thread=false"\r\n',
        "sqlite+aiosqlite:///./new dir/x.db",
        "sqlite:///{directory}/new dir/x.db",
    ],
)
async def test_sqlite_url_creates_owner_only_files(url, tmp_path, monkeypatch, create_service):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    sessions = create_service(url.format(directory=tmp_path) if isinstance(url, str) else url)
    monkeypatch.chdir(tmp_path.parent)
    await increment_counter(sessions)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "new dir").iterdir()}
    assert modes == {"x.db": 0o600, "x.db-wal": 0o600, "x.db-shm": 0o600, "x.db-locks": 0o700}
    assert sessions.durable


@pytest.mark.parametrize("url", ["sqlite://", "sqlite:///:memory:", ":memory:"])
async def test_temporary_database_is_private_to_its_service(url, create_service):
    sessions = create_service(url)
    await increment_counter(sessions)
    assert ((await sessions.get(KEY)).state, sessions.durable) == ({"count": 1}, False)
    assert await create_service(url).get(KEY) is None


@pytest.mark.parametrize(
    ("scheme", "query"),
    [
        ("postgres", ""),
        ("PostgreSQL", "/"),
        ("postgresql+asyncpg", "?ssl=disable"),
        ("postgresql+psycopg2", "?sslmode=prefer&connect_timeout=30&application_name=my%20agent"),
    ],
)
async def test_postgres_url_variants_connect(scheme, query, postgres, create_service):
    sessions = create_service(postgres.create_database().replace("postgresql", scheme) + query)
    await increment_counter(sessions)
    assert (await sessions.get(KEY)).state == {"count": 1}


async def test_unreachable_server_raises_without_password(create_service):
    port = find_free_port()
    with pytest.raises(ConnectionError, match=f"is unreachable.*{port}") as error_info:
        await create_service(f"postgresql://u:hunter2@127.0.0.1:{port}/db").get(KEY)
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    ("package", "name", "url", "extra"),
    [
        ("asyncpg", "DatabaseSessionService", "postgresql://127.0.0.1/db", "database"),
        ("asyncpg", "DatabaseMemoryService", "postgresql://127.0.0.1/db", "database"),
        ("obstore", "ObjectStoreArtifactService", "s3://", "object-store"),
    ],
)
def test_missing_extra_raises_import_error_with_install_command(package, name, url, extra):
    code = f"import sys; sys.modules[{package!r}] = None; from adktrace import {name}; {name}({url!r})"
    last_line = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert last_line.startswith("ImportError")
    assert last_line.endswith(f'pip install "adktrace[{extra}]"')


async def test_non_database_file_raises_and_is_not_modified(tmp_path, create_service):
    (tmp_path / "notes.txt").write_text("My notes. " * 20)
    with pytest.raises(sqlite3.DatabaseError, match=r"notes\.txt: file is not a database"):
        await create_service(tmp_path / "notes.txt").get(KEY)
    assert (tmp_path / "notes.txt").read_text() == "My notes. " * 20


@pytest.mark.parametrize(
    ("raw_password", "expected_password"), [("a/b?c#d:e+f", "a/b?c#d:e+f"), ("a%40b%2F%25", "a@b/%"), ("5%", "5%")]
)
async def test_password_is_decoded_and_sent_to_server(raw_password, expected_password, create_service):
    received = []

    async def request_password(reader, writer):
        async def read_message():
            return await reader.readexactly(int.from_bytes(await reader.readexactly(4)) - 4)

        received.append(await read_message())
        writer.write(b"R" + (8).to_bytes(4) + (3).to_bytes(4))
        await reader.readexactly(1)
        received.append(await read_message())
        writer.close()

    port = find_free_port()
    async with await asyncio.start_server(request_password, "127.0.0.1", port):
        with pytest.raises(ConnectionError):
            await create_service(f"postgresql://me@corp:{raw_password}@127.0.0.1:{port}/my%20db?sslmode=disable").get(
                KEY
            )
    assert b"user\0me@corp\0database\0my db\0" in received[0]
    assert received[1] == expected_password.encode() + b"\0"


async def test_required_tls_does_not_fall_back_to_plaintext(postgres, create_service):
    with pytest.raises(ConnectionError, match="SSL"):
        await create_service(postgres.build_url() + "?sslmode=require").get(KEY)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "empty"),
        (None, "empty"),
        (".", "is a directory"),
        ("sqlite://x.db", "three slashes"),
        ("sqlite:x.db", "not a valid database URL"),
        ("mysql://u:hunter2@127.0.0.1/db", "unsupported scheme 'mysql'"),
        ("postgresql://u:hunter2@127.0.0.1:port/db", "not a valid database URL"),
        ("postgresql://u:x@hunter2@127.0.0.1/db", "%40"),
        ("postgresql://u:hunter2@127.0.0.1/db?channel_binding=require", "Remove it"),
        ("host=127.0.0.1 password=hunter2", "not a valid database URL"),
        ("u:hunter2@127.0.0.1/db", "not a valid database URL"),
        ("127.0.0.1:5432/db", "not a valid database URL"),
        (Path("postgresql://u:hunter2@127.0.0.1/db"), "not a valid database URL"),
        ("DATABASE_URL=postgresql://u:hunter2@127.0.0.1/db", "not a valid database URL"),
        ("${DATABASE_URL}", "not a valid database URL"),
        ('""', "empty"),
        ("sqlite:///file:x.db?mode=ro&uri=true", "options mode, uri"),
    ],
)
def test_invalid_url_raises_without_password(url, message):
    with pytest.raises(ValueError, match=message) as error_info:
        DatabaseSessionService(url)
    assert "hunter2" not in str(error_info.value)
