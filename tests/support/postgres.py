"""A real PostgreSQL server on loopback."""

import asyncio
import os
import shutil
import subprocess
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import asyncpg

from tests.support.programs import find_free_port, require_program


def run_query(url, statement):
    """Run one statement on a connection of its own, from sync or async code."""

    async def fetch_rows():
        connection = await asyncpg.connect(url)
        try:
            return [tuple(row) for row in await connection.fetch(statement)]
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, fetch_rows()).result()


class Postgres:
    def __init__(self, directory):
        packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        self._programs = (packaged[-1] if packaged else Path(require_program("pg_ctl")).resolve()).parent
        self._directory = directory
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(directory, self._user)
        self.port = find_free_port()
        self._run_program(
            "initdb", "-D", "data", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"
        )

    def start(self):
        settings = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories='' -c fsync=off"
        self._run_program("pg_ctl", "start", "-D", "data", "-l", "log", "-t", "120", "-o", settings)

    def stop(self):
        self._run_program("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def build_url(self, database="postgres"):
        return f"postgresql://tester@127.0.0.1:{self.port}/{database}"

    def create_database(self):
        name = f"test_{uuid.uuid4().hex}"
        run_query(self.build_url(), f"CREATE DATABASE {name}")
        return self.build_url(name)

    def create_schema(self):
        """Create a schema, which is much faster than creating a database, and return its URL."""
        name = f"test_{uuid.uuid4().hex}"
        run_query(self.build_url(), f"CREATE SCHEMA {name}")
        return f"{self.build_url()}?search_path={name}"

    def _run_program(self, program, *arguments):
        command = [self._programs / program, *arguments]
        process = subprocess.run(command, cwd=self._directory, user=self._user, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr


@contextmanager
def run_postgres():
    # Not under pytest's temporary directory, which another user cannot access.
    with tempfile.TemporaryDirectory(prefix="adktrace-postgres-") as directory:
        server = Postgres(directory)
        server.start()
        try:
            yield server
        finally:
            server.stop()
