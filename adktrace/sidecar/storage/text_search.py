"""Splits text in any script into tokens, and parses search queries.

Tokens are case-folded and have no accents. In a script without spaces each character is a token, so a word is found as
a phrase.
"""

import re
import unicodedata
from typing import NamedTuple

MAX_QUERY_LENGTH = 1000

_MIN_PREFIX_LENGTH = 3
# Thai, Lao, Tibetan, Myanmar, Khmer, Chinese, Japanese, and Korean, which attaches its particles to words.
_UNSPACED_SCRIPTS = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u2e80-\ua4cf\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003ffff]"
)
# Accents, the optional vowel marks of Hebrew and Arabic, joiners, soft hyphens and variation selectors.
_IGNORED_CHARACTERS = re.compile(
    "[\u00ad\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u0640\u064b-\u065f\u0670\u200c-\u200f\ufe00-\ufe0f]"
)
# Unicode has no decomposition for these letters.
_BASE_LETTERS = {"\u00f8": "o", "\u0142": "l", "\u0111": "d", "\u0131": "i", "\u00e6": "ae", "\u0153": "oe"}
_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_TERM = re.compile(r'"([^"]*)"|(\S+)')
_MAX_CACHED_CHARACTERS = 50_000


class _TranslationTable(dict[int, str]):
    def __missing__(self, code_point: int) -> str:
        if len(self) >= _MAX_CACHED_CHARACTERS:
            self.clear()
        decomposed = unicodedata.normalize("NFKD", chr(code_point)).casefold()
        characters = unicodedata.normalize("NFC", _IGNORED_CHARACTERS.sub("", decomposed))
        self[code_point] = replacement = "".join(map(_translate_character, characters))
        return replacement


def _translate_character(character: str) -> str:
    category = unicodedata.category(character)
    if category[0] not in "LMN" and category != "So":
        return " "
    if category == "So" or _UNSPACED_SCRIPTS.match(character):
        return f" {character} "
    return _BASE_LETTERS.get(character, character)


_TRANSLATION_TABLE = _TranslationTable()


class SearchTerm(NamedTuple):
    """Consecutive tokens that a turn must contain."""

    tokens: str
    """Separated by single spaces. Empty if the term has no letter, digit or symbol, in which case nothing matches."""
    is_prefix: bool
    """Whether the last token also matches longer tokens."""

    def matches_text(self, normalized_text: str) -> bool:
        """Return whether the term occurs in a result of `normalize_text`."""
        return f" {self.tokens}{'' if self.is_prefix else ' '}" in f" {normalized_text} "


def normalize_text(text: str) -> str:
    """Return the tokens of `text`, separated by single spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).translate(_TRANSLATION_TABLE).split())


def expand_name(name: str) -> str:
    """Return `name` followed by its camel case parts, so that `timeout` finds `ReadTimeout`."""
    parts = _CASE_BOUNDARY.sub(" ", name)
    return name if parts == name else f"{name} {parts}"


def parse_search_query(query: str) -> list[SearchTerm]:
    """Return the terms of `query`: its words and its quoted phrases. No other character has a special meaning."""
    terms = []
    for phrase, word in _TERM.findall(query):
        if tokens := normalize_text(phrase or word):
            # A number is complete: 503 must not find 5030.
            is_prefix = not phrase and len(tokens.rpartition(" ")[2]) >= _MIN_PREFIX_LENGTH and not tokens[-1].isdigit()
            terms.append(SearchTerm(tokens, is_prefix))
    return list(dict.fromkeys(terms)) or [SearchTerm("", False)]
