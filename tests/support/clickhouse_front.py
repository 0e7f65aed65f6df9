"""ClickHouse's HTTP interface on loopback, in front of the embedded engine."""

import re
import ssl
import tempfile
import threading
from base64 import b64encode
from contextlib import closing, suppress
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit

import chdb
from clickhouse_connect.driver._backend.chdb_backend import CHDB_TRANSPORT_SETTINGS
from urllib3.response import MultiDecoder

from tests.support.clickhouse import get_location, start_engine

PASSWORD = "p@ss/word-7731"

# The default of the setting http_max_field_value_size.
_MAX_FIELD_BYTES = 128 << 10


class ClickHouseFront:
    """`with ClickHouseFront(tmp_path) as front:`. `front.url` has credentials, and a database for that `key`.

    `inject_fault` is called with each statement. It may block, and may return "error" to fail the statement, or
    "disconnect" to run it and close the connection without a response.
    """

    def __init__(self, key, certificate=None):
        self.inject_fault = lambda statement: None
        self.statements = []
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.front, self._server.handle_error = self, lambda *_: None
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        authority = f"writer:{quote(PASSWORD, safe='')}@127.0.0.1:{self._server.server_port}"
        self.url = f"{'https' if certificate else 'http'}://{authority}/{get_location(key).database}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        fields, body = dict(parse_qsl(urlsplit(self.path).query)), self._read_body()
        if self.headers["Authorization"] != f"Basic {b64encode(f'writer:{PASSWORD}'.encode()).decode()}":
            return self._send_error(403, "Code: 516. DB::Exception: Authentication failed. (AUTHENTICATION_FAILED)")
        if self.headers.get_content_type() == "multipart/form-data":
            form = message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body, policy=policy.HTTP
            )
            for part in form.iter_parts():
                fields[part.get_param("name", header="Content-Disposition")] = part.get_payload(decode=True).decode()
            body = b""
        if any(len(value.encode()) > _MAX_FIELD_BYTES for value in fields.values()):
            return self._send_error(400, "Code: 1000. DB::Exception: HTML Form Exception: Field value too long.")
        text = f"{fields.pop('query')}\n".encode() + body if "query" in fields else body
        insert = re.match(rb"(INSERT INTO .*?) FORMAT Native\n", text)
        statement = (insert[1] if insert else text).decode()
        self.server.front.statements.append(statement)
        if (fault := self.server.front.inject_fault(statement)) == "error":
            return self._send_error(500, "Code: 252. DB::Exception: Too many parts. (TOO_MANY_PARTS)")
        try:
            result = _run_statement(statement, fields, text[insert.end() :] if insert else None)
        except Exception as error:  # noqa: BLE001 - chdb raises several types.
            return self._send_error(500, str(error))
        return None if fault == "disconnect" else self._send_response(200, result)

    def _read_body(self):
        if "Content-Length" in self.headers:
            body = self.rfile.read(int(self.headers["Content-Length"]))
        else:
            body = b""
            while size := int(self.rfile.readline(), 16):
                body += self.rfile.read(size + 2)[:-2]
            self.rfile.readline()
        encoding = self.headers["Content-Encoding"]
        return MultiDecoder(encoding).decompress(body) if encoding else body

    def _send_error(self, status, message):
        self._send_response(status, message.encode(), {"X-ClickHouse-Exception-Code": re.search(r"\d+|$", message)[0]})

    def _send_response(self, status, body, headers=None):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)


def _run_statement(statement, fields, inserted_data):
    parameters = {name.removeprefix("param_"): value for name, value in fields.items() if name.startswith("param_")}
    settings = [
        f"{name} = '{value}'"
        for name, value in fields.items()
        if not name.startswith("param_") and name not in CHDB_TRANSPORT_SETTINGS
    ]
    with closing(chdb.connect(str(start_engine()[0]))) as connection, tempfile.NamedTemporaryFile() as file:
        if "database" in fields:
            connection.query(f"USE {fields['database']}")
        if settings:
            connection.query(f"SET {', '.join(settings)}")
        if inserted_data is not None:
            file.write(inserted_data)
            file.flush()
            statement += f" FROM INFILE '{file.name}' FORMAT Native"
        return connection.query(statement, "TabSeparated", params=parameters).bytes()
