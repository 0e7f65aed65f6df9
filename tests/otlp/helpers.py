from io import BufferedReader, BytesIO

from adktrace.otlp.files import read_requests
from adktrace.otlp.requests import read_span, split_request


def read_file(data):
    return b"".join(read_requests(BufferedReader(BytesIO(data))))


def parse_spans(request):
    return [read_span(source, raw)[0] for source, spans in split_request(request) for raw in spans]
