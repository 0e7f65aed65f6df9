"""Masking of secrets by key name, such as `password=...`, `"api_key": "..."` or `--token ...`, at any quoting depth."""

import re
from collections.abc import Callable

from adktrace.redaction.sensitive_keys import HINTS, MASK, is_secret_key

Replacement = tuple[int, int, str]
"""The start index, end index and replacement text of a secret."""

_SECRET_QUERY_PARAMETERS = frozenset({"key", "sig", "signature", "code", "x-amz-signature", "x-goog-signature"})
_HINTS = (*HINTS, "sig", "code=")

_KEY_WITH_SEPARATOR = re.compile(
    r"""(?<![\w.-])(?:(?P<name>[\w.-]++)(?P<quote>\\*+["'])?\]?[ \t]*+(?:=>|:=|=(?!=)|:(?!:))|(?P<flag>--[\w-]++) (?!-))
    [ \t]*+(?:b(?=\\*+["']))?""",
    re.VERBOSE | re.ASCII,
)
_OPENING_QUOTE = re.compile(r"""(\\*+)(["'])""")
_END_OF_ENCLOSING_STRING = re.compile(r"[,}\]](?:[\s\\\"',}\]]|$)|$")
_QUOTE_OR_LINE_END = re.compile(r"""(?<!\\)(\\*+)(["'])|\n""")
_BRACKET_OR_QUOTE = re.compile(r"""[\[\]{}]|(?<!\\)(\\*+)(["'])""")
_QUERY_VALUE = re.compile(r"""[^\s"'\\&#<>]*+""")
_JSON_VALUE = re.compile(r"""[^\s"'\\,}\]]*+""")
_HEADER_VALUE = re.compile(r"""[^\r\n"'\\]*+""")
_TEXT_VALUE = re.compile(r"""(?:[^\s"'\\&;,]++|[&;,](?![\w.-]{1,40}+[=:])|\\(?![nrt"'\\])|'(?=\w))*+""")
_NON_SECRET_VALUES = frozenset({"", "true", "false", "null", "none"})
_WORD = re.compile(r"([A-Z]?[a-z]{1,14})(?:( [A-Za-z_]+\b)|[.,;]?(?!\S))")
_MESSAGE_WORDS = re.compile(
    r"(?i:a|an|the|no|not|yes|is|must|field|input|value|string|required|missing|invalid|expired|incorrect|wrong|empty"
    r"|failed|denied|revoked|unable|unknown|cannot|too|please)"
)
# A question word, pronoun, auxiliary verb or instruction, followed by another word.
_CLAUSE_START = re.compile(
    r"""(?i:what|how|why|where|when|who|which|i|it|we|you|they|my|your|our|this|that|there|can|could|should|would|will
      |do|does|did|are|was|has|have|if|any|help|click|use|enter|choose|go|try|see|open|contact|follow|reset|change)
    (?:n?['\u2019][a-z]{1,2})?,?[ ][A-Za-z]{1,20}+(?![\w=])""",
    re.VERBOSE,
)
# A known scheme, or any word before a token that is long or mixes letters and digits.
_AUTHORIZATION_VALUE = re.compile(
    r"(?i:bearer|basic|digest|token|api-?key|key|bot|negotiate|ntlm|oauth|hawk|ssws) \S"
    r"|[A-Za-z]{1,20}+ (?:[\w+/=.:-]{16}|[A-Za-z_-]{1,15}+[\d=]|\d{1,15}+[A-Za-z])"
)
_PREVIOUS_WORD = re.compile(r"[A-Za-z]++ \Z")
_NEXT_QUERY_PARAMETER = re.compile(r"""[^\s"'&]{1,512}+&[\w.%-]{1,100}+=""")

# Prose, markup, tuples and escaped text have no key=value syntax, so the value must also resemble a credential.
_KEY_NEAR_VALUE = re.compile(
    r"""(?i:pass(?:word|phrase|wd)|secret|token|key|authorization)
    (?P<gap>(?:[ \t\r\n"'`*:\uff1a=>(]|(?<=["']),|\\++[n"']|&quot;|%3[ADad]|%2[02]|b(?=["'])
        |\b(?:is|was|provided|value|str|SecretStr|Token)\b){1,16}+)
    (?=(?P<start>[^\s"'`\\<>&,;:(){}\[\]]{6,80}+))""",
    re.VERBOSE | re.ASCII,
)
_REST_OF_VALUE = re.compile(r"""[^\s"'`\\<>&,;(){}\[\]]*+""")
_KEY_AT_END = re.compile(r"(?i:(?:api|access|secret|private|license) key|(?<![\w-])[\w-]++)\Z")
_find_random_token = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d++[A-Za-z]++\d)[A-Za-z0-9]{12}").search
_find_assignment = re.compile(r"""[:\uff1a=>"'`]|\b(?:is|was)\b""").search
_COUNT = re.compile(r"\d{1,9}(?:\.\d+)?")


def mask_key_values(text: str, lowercase_text: str) -> str:
    """Replace the value of each sensitive key in `text` with `MASK`. `lowercase_text` is used only as a prefilter."""
    if not any(hint in lowercase_text for hint in _HINTS):
        return text
    text = _replace_secrets(text, _KEY_NEAR_VALUE, _find_secret_near_key)
    return (
        _replace_secrets(text, _KEY_WITH_SEPARATOR, _find_secret_after_key)
        if ":" in text or "=" in text or "--" in text
        else text
    )


def _replace_secrets(
    text: str, key_pattern: re.Pattern[str], find_secret: Callable[[re.Match[str], str], Replacement | None]
) -> str:
    chunks = []
    copied_until = position = 0
    while key_match := key_pattern.search(text, position):
        position = key_match.end()
        if secret := find_secret(key_match, text):
            start, position, replacement = secret
            chunks += [text[copied_until:start], replacement]
            copied_until = position
    return "".join([*chunks, text[copied_until:]])


def _find_secret_near_key(key_match: re.Match[str], text: str) -> Replacement | None:
    is_password = (
        key_match[0][0] in "pP" and _find_assignment(key_match["gap"]) and any(map(str.isdigit, key_match["start"]))
    )
    if not (is_password or _find_random_token(key_match["start"])):
        return None
    name = _KEY_AT_END.search(text[max(0, key_match.start() - 40) : key_match.start("gap")])
    value = _REST_OF_VALUE.match(text, key_match.end())
    if not (name and value and is_secret_key(name[0])):
        return None
    return key_match.end(), key_match.end() + len(value[0].rstrip(".*")), MASK


def _find_secret_after_key(key_match: re.Match[str], text: str) -> Replacement | None:
    name, start = key_match["name"] or key_match["flag"], key_match.end()
    previous_character = text[key_match.start() - 1 : key_match.start()]
    in_query = text[start - 1] == "=" and (
        previous_character in ("?", "&")
        # A form body, or a query without its "?", has no delimiter before its first parameter.
        or (name.lower() in _SECRET_QUERY_PARAMETERS and _NEXT_QUERY_PARAMETER.match(text, start))
    )
    if not (
        is_secret_key(name)
        or (in_query and name.lower() in _SECRET_QUERY_PARAMETERS)
        or (previous_character == "\\" and is_secret_key(name[1:]))
    ):
        return None
    quote = key_match["quote"] or ""
    if opening_quote := _OPENING_QUOTE.match(text, start):
        if not quote and _END_OF_ENCLOSING_STRING.match(text, opening_quote.end()):
            return None
        end, _ = _find_closing_quote(text, opening_quote)
        return (opening_quote.end(), end, MASK) if end > opening_quote.end() else None
    existing_mask = MASK if text.startswith(MASK, start) else ""
    if not existing_mask and text.startswith(("{", "["), start):
        return start, _find_closing_bracket(text, start), quote + MASK + quote
    if not quote and _is_sentence(key_match, text):
        return None
    if quote:
        value_pattern = _JSON_VALUE
    elif in_query:
        value_pattern = _QUERY_VALUE
    else:
        value_pattern = _HEADER_VALUE if name.lower().endswith(("authorization", "cookie")) else _TEXT_VALUE
    unquoted_value = value_pattern.match(text, start + len(existing_mask))
    value = existing_mask + (unquoted_value[0].rstrip(",;)}") if unquoted_value else "")
    is_number = name.lower() == "code" if in_query else "token" in name.lower()
    if value.lower() in _NON_SECRET_VALUES or (is_number and _COUNT.fullmatch(value)):
        return None
    return start, start + len(value), quote + MASK + quote


def _is_sentence(key_match: re.Match[str], text: str) -> bool:
    """Return whether the key is followed by prose, as in "password: Field required"."""
    if not key_match[0].endswith(": "):
        return False
    name, start = key_match["name"].lower(), key_match.end()
    previous_word = _PREVIOUS_WORD.search(text[max(0, key_match.start() - 20) : key_match.start()])
    if name == "authorization":
        if previous_word and not is_secret_key(previous_word[0] + name):
            return True
        if _AUTHORIZATION_VALUE.match(text, start):
            return False
    if _CLAUSE_START.match(text, start):
        return True
    if not (word := _WORD.match(text, start)):
        return False
    if _MESSAGE_WORDS.fullmatch(word[1]):
        return True
    if name == "authorization":
        return bool(word[2]) or word[1].endswith(("ed", "ing"))
    # A passphrase may consist of words, and a header such as Proxy-Authorization starts with a scheme name.
    return bool(word[2]) and not any(hint in name for hint in ("pass", "pwd", "authorization"))


def _find_closing_quote(text: str, opening_quote: re.Match[str]) -> tuple[int, int]:
    """Return the start and end index of the closing quote. An unterminated string ends with its line."""
    # Each level of nesting doubles the backslashes and adds one, so their count identifies a quote's level.
    backslash_count = len(opening_quote[1])
    for match in _QUOTE_OR_LINE_END.finditer(text, opening_quote.end()):
        if match[2] is None:
            return match.start(), match.start()
        if match[2] == opening_quote[2] and len(match[1]) % (2 * backslash_count + 2) == backslash_count:
            return match.end() - backslash_count - 1, match.end()
    return len(text), len(text)


def _find_closing_bracket(text: str, position: int) -> int:
    depth = 0
    while match := _BRACKET_OR_QUOTE.search(text, position):
        if match[2]:
            _, position = _find_closing_quote(text, match)
            continue
        position = match.end()
        depth += 1 if match[0] in "[{" else -1
        if depth == 0:
            return position
    return len(text)
