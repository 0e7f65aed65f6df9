"""URL rule matching. These tests open no connection."""

import asyncio

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace.core.permissions import WebAccess
from adktrace.runtime.permissions import Permissions
from tests.permissions.helpers import decide_access, get_matching_effects


@pytest.mark.parametrize(
    ("rule", "url", "expected"),
    [
        ("https://example.com", "https://example.com/a/b?c#d", "both"),
        ("https://example.com/", "https://example.com", "both"),
        ("HTTPS://Example.COM:443/**", " https://EXAMPLE.com./a\n", "both"),
        ("https://example.com", "https://example.com:0443/", "both"),
        ("https://example.com", "https://example.com:8443/", "deny"),
        ("https://example.com:8443", "https://example.com/", "neither"),
        ("https://example.com:*", "https://example.com:8443/", "both"),
        ("https://example.com", "http://example.com/", "deny"),
        ("http://*", "https://example.com/", "neither"),
        ("https://*", "http://example.com/", "neither"),
        ("http*://example.com", "http://example.com/", "both"),
        ("example.com", "http://example.com/a", "both"),
        ("example.com", "ftp://example.com/a", "deny"),
        ("example.com:8000/api/", "https://example.com:8000/api/a", "both"),
        ("*", "http://example.com:8000/a/b", "both"),
        ("https://example.com", "https://example.com.other.test/", "neither"),
        ("https://example.com", "https://example.com@other.test/", "neither"),
        ("https://example.com", "https://other.test/https://example.com", "neither"),
        ("https://example.com", "https://other.test?@example.com", "neither"),
        ("https://example.com", "https://other.test#@example.com", "neither"),
        ("https://example.com", "https://ada:p@ss@example.com/", "both"),
        ("*.example.com", "https://a.b.example.com/", "both"),
        ("*.example.com", "https://example.com/", "deny"),
        ("*.example.com", "https://notexample.com/", "neither"),
        ("*.example.com", "https://other.test/.example.com", "neither"),
        ("*.internal", "https://db.internal/", "both"),
        ("api-*.example.com", "https://api-eu.example.com/", "both"),
        ("api-*.example.com", "https://api-eu.tenant.example.com/", "deny"),
        ("bücher.example", "https://xn--bcher-kva.example/", "both"),
        ("*.xn--bcher-kva.example", "https://www.BÜCHER.example/", "both"),
        ("*.bücher.example", "https://www.xn--bcher-kva.example/", "both"),
        ("example.com", "https://\uff45xample\u3002com/", "both"),
        ("example.com", "https://\u0435xample.com/", "neither"),
        ("192.0.2.1", "http://3221225985/", "both"),
        ("192.0.2.1", "http://0xC0.0.0x201/", "both"),
        ("192.0.2.1", "http://0300.0.2.1./", "both"),
        ("192.0.2.1", "http://[::ffff:192.0.2.1]/", "both"),
        ("http://[2001:db8::1]", "http://[2001:DB8:0::0001]:80/", "both"),
        ("192.0.*", "http://192.0.2.9/", "both"),
        ("192.0.*.*", "http://192.0.other.test/", "neither"),
        ("192.0.2.0/24", "http://192.0.2.9/a", "both"),
        ("192.0.2.0/24", "http://192.0.3.9/", "neither"),
        ("[2001:db8::]/32", "http://[2001:db8::5]/", "both"),
        ("http://192.0.2.1/24", "http://192.0.2.9/24", "neither"),
        ("localhost", "http://127.1/", "deny"),
        ("127.0.0.1", "http://[::1]:8000/", "deny"),
        ("127.0.0.0/8", "http://app.localhost/", "deny"),
        ("localhost", "http://192.0.2.1/", "neither"),
    ],
)
async def test_scheme_host_and_port_matching(rule, url, expected):
    assert await get_matching_effects(WebAccess(rule), WebAccess(url)) == expected


@pytest.mark.parametrize(
    ("rule", "path", "expected"),
    [
        ("/api/*", "/api/a", "both"),
        ("/api/*", "/api/a/b", "deny"),
        ("/api/**", "/api/a/b", "both"),
        ("/api/**", "/apiary", "neither"),
        ("/api", "/api/", "both"),
        ("/api", "/api/a", "deny"),
        ("/api/**", "/%61pi/a", "both"),
        ("/api/**", "/API/a", "deny"),
        ("/api/**", "//api/a", "both"),
        ("/api/**", "/api;v=1/a", "deny"),
        ("/api/**", "/other/../api/a", "both"),
        ("/api/**", "/api/../admin", "neither"),
        ("/api/**", "/api/%2E%2e/admin", "neither"),
        ("/api/**", "/api/..%2fadmin", "deny"),
        ("/api/**", "/api/..%5Cadmin", "deny"),
        ("/api/**", "/api/%252e%252e/admin", "deny"),
        ("/api/**", "/api/..;/admin", "deny"),
        ("/api/**", "/api//../admin", "deny"),
        ("/admin/**", "/api/..%2Fadmin/a", "deny"),
        ("/api/**", "/other?/api/a", "neither"),
        ("/projects/**", "/projects/group%2Fname", "both"),
        ("/projects/group%2Fname", "/projects/group%2fname", "both"),
        ("/café menu", "/caf%C3%A9%20menu", "both"),
        ("/a%2A", "/ab", "neither"),
        ("/a[bc]", "/ab", "neither"),
        ("/a[bc]", "/a%5Bbc%5D", "both"),
    ],
)
async def test_path_matching(rule, path, expected):
    origin = "https://example.com"
    assert await get_matching_effects(WebAccess(origin + rule), WebAccess(origin + path)) == expected


@pytest.mark.parametrize(
    ("rule", "method", "expected"),
    [
        (None, None, "both"),
        (None, "get", "both"),
        (None, "POST", "deny"),
        ("post", "POST", "both"),
        ("POST", None, "neither"),
        ("*", "DELETE", "both"),
    ],
)
async def test_method_matching(rule, method, expected):
    assert (
        await get_matching_effects(WebAccess("example.com", rule), WebAccess("https://example.com", method)) == expected
    )


@pytest.mark.parametrize(
    "url",
    [
        "",
        "example.com/a",
        "https:example.com",
        "file:///tmp/a",
        "https://example.com\\@other.test/",
        "https://example.com/a\\..\\b",
        "https://exam\tple.com/",
        "https://example.com/\0",
        "https://ex%61mple.com/",
        "https://example..com/",
        "https://*.example.com/",
        "https://example.com\uff0f.other.test/",
        "https://example.com:99999/",
        "https://example.com:+443/",
        "https://192.0.2.256/",
        "https://[2001:db8::1/",
        pytest.param("https://example.com/" + "a" * 70_000, id="too long"),
        None,
    ],
)
async def test_malformed_request_is_denied_without_a_prompt(url):
    decision = await decide_access(Permissions(allow=[WebAccess("*")], prompter=lambda request: True), WebAccess(url))
    assert (decision.allowed, decision.decided_by) == (False, "malformed")


@pytest.mark.parametrize(
    ("rule", "expected_message"),
    [
        (WebAccess("https://example.com/?key=1"), "Remove the user name, query"),
        (WebAccess("https://ada@example.com"), "Remove the user name, query"),
        (WebAccess("/admin/**"), "https://example.com/path"),
        (WebAccess("https:/example.com"), "https://example.com"),
        (WebAccess("htps://example.com"), "http, https"),
        (WebAccess("example.com, other.test"), "https://example.com/path"),
        (WebAccess("example.com/{a,b}"), "one rule for each"),
        (WebAccess("example.com/api**"), "complete path segment"),
        (WebAccess("example.com", "GET,POST"), "one HTTP method"),
        (WebAccess("example.com", "PSOT"), "one HTTP method"),
        (WebAccess("*example.com"), "*.example.com"),
        (WebAccess("https://example.com*"), "*.example.com"),
        (WebAccess("192.0.2"), "10.0.0.0/8"),
        (WebAccess("example.*"), "*.example.com"),
    ],
)
def test_malformed_rule_raises_with_the_fix(rule, expected_message):
    with pytest.raises(ValueError, match="The allow rule") as exc_info:
        Permissions(allow=[rule])
    assert expected_message in str(exc_info.value)


@pytest.mark.parametrize(
    ("url", "recorded"),
    [
        ("HTTPS://ada:hunter2@Example.com:443/a/../b?token=hunter2#c", "https://example.com/b"),
        ("https://ada:hunter2@example.com:port/a?token=hunter2", "example.com:port/a"),
        ("https://ada:hun?ter2@example.com/", ""),
    ],
)
def test_recorded_url_omits_credentials_and_query(url, recorded):
    assert Permissions().describe(WebAccess(url), None) == ("web", recorded, "GET")


URL_TOKENS = ["example.com", "other.test", "/", "@", ":", "?", "#", ".", "..", "\\", "%2f", "443", "[", "]", " ", "api"]


@given(st.lists(st.sampled_from(URL_TOKENS), max_size=5), st.lists(st.sampled_from(URL_TOKENS), max_size=5))
def test_allowed_url_has_the_same_host_in_httpx(prefix, suffix):
    url = f"https://{''.join(prefix)}example.com{''.join(suffix)}"
    if asyncio.run(decide_access(Permissions(allow=[WebAccess("https://example.com")]), WebAccess(url))).allowed:
        assert httpx.URL(url.strip()).host.removesuffix(".") == "example.com"
