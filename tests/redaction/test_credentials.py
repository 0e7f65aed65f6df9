import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from adktrace.redaction.credentials import MASK, mask_and_truncate, mask_credentials, mask_value
from adktrace.redaction.sensitive_keys import is_secret_key

# Concatenated at run time, so that secret scanners do not flag this file.
BODY = "Zq7x" * 9
KEYS = [
    *(prefix + BODY for prefix in ["sk-", "sk-proj-", "sk-ant-api03-", "AIza", "ya29.", "ghp_", "github_pat_"]),
    *(prefix + BODY for prefix in ["glpat-", "xoxb-", "hf_", "gsk_", "xai-", "sk_live_", "npm_"]),
    *(prefix + BODY for prefix in ["tvly-", "lsv2_pt_", "nvapi-", "fw_", "shpat_", "hvs.", "1//0", "bot123456789:AA"]),
    "AKIA" + "Q7" * 8,
    f"eyJhbGciOiJIUzI1NiJ9.eyJ{BODY}.{BODY}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{BODY}\n{BODY}==\n-----END RSA PRIVATE KEY-----",
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("abc"), inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("key", KEYS)
def test_key_is_masked_in_any_context(key):
    assert mask_credentials(key) == MASK
    assert mask_credentials(f"rejected ({key}), sorry") == f"rejected ({MASK}), sorry"
    assert json.loads(mask_credentials(json.dumps({"note": f"first\n{key}"}))) == {"note": f"first\n{MASK}"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Authorization: Bearer abc\nAccept: */*", "Authorization: #\nAccept: */*"),
        ("sent Bearer abc123def and failed", "sent Bearer # and failed"),
        ("sent Basic YWRhOmh1bnRlcjI= too", "sent Basic # too"),
        ("Cookie: a=1; b=2", "Cookie: #"),
        ("https://shop.example/cart;jsessionid=1A530637289A03B0", "https://shop.example/cart;jsessionid=#"),
        ("GET /cart?PHPSESSID=4fb1c0de9a&page=2", "GET /cart?PHPSESSID=#&page=2"),
        ("sent ASP.NET_SessionId=lit3py55t21z; lang=en", "sent ASP.NET_SessionId=#; lang=en"),
        ("{'connect.sid': 's%3Aab12.cd34', 'session_id': 'a1'}", "{'connect.sid': '#', 'session_id': 'a1'}"),
        ("postgresql://ada:hunter2@db:5432/x", "postgresql://#@db:5432/x"),
        ("redis://:p@ss@cache", "redis://#@cache"),
        ("amqp://ada:a/b?c@queue", "amqp://#@queue"),
        ("https://x.test/a?q=1&key=abc&sig=a%2F&n=2", "https://x.test/a?q=1&key=#&sig=#&n=2"),
        ("https://x.test/a?token=123456", "https://x.test/a?token=#"),
        ("password=hunter2 user=ada", "password=# user=ada"),
        ("key=abc&limit=5", "key=#&limit=5"),
        ("POST body: sig=abc&limit=5", "POST body: sig=#&limit=5"),
        ("Authorization: Token abcdef", "Authorization: #"),
        ("Authorization: Custom a1b2c3", "Authorization: #"),
        ("sent authorization: abcdef", "sent authorization: #"),
        ("my password: swordfish can you reset it?", "my password: # can you reset it?"),
        ("password: what4ever", "password: #"),
        ("password=1234", "password=#"),
        ("Server=db;Pwd=a,b;User=ada", "Server=db;Pwd=#;User=ada"),
        ("connect(password='a b', port=1)", "connect(password='#', port=1)"),
        ("AWS_SECRET_ACCESS_KEY = a/b+c", "AWS_SECRET_ACCESS_KEY = #"),
        ("{'x-api-key': b'abc'}", "{'x-api-key': b'#'}"),
        ('env["API_KEY"] = "abc"', 'env["API_KEY"] = "#"'),
        ("login --password hunter2 --user ada", "login --password # --user ada"),
        ('{"password": 1234, "n": 1}', '{"password": "#", "n": 1}'),
        ('{"credentials": {"a": ["}"]}, "n": 1}', '{"credentials": "#", "n": 1}'),
        ('{"clientSecret": "cut off here', '{"clientSecret": "#'),
    ],
)
def test_only_secret_value_is_masked(text, expected):
    assert mask_credentials(text) == expected.replace("#", MASK)
    assert mask_credentials(mask_credentials(text)) == mask_credentials(text)


@pytest.mark.parametrize(
    "text",
    [
        '{"input_tokens": 12, "max_tokens": 100, "token_count": 3, "token": 7, "tokens": [1, 2]}',
        "time_to_first_token=0.25 next_page_token=abc",
        "0194f3a2b7c81d2e3f405162738495a6",
        "call_Zq7xZq7xZq7xZq7xZq7xZq7x chatcmpl-9Zq7xZq7xZq7x toolu_01Zq7xZq7xZq7xZq7x",
        "task-0194f3a2b7c81d2e3f405162738495a6 and sk-learn-is-a-library",
        "Basic information about the bearer certificate",
        "https://x.test:8443/@ada?page=2 ada@example.test",
        '{"key": "colour", "author": "ada", "password": null, "auth": true}',
        '{"prompt": "Enter password:", "n": 1}',
        "if token == other: pass",
        "password: Field required; api_key: Input should be a valid string",
        "InvalidToken: signature has expired. Invalid token: expired",
        "Authorization: required for this call",
        "Prior authorization: approved",
        "Prior authorization: PA-2291, valid for 3 visits",
        '{"prior_authorization": "approved"}',
        "Authorization: pending",
        "Manager authorization: given by phone on Monday",
        "I forgot my password: what should I do?",
        "About my password: I can't remember it.",
        "To change your password: open the settings page.",
        "sorted(rows, key=len)",
        "sk-hynix-Q3-2024-earnings.pdf in ssh://git@x.test/a and https://x.test/?code=404",
        "The password is wrong, the token is in key 0194f3a2b7c81d2e3f405162738495a6",
    ],
)
def test_text_without_credentials_is_returned_unchanged(text):
    assert mask_credentials(text) is text


def test_secret_key_names_are_detected():
    secret = ["password", "DB_PASSWORD", "apiKey", "APIKey", "x-api-key", "user:access_token", "Set-Cookie", "secret2"]
    plain = ["gen_ai.usage.input_tokens", "max_tokens", "key", "author", "api_key_id", "tokenizer", "secretary"]
    assert [name for name in secret + plain if is_secret_key(name)] == secret


def test_json_values_are_masked():
    value = {"token": 5, "auth": {"a": 1}, "list": [{"password": 1}, KEYS[0]], "text": '{"secret": "x"}', KEYS[0]: 1}
    assert mask_value(value) == {
        "token": 5,
        "auth": MASK,
        "list": [{"password": MASK}, MASK],
        "text": f'{{"secret": "{MASK}"}}',
        MASK: 1,
    }


@given(secret=st.text(min_size=1) | st.lists(JSON) | st.integers(), depth=st.integers(1, 4))
def test_nested_json_strings_stay_valid(secret, depth):
    text = {"a": 1, "password": secret, "z": "kept"}
    for _ in range(depth):
        text = json.dumps(text)
    value = mask_credentials(text)
    for _ in range(depth):
        value = json.loads(value)
    assert value == {"a": 1, "password": MASK, "z": "kept"}


@pytest.mark.parametrize("key", KEYS)
def test_truncation_leaves_no_partial_key(key):
    for padding in range(50, 100, 3):
        assert "7" not in mask_and_truncate("." * padding + key + "." * 10_000, 100)
    # Masking a long value moves the end of the scanned window before the truncation point.
    for length in range(4120, 4190, 3):
        assert "7" not in mask_and_truncate(f"password={'x' * length} {key}" + "." * 10_000, 100)


@given(st.text(), st.integers(1, 50))
def test_truncated_text_is_within_limit(text, limit):
    assert len(mask_and_truncate(text, limit)) <= limit


@pytest.mark.parametrize(
    "fragment",
    [
        "a",
        "eyJ-",
        "sk-",
        "://a:",
        "\\",
        " ",
        "token=1,",
        "token:",
        "password='",
        "secret:[",
        "bearer ",
        "--",
        "a.",
        "key ",
        "%40",
    ],
)
def test_repetitive_input_does_not_backtrack(fragment):
    # A rule that backtracked would need hours here.
    assert mask_credentials(f"key: @ eyJ {KEYS[0]} secret=[" * 2 + "]] " + fragment * 100_000).startswith(
        f"key: @ eyJ {MASK}"
    )


@pytest.mark.parametrize(
    "text",
    [
        "Incorrect API key provided: #",
        "my password is #.",
        "Invalid token '#'",
        "<password>#</password>",
        "[(b'x-api-key', b'#')]",
        '{"name": "DB_PASSWORD", "value": "#"}',
        "Command '['mysql', '--password', '#']' failed",
        "curl -u ada:# x.test",
        "OPENAI_KEY=#",
        "password:\n  #",
        "**password**: #",
        "next=https%3A%2F%2Fx.test%3Ftoken%3D#",
        "ada:#@tcp(db:3306)/shop",
        "CREATE USER ada WITH PASSWORD '#'",
        "https://discord.com/api/webhooks/#",
    ],
)
def test_unstructured_secret_is_detected_by_adjacent_key(text):
    assert mask_credentials(text.replace("#", BODY)) == text.replace("#", MASK)


@pytest.mark.parametrize("secret", ["ab\\cd", "it's", "hunter22,b", "hunter22(b"])
def test_password_with_punctuation_is_fully_masked(secret):
    assert mask_credentials(f"password={secret} user=ada") == f"password={MASK} user=ada"


def test_value_is_masked_by_sibling_name():
    def build_settings(secret):
        return [{"name": "DB_PASSWORD", "value": secret}, ["login", "--token", secret, "-v"], ["X-Api-Key", secret]]

    assert mask_value(build_settings("a1")) == build_settings(MASK)
    assert mask_value(["password", "email"]) == ["password", "email"]
