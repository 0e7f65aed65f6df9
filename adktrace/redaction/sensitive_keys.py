"""Detection of key names that denote credentials, in any letter case or naming style."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

MASK = "[REDACTED]"
HINTS = (
    *("pass", "pwd", "secret", "key", "credential", "auth", "cookie", "jwt", "bearer", "token", "_pat", "assertion"),
    *("jsessionid", "phpsessid", "net_sessionid", "connect.sid"),
)
"""Every sensitive key contains one of these substrings, ignoring case."""

_MAX_KEY_LENGTH = 100
_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_NAME = re.compile(
    r"""(?: pass_?(?:word|phrase|code)s? | passwd | (?:^|_)pwd | (?:db|user|smtp|admin|mail|redis)_pass | secrets?
      | (?:api|access|secret|private|signing|encryption|account|subscription|master|license|auth|app)_?keys?
      | (?:open_?ai|anthropic|gemini|google|azure|aws|mistral|cohere|groq|stripe|sendgrid|service_role)_key
      | credentials? | authorization | cookies? | (?:^|_)(?:auth|jwt|bearer) | token
      | (?:access|refresh|auth|api)_tokens | (?:gh|github|gitlab)_pat | client_assertion
      | jsessionid | phpsessid | asp_net_session_?id | connect_sid
    )(?:_(?:value|hash|base|b|header|string|str|pem|json|confirm|confirmation|prod|dev|test|v))*$""",
    re.VERBOSE,
)
_NON_SECRET_NAME = re.compile(
    r"""(?:^|_)(?: (?:page|next|continuation|per|first|last|eos|bos|pad|unk|stop|max|num)_token
      | (?:prior|pre|work|travel|return|payment)_?authorization
    )$""",
    re.VERBOSE,
)
_is_name = re.compile(r"[\w.:-]{1,100}").fullmatch


def is_secret_key(key: str) -> bool:
    """Return whether `key` names a credential. The name of a token count does not."""
    return _is_secret_name(key[-_MAX_KEY_LENGTH:])


@lru_cache(maxsize=4096)
def _is_secret_name(key: str) -> bool:
    name = to_snake_case(key)
    return _SECRET_NAME.search(name) is not None and _NON_SECRET_NAME.search(name) is None


def to_snake_case(key: str) -> str:
    """Return the words of `key` in lower case, joined by underscores. Digits are omitted."""
    return "_".join(_WORDS.findall(key)).lower()


def is_secret(key: str, value: object) -> bool:
    """Return whether `value` must be masked under `key`. Booleans, empty values and token counts are exempt."""
    if not is_secret_key(key) or value is None or isinstance(value, bool) or value == "":
        return False
    return not (isinstance(value, int | float) and value < 10**9 and "token" in key.lower())


def get_entry_name(entries: Mapping[object, object], key: object) -> str:
    """Return the name of `entries[key]`: `key`, or the sibling's value in `{"name": "DB_PASSWORD", "value": ...}`."""
    if key in ("value", "Value"):
        for label in map(entries.get, ("name", "key", "Name", "Key")):
            if isinstance(label, str) and _is_name(label):
                return label
    return str(key)


def get_item_name(items: Sequence[object], index: int) -> str:
    """Return the preceding item if it names `items[index]`, as in `["--password", ...]` or `["X-Api-Key", ...]`."""
    label, item = items[index - 1], items[index]
    if not (index and isinstance(label, str) and isinstance(item, str) and _is_name(label)):
        return ""
    # Two plain words are more likely a list of field names than a header and its value.
    return label if label.startswith("--") or (len(items) == 2 and not item.replace("_", "").isalpha()) else ""
