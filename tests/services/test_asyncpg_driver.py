"""Checks each assumption of `asyncpg_driver` against the installed asyncpg."""

import asyncio
from contextlib import suppress

import asyncpg
import pytest

from adktrace.services.sql import asyncpg_driver
from tests.support.postgres import run_query


@pytest.fixture
async def connection(postgres):
    connection = await asyncpg_driver.open_connection(postgres.build_url())
    yield connection
    await asyncpg_driver.close_connection(connection)


async def test_default_finalizer_closes_connection(postgres):
    connection = await asyncpg.connect(postgres.build_url())
    with pytest.warns(ResourceWarning, match="unclosed connection"):
        connection.__del__()
    assert connection.is_closed()


async def test_overridden_finalizer_leaves_connection_open(connection):
    connection.__del__()
    assert await connection.fetchval("SELECT 1") == 1


async def test_interface_error_for_closed_connection_is_connection_error(connection):
    await asyncpg_driver.close_connection(connection)
    with pytest.raises(asyncpg.InterfaceError) as error_info:
        await connection.fetch("SELECT 1")
    assert asyncpg_driver.is_connection_error(error_info.value)


async def test_interface_error_for_wrong_argument_count_is_not_outage(connection):
    with pytest.raises(asyncpg.InterfaceError) as error_info:
        await connection.fetch("SELECT $1::int")
    assert not asyncpg_driver.is_outage_error(error_info.value)


async def test_internal_error_after_fatal_message_is_connection_error(postgres):
    server_closed = asyncio.Event()

    async def copy_stream(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(65536):
                writer.write(data)

    async def proxy_without_closing(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", postgres.port)
        requests = asyncio.create_task(copy_stream(client_reader, server_writer))
        await copy_stream(server_reader, client_writer)
        server_closed.set()
        await requests
        server_writer.close()
        client_writer.close()

    async with await asyncio.start_server(proxy_without_closing, "127.0.0.1", 0) as proxy:
        url = postgres.build_url().replace(f":{postgres.port}/", f":{proxy.sockets[0].getsockname()[1]}/")
        connection = await asyncpg_driver.open_connection(url, command_timeout=60)
        try:
            run_query(postgres.build_url(), f"SELECT pg_terminate_backend({connection.get_server_pid()})")
            await server_closed.wait()
            await asyncio.sleep(0.05)  # Lets the client read the FATAL message.
            with pytest.raises(asyncpg.InternalClientError) as error_info:
                await connection.fetch("SELECT 1")
        finally:
            connection.terminate()
    assert asyncpg_driver.is_connection_error(error_info.value)


async def test_statement_timeout_is_outage_but_not_connection_error(connection):
    with pytest.raises(asyncpg.QueryCanceledError) as error_info:
        await connection.execute("SET statement_timeout = 1; SELECT pg_sleep(60)")
    assert asyncpg_driver.is_outage_error(error_info.value)
    assert not asyncpg_driver.is_connection_error(error_info.value)


async def test_row_count_is_parsed_from_command_tag(connection):
    statements = ["CREATE TEMP TABLE items (id int)", "INSERT INTO items VALUES (1), (2)", "DELETE FROM items"]
    assert [asyncpg_driver.parse_row_count(await connection.execute(sql)) for sql in statements] == [0, 2, 2]
