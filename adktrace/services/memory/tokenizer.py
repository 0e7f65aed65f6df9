"""Conversion of text to index terms. All backends share it, so they match the same messages."""

import re
import unicodedata
from functools import lru_cache

# Lazy, because the package imports the stemmer of every language.
lazy from snowballstemmer import stemmer  # type: ignore[import-untyped]

MAX_QUERY_TERMS = 256

# Thai, Lao, Myanmar, Khmer, kana and Han have no spaces between words. Korean appends particles to its words.
_UNSPACED_RANGES = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U000323af"
_INDIC_RANGES = "\u0900-\u0963\u0966-\u0dff"
_WORD_PATTERN = f"([{_UNSPACED_RANGES}]+)|((?:[^\\W_{_UNSPACED_RANGES}]|[{_INDIC_RANGES}])+)"
_ACCENT_PATTERN = "[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]"
_MAX_STEMMED_LENGTH = 40

_STOP_WORD_TEXT = (
    "a about am an and are as at be been but by can could d did do does for from had has have he her him his how i if "
    "in is it its ll m me my of on or our re s she so t than that the their them then there they this to us ve was we "
    "were what when where which who why will with would you your"
)
_STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())


def tokenize_text(text: str) -> list[str]:
    """Return the terms of `text` in order, including repetitions."""
    return [_stem_word(word) for word in _split_words(text)]


def tokenize_query(query: str) -> list[str]:
    """Return the distinct terms of `query`. Stop words are omitted unless it has no other words."""
    words = dict.fromkeys(_split_words(query))
    keywords = [word for word in words if word not in _STOP_WORDS] or list(words)
    return list(dict.fromkeys(map(_stem_word, keywords[:MAX_QUERY_TERMS])))


def _split_words(text: str) -> list[str]:
    normalized = re.sub(_ACCENT_PATTERN, "", unicodedata.normalize("NFKD", text).casefold())
    words: list[str] = []
    for unspaced, word in re.findall(_WORD_PATTERN, unicodedata.normalize("NFC", normalized)):
        if word:
            words.append(word)
        else:
            words += unspaced
            words += map(str.__add__, unspaced, unspaced[1:], strict=False)
    return words


def _stem_word(word: str) -> str:
    return _stem_english_word(word) if len(word) <= _MAX_STEMMED_LENGTH and word.isascii() and word.isalpha() else word


@lru_cache(maxsize=50_000)
def _stem_english_word(word: str) -> str:
    # A stemmer is stateful, so threads cannot share one.
    return str(stemmer("english").stemWord(word))
