"""A loopback server for the part of Cloud Storage's XML API that artifacts use.

Unlike S3, that API takes its condition in x-goog-if-generation-match, has no bulk delete, and returns 404 for the
deletion of a missing object.
"""

import json
import re
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock, Thread
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from obstore.store import GCSStore

from tests.support.programs import find_free_port

BUCKET, TOKEN = "artifacts", "test-token"
PAGE_SIZE = 10


def build_xml(root, inner="", **fields):
    inner += "".join(f"<{name}>{escape(str(text))}</{name}>" for name, text in fields.items())
    return f"<{root}>{inner}</{root}>"


class GcsHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_request(self):
        url = urlsplit(self.path)
        bucket, _, name = unquote(url.path[1:]).partition("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, response_body = self.build_response(
                bucket, name, dict(parse_qsl(url.query, keep_blank_values=True)), body
            )
        if self.server.omits_responses and self.command == "PUT":
            self.rfile.read(1)  # Blocks until the client disconnects.
            self.close_connection = True
            return
        response_body = response_body.encode() if isinstance(response_body, str) else response_body
        self.send_response(status)
        self.send_header("Content-Length", str(len(response_body)))
        self.send_header("ETag", '"tag"')
        self.send_header("Last-Modified", self.date_time_string(0))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response_body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request  # noqa: N815 - names required by http.server

    def build_response(self, bucket, name, query, body):
        objects = self.server.objects
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 403, build_xml("Error", Code="AccessDenied")
        if bucket != BUCKET:
            return 404, build_xml("Error", Code="NoSuchBucket")
        if not name:
            return 200, self.list_objects(query.get("prefix", ""), query.get("continuation-token", ""))
        if "uploads" in query:
            return 200, build_xml("InitiateMultipartUploadResult", UploadId=uuid.uuid4().hex)
        if "uploadId" in query:
            return 200, self.upload_part(name, query, body)
        if self.command == "PUT":
            return self.put_object(name, body)
        if name not in objects:
            return 404, build_xml("Error", Code="NoSuchKey")
        if self.command == "DELETE":
            del objects[name]
            return 204, ""
        return 200, objects[name]

    def put_object(self, name, body):
        conditional = self.headers.get("x-goog-if-generation-match") == "0" and self.server.supports_conditions
        if conditional and name in self.server.objects:
            return 412, build_xml("Error", Code="PreconditionFailed")
        self.server.objects[name] = body
        return (
            (503, build_xml("Error", Code="ServiceUnavailable"))
            if conditional and self.server.fails_after_write
            else (200, "")
        )

    def upload_part(self, name, query, body):
        parts = self.server.uploads.setdefault(query["uploadId"], {})
        if self.command == "PUT":
            parts[query["partNumber"]] = body
            return ""
        self.server.objects[name] = b"".join(map(parts.pop, re.findall(r"<PartNumber>(\d+)", body.decode())))
        return build_xml("CompleteMultipartUploadResult", ETag='"tag"')

    def list_objects(self, prefix, start_after):
        objects = self.server.objects
        names = sorted(name for name in objects if name.startswith(prefix) and name > start_after)
        page = "".join(
            build_xml("Contents", Key=name, Size=len(objects[name]), LastModified="1970-01-01T00:00:00.000Z")
            for name in names[:PAGE_SIZE]
        )
        next_page = {"NextContinuationToken": names[PAGE_SIZE - 1]} if len(names) > PAGE_SIZE else {}
        return build_xml("ListBucketResult", page, **next_page)

    def log_message(self, *arguments):
        pass


class GcsServer(ThreadingHTTPServer):
    request_queue_size = 128
    supports_conditions = True
    fails_after_write = False
    omits_responses = False

    def __init__(self):
        super().__init__(("127.0.0.1", find_free_port()), GcsHandler)
        self.lock, self.objects, self.uploads = Lock(), {}, {}
        # An explicit endpoint and credentials, so that the client does not look them up in the environment.
        account = {"disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
        self.options = {
            "base_url": f"http://127.0.0.1:{self.server_port}",
            "bearer_token": TOKEN,
            "service_account_key": json.dumps(account),
        }

    def generate_url(self):
        return f"gs://{BUCKET}/{uuid.uuid4().hex}"

    def open_store(self, url):
        return GCSStore.from_url(url, client_options={"allow_http": True}, **self.options)


@contextmanager
def run_gcs():
    with GcsServer() as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
