"""Credential masking for text and JSON values, in linear time."""

import re
from base64 import b64decode
from collections.abc import Callable, Mapping
from typing import Any

from adktrace.redaction.key_values import mask_key_values
from adktrace.redaction.sensitive_keys import MASK, get_entry_name, get_item_name, is_secret

__all__ = ["MASK", "TRUNCATION_MARKER", "is_secret", "mask_and_truncate", "mask_credentials", "mask_value"]

TRUNCATION_MARKER = "…"
_MAX_CREDENTIAL_LENGTH = 4096

# A word also starts after an escape, as in "\nsk-..." inside JSON or "%3Dsk-..." inside a URL.
_AFTER_ESCAPE = r"(?<=\\[nrt])|(?<=%[0-9A-Fa-f]{2})"
_WORD_START = rf"(?:(?<![A-Za-z0-9])|{_AFTER_ESCAPE})"

_API_KEY_PATTERNS = {
    ("sk-",): r"c?sk-(?=(?:proj|ant|or|svcacct|admin|live|test|lf)-|[\w-]{0,60}?[A-Za-z0-9]{14})[\w-]{16,}+",
    ("k_live_", "k_test_", "whsec_"): r"(?:[sr]k_(?:live|test)|whsec)_[A-Za-z0-9]{10,}+",
    ("aiza", "gocspx-"): r"(?:AIza|GOCSPX-)[\w-]{20,}+",
    ("ya29.",): r"ya29\.[\w.-]{20,}+",
    ("akia", "asia"): r"A[KS]IA[0-9A-Z]{16}(?![0-9A-Za-z])",
    ("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_"): r"(?:gh[pousr]|github_pat)_\w{20,}+",
    ("glpat-", "pypi-age"): r"(?:glpat-|pypi-AgE)[\w-]{20,}+",
    ("xox", "xapp-"): r"(?:xox[a-z]|xapp)-[A-Za-z0-9-]{10,}+",
    ("hf_", "gsk_", "xai-", "pplx-", "npm_", "r8_"): r"(?:hf_|gsk_|xai-|pplx-|npm_|r8_)[A-Za-z0-9]{28,}+",
    ("tvly-", "nvapi-", "lsv2_", "pcsk_", "sntry", "glsa_", "dckr_pat_", "sb_secret_", "lin_api_", "atatt3"): (
        r"(?:tvly-|nvapi-|lsv2_|pcsk_|sntry[su]_|glsa_|dckr_pat_|sb_secret_|lin_api_|ATATT3)[\w=-]{24,}+"
    ),
    ("fw_", "ntn_", "secret_", "shpat_", "shpss_", "dop_v1_"): (
        r"(?:fw|ntn|secret|shpat|shpss|dop_v1)_(?=[A-Za-z]{0,40}+\d)[A-Za-z0-9]{24,}+"
    ),
    ("dapi",): r"dapi[0-9a-f]{32}",
    ("hvs.", "aq.ab", "1//0", "absk", "age-secret"): r"(?:hvs\.|AQ\.Ab|1//0|ABSK|AGE-SECRET-KEY-1)[\w+/=-]{24,}+",
    (":aa",): r"(?:bot)?\d{6,12}:AA[\w-]{30,}+",
    ("sg.",): r"SG\.[\w-]{16,32}+\.[\w-]{30,}+",
}


def _mask_basic_auth(match: re.Match[str]) -> str:
    # "Basic" is also an English word, so only an encoded "user:password" is masked.
    decoded = b64decode(match[2][: len(match[2]) // 4 * 4])
    return match[1] + MASK if b":" in decoded and decoded.decode("latin-1").isprintable() else match[0]


# Each rule runs only if one of its hints is in the lower-case text. Possessive quantifiers keep every rule linear.
_RULES: list[tuple[tuple[str, ...], str, str | Callable[[re.Match[str]], str]]] = [
    (
        ("private key",),
        r"-----BEGIN [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----"
        r"""(?:[^"'\\-]++|\\++[nrt/]|-(?!----))*+(?:-----END [A-Z0-9 ]{0,50}-----)?""",
        MASK,
    ),
    (("eyj",), rf"(?:(?<![\w-])|{_AFTER_ESCAPE})eyJ[\w-]{{7,}}+\.[\w-]*+(?:\.[\w-]*+){{1,3}}", MASK),
    *[(hints, _WORD_START + pattern, MASK) for hints, pattern in _API_KEY_PATTERNS.items()],
    (
        ("bearer",),
        _WORD_START + r"((?i:bearer)(?:[ \t]{1,8}|%20))(?=[\w.~+/-]{1,40}?[0-9A-Z_=]|[\w.~+/-]{16})[\w.~+/=-]{6,}+",
        rf"\1{MASK}",
    ),
    (("basic ",), _WORD_START + r"((?i:basic) )([A-Za-z0-9+/]{8,}+)={0,2}", _mask_basic_auth),
    (
        ("@",),
        r"""://(?!git@)(?:[^\s/"<>?#\\]+|[^\s/:@"\[]{0,128}+:(?!\d{1,5}[/?#])[^\s@"]{1,128}+)@""",
        f"://{MASK}@",
    ),
    (("%40",), r"(?i:(%3A%2F%2F)(?:[\w.~+-]|%(?!2F|40)){1,256}+(?=%40))", rf"\1{MASK}"),
    (("@tcp(",), r"(?<![\w.-])([\w.-]{1,64}+:)[^\s@]{1,128}+(?=@tcp\()", rf"\1{MASK}"),
    (("curl",), r"""( (?:-u|--user)["', ]{1,4}+[^\s:"']{1,128}+:)[^\s"'\\]++""", rf"\1{MASK}"),
    (
        ("hooks.slack.com/", "/api/webhooks/"),
        r"(hooks\.slack\.com/[a-z]{1,12}/|discord(?:app)?\.com/api/webhooks/)[\w/-]++",
        rf"\1{MASK}",
    ),
]
_RULES_BY_HINT = [(hint, pattern, replacement) for hints, pattern, replacement in _RULES for hint in hints]
_is_harmless = re.compile(r"[\w./-]{0,14}|[0-9a-f-]{0,64}").fullmatch


def mask_credentials(text: str) -> str:
    """Replace each credential in `text` with `MASK`. Return the same object if it has none."""
    if _is_harmless(text):
        return text
    lowercase_text = text.lower()
    masked = text
    for hint, pattern, replacement in _RULES_BY_HINT:
        if hint in lowercase_text:
            masked = re.sub(pattern, replacement, masked, flags=re.ASCII)
    masked = mask_key_values(masked, lowercase_text)
    return text if masked == text else masked


def mask_and_truncate(text: str, limit: int) -> str:
    """Mask `text`, then truncate it to `limit` characters. Only a bounded window past `limit` is scanned."""
    window = text[: limit + _MAX_CREDENTIAL_LENGTH]
    masked = mask_credentials(window)
    if len(window) < len(text):
        # The window may end in a partial credential, which no rule matches.
        masked = masked[: max(len(masked) - _MAX_CREDENTIAL_LENGTH, masked.rfind(MASK) + len(MASK))] + TRUNCATION_MARKER
    return masked if len(masked) <= limit else masked[: limit - 1] + TRUNCATION_MARKER


def mask_value(value: Any) -> Any:
    """Return a copy of the JSON `value` with strings masked, and with `MASK` as the value of each sensitive key."""
    if isinstance(value, str):
        return mask_credentials(value)
    if isinstance(value, Mapping):
        return {
            mask_value(key): MASK if is_secret(get_entry_name(value, key), item) else mask_value(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            MASK if is_secret(get_item_name(value, index), item) else mask_value(item)
            for index, item in enumerate(value)
        ]
    return value
