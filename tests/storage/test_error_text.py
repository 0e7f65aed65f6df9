"""The codes in error messages, and the raising location in stack traces."""

import pytest

from adktrace.sidecar.storage.error_codes import find_error_codes
from adktrace.sidecar.storage.stacks import find_raising_location, split_stack

PACKAGES = "/srv/.venv/lib/python3.15/site-packages"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Request failed: 503", "503"),
        ("HTTP 404 for order A-17", "404"),
        ("Server error '502 Bad Gateway' for url 'https://shop.test/orders/401'", "502"),
        ("401 Client Error: Unauthorized", "401"),
        ("Error code: 429 - slow down", "429"),
        ("status_code=500, body=empty", "500"),
        ("The service answered 503.", "503"),
        ("ORA-00060: deadlock detected", "ORA-00060"),
        ("query failed with ORA-01017", "ORA-01017"),
        ("[Errno 111] Connection refused", "111"),
        ("deadlock (SQLSTATE 40P01)", "40P01"),
        ("(1213, 'Deadlock found')", "1213"),
        ("connect ECONNRESET", "ECONNRESET"),
        ("status = StatusCode.UNAVAILABLE", "UNAVAILABLE"),
        ("exit code 2", "2"),
        ("order 404 not found", ""),
        ("Order A-1007: not found", ""),
        ("unknown order: ORD-12345", ""),
        ("timeout: 500 ms", ""),
        ("cannot reach db:5432 after 3 attempts", ""),
        ("unknown zip code 10115", ""),
    ],
)
def test_codes_are_distinguished_from_ids_and_quantities(message, expected):
    assert find_error_codes(message) == expected


def build_python_stack(*paths):
    frames = "".join(f'  File "{path}", line {line}, in run\n    call()\n' for line, path in enumerate(paths, 1))
    return f"Traceback (most recent call last):\n{frames}KeyError: 'a'\n"


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        (
            build_python_stack(f"{PACKAGES}/adktrace/runtime/a.py", "/srv/a.py", "/srv/b.py", f"{PACKAGES}/httpx/c.py"),
            "/srv/b.py:3 in run",
        ),
        (
            build_python_stack(
                f"{PACKAGES}/adktrace/runtime/a.py",
                "/usr/lib/python3.15/threading.py",
                f"{PACKAGES}/shop/tools.py",
                f"{PACKAGES}/httpx/c.py",
            ),
            f"{PACKAGES}/shop/tools.py:3 in run",
        ),
        (build_python_stack(r"C:\shop\a.py", r"C:\Python315\Lib\json\decoder.py"), r"C:\shop\a.py:1 in run"),
        (build_python_stack(f"{PACKAGES}/adktrace/runtime/a.py"), ""),
        (
            "Error: no\n    at get (/srv/node_modules/got/a.js:1:2)\n    at async find (file:///srv/a.js:3:4)\n"
            "    at /srv/b.js:5:6\n    at run (node:internal/main:7:8)",
            "file:///srv/a.js:3 in find",
        ),
        ("not a stack", ""),
    ],
)
def test_raising_location_is_the_innermost_application_frame(stack, expected):
    assert find_raising_location(stack) == expected
    assert "".join(section.text for section in split_stack(stack)) == stack
