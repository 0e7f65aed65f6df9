"""A real S3 server, SeaweedFS, with every port on loopback."""

import json
import uuid
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.programs import find_free_port, is_listening, require_program, run_process, wait_until

BUCKET = "artifacts"
KEY_ID, SECRET = "test-key", "test-secret"


class S3:
    def __init__(self, port):
        # An explicit endpoint and credentials, so that the client looks for none elsewhere.
        self.options = {
            "endpoint": f"http://127.0.0.1:{port}",
            "region": "us-east-1",
            "access_key_id": KEY_ID,
            "secret_access_key": SECRET,
        }

    def generate_url(self):
        return f"s3://{BUCKET}/{uuid.uuid4().hex}"

    def open_store(self, url):
        # Writes wait in the server's first quarter of a minute.
        client = {"allow_http": True, "timeout": timedelta(seconds=120)}
        return S3Store.from_url(url, client_options=client, retry_config={"max_retries": 0}, **self.options)

    def is_writable(self):
        try:
            return bool(self.open_store(self.generate_url()).put("probe", b"probe"))
        except BaseError, FileNotFoundError:
            return False


@contextmanager
def run_s3(directory):
    identity = {"name": "tester", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": find_free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = [
        require_program("weed"),
        "server",
        "-s3",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=1000",
        "-volume.max=30",
        "-volume.minFreeSpace=0",
        "-s3.config=s3.json",
        "-s3.port.iceberg=0",
        "-s3.localSocket=s3.sock",
        "-filer.localSocket=filer.sock",
        *(f"-{flag}={port}" for flag, port in ports.items()),
    ]
    with run_process(command, directory / "log", cwd=directory) as process:
        try:
            server = S3(ports["s3.port"])
            wait_until(lambda: process.poll() is not None or is_listening(ports["s3.port"]), timeout=120)
            assert process.poll() is None, (directory / "log").read_text()
            wait_until(server.is_writable, timeout=120, interval=0.2)  # The first write makes the bucket.
            yield server
        finally:
            process.kill()  # A graceful stop takes many seconds.
            for port in ports.values():
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    leftover.unlink()
