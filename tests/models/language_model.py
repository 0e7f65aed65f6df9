"""A real language model on loopback, behind a proxy that records the token counts in its raw responses."""

import json
import os
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.programs import find_free_port, is_listening, require_python, run_process, wait_until

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class UsageRecordingProxy(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        with closing(HTTPConnection("127.0.0.1", self.server.model_port)) as connection:
            connection.request("POST", self.path, body, {"content-type": "application/json"})
            response = connection.getresponse()
            self.send_response(response.status)
            self.send_header("content-type", response.getheader("content-type"))
            self.end_headers()
            for line in response:
                self.record_usage(line.removeprefix(b"data: "))
                self.wfile.write(line)

    def record_usage(self, line):
        if line.startswith(b"{") and (message := json.loads(line)).get("usage"):
            self.server.usages[message["id"]] = message["usage"]

    def log_message(self, *args):
        pass


@contextmanager
def run_language_model(log_directory):
    """Yield the base URL, and the usage that the server reported, by response id."""
    program = Path(require_python("language-model")).with_name("transformers")
    port, log = find_free_port(), log_directory / "language-model.log"
    command = [program, "serve", MODEL, "--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"]
    # The install script has fetched the weights.
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    with (
        run_process(command, log, env=environment) as process,
        ThreadingHTTPServer(("127.0.0.1", 0), UsageRecordingProxy) as proxy,
    ):
        wait_until(lambda: is_listening(port) or process.poll() is not None, timeout=300)
        assert process.poll() is None, log.read_text()
        proxy.model_port, proxy.usages = port, {}
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/v1", proxy.usages
        finally:
            proxy.shutdown()
