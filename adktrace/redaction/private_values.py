"""Replacement of known values, such as a tool's arguments, in error text.

Text is compared as a sequence of case-folded words, so quoting and separators do not matter. The error text is also
compared with its escapes decoded, which covers the repr, JSON, URL and HTML spellings of a value. Each value is indexed
in linear time, and a cache of the indexes lets later errors skip that. The caller limits the length of the text.
"""

import html
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any

from adktrace.core.steps import PrivateValue
from adktrace.redaction.common_words import is_common_word
from adktrace.redaction.credentials import mask_credentials

_MIN_VALUE_LENGTH = 3
"""A value with fewer letters and digits, such as 2 or "no", is replaced only if it is quoted or is the entire text."""
_MIN_EMBEDDED_VALUE_LENGTH = 8
"""A shorter value is not replaced inside a longer word."""
_MIN_IDENTIFIER_LENGTH = 4
_MIN_PHRASE_LENGTH = 10
_PHRASE_WORD_COUNT = 3
_MAX_DECODING_DEPTH = 3
_MAX_SUBSTRING_SEARCH_COUNT = 32
"""For more phrases than this, one pass over a value's words is faster than a search for each phrase."""
_SEPARATOR = "\0"
"""Separates the strings of one value, and counts as a word, so that no phrase spans two strings."""

# Thai, Chinese, Japanese and Korean: a value can occur without spaces around it, so each character is a word.
_UNSPACED_SCRIPTS = r"\u0e01-\u0e4e\u3040-\ud7ff\uf900-\ufaff"
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|[^\W_{_UNSPACED_SCRIPTS}]+")
_WORD_OR_SEPARATOR = re.compile(f"{_WORD.pattern}|{_SEPARATOR}")
_ASCII_WORD_TABLE = {code: chr(code).lower() if chr(code).isalnum() else " " for code in range(1, 128)}
_ESCAPE = re.compile(
    r"(?P<bytes>(?:%[0-9a-fA-F]{2})++|(?:\\x[0-9a-fA-F]{2})++)|(?P<utf16>(?:\\u[0-9a-fA-F]{4})++)"
    r"|\\U(?P<code_point>000[0-9a-fA-F]{5})|(?P<entity>&#?\w{2,8};)|\\[\\bfnrt]"
)
_QUOTED = re.compile(r"""(?<!\w)(?:'[^'\n]*+'|"[^"\n]*+"|`[^`\n]*+`)""")
_TOKEN = re.compile(r"""[^\s'"=,;()]++""")
_is_label_name = re.compile(r"[\w.:-]{1,64}", re.ASCII).fullmatch

_Words = tuple[str, ...]
_Offsets = Sequence[tuple[int, int]]


class ValueIndexCache:
    """The indexes of the values of the latest error, which the errors of its turn mostly share."""

    def __init__(self) -> None:
        self._indexes_by_id: dict[int, ValueIndex] = {}

    def get_or_create_indexes(self, values: Sequence[PrivateValue]) -> list[ValueIndex]:
        """Return the index of each of `values`, and evict all others."""
        cached = self._indexes_by_id
        indexes = [cached.get(id(source.value)) or ValueIndex(source.value) for source in values]
        self._indexes_by_id = {id(index.value): index for index in indexes}
        return indexes


def replace_private_values(
    texts: Sequence[str], values: Sequence[PrivateValue], cache: ValueIndexCache | None = None
) -> list[str]:
    """Return `texts` with a marker, such as `<argument city>`, in place of each of `values`.

    A part of a value is replaced too if it is quoted, an identifier, a phrase of three words or a word that is likely
    to be content. If several values match the same words, a whole value takes precedence over a part, and then the
    earlier value.
    """
    spellings_by_text = {text: list(_iterate_spellings(text)) for text in texts}
    index = _MatchIndex([spelling for spellings in spellings_by_text.values() for spelling in spellings])
    for source, value_index in zip(values, (cache or ValueIndexCache()).get_or_create_indexes(values), strict=True):
        index.add_value(value_index, source)
    results = {text: _insert_markers(text, spellings, index) for text, spellings in spellings_by_text.items()}
    return [results[text] for text in texts]


class ValueIndex:
    """The words of the strings in the JSON `value`.

    Attributes:
        value: The value. This reference prevents the reuse of its id while the index is cached.
        text: The strings, joined with `_SEPARATOR`.
        vocabulary: The distinct case-folded words.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        strings = dict.fromkeys(_iterate_strings(value))
        self.text = f" {_SEPARATOR} ".join([string.replace(_SEPARATOR, " ") for string in strings])
        if self.text.isascii():
            words = self.text.translate(_ASCII_WORD_TABLE).split()
            joined_words = " ".join(words)
        else:
            joined_words = " ".join(_WORD_OR_SEPARATOR.findall(self.text)).casefold()
            words = joined_words.split()
        self.vocabulary = frozenset(words)
        self._joined_words = f" {joined_words} "
        self._strings = list(filter(None, map(str.strip, joined_words.split(_SEPARATOR))))
        self._latest_search: tuple[str, list[str]] = ("", [])

    def find_strings(self, joined_text: str) -> list[str]:
        """Return the strings that occur in `joined_text`. In both, the words are joined with spaces."""
        if self._latest_search[0] != joined_text:
            self._latest_search = joined_text, list(filter(joined_text.__contains__, self._strings))
        return self._latest_search[1]

    def find_ngrams(self, ngrams: Iterable[_Words]) -> set[_Words]:
        """Return the members of `ngrams` that occur in one of the strings."""
        candidates = set(filter(self.vocabulary.issuperset, ngrams))
        phrases = {ngram for ngram in candidates if len(ngram) > 1}
        if len(phrases) <= _MAX_SUBSTRING_SEARCH_COUNT:
            return candidates - {phrase for phrase in phrases if f" {' '.join(phrase)} " not in self._joined_words}
        words = self._joined_words.split()
        for size in set(map(len, phrases)):
            phrases.difference_update(_iterate_ngrams(words, size))
        return candidates - phrases


class _Spelling:
    """The words of `text`, a decoded error text. `offsets` has the range in the original text of each character."""

    def __init__(self, text: str, offsets: _Offsets) -> None:
        self.text = text
        self.offsets = offsets
        self.matches = list(_WORD.finditer(text))
        self.words = tuple([match[0].casefold() for match in self.matches])

    def iterate_word_ranges(self, pattern: re.Pattern[str]) -> Iterator[tuple[int, int]]:
        """Yield the start and end word indexes of each match of `pattern` that contains a word."""
        end = 0
        for match in pattern.finditer(self.text):
            start = end
            while end < len(self.matches) and self.matches[end].start() < match.end():
                start += self.matches[end].start() < match.start()
                end += 1
            if start < end:
                yield start, end

    def iterate_candidate_parts(self) -> Iterator[tuple[int, int]]:
        """Yield the word ranges that are too specific to occur in both a value and the error text by coincidence."""
        words = self.words
        for start, end in self.iterate_word_ranges(_QUOTED):
            if _count_characters(words[start:end]) >= _MIN_VALUE_LENGTH:
                yield start, end
        for start, end in self.iterate_word_ranges(_TOKEN):
            if end - start > 1 and _count_characters(words[start:end]) >= _MIN_IDENTIFIER_LENGTH:
                yield start, end
        for index, word in enumerate(words):
            if len(word) >= _MIN_IDENTIFIER_LENGTH and not word.isalpha():
                yield index, index + 1
            phrase = words[index : index + _PHRASE_WORD_COUNT]
            is_specific = _count_characters(phrase) >= _MIN_PHRASE_LENGTH or not "".join(phrase).isascii()
            if len(phrase) == _PHRASE_WORD_COUNT and is_specific:
                yield index, index + _PHRASE_WORD_COUNT
        for index, (first, second) in enumerate(pairwise(self.matches)):
            if first[0].istitle() and second[0].istitle():
                yield index, index + 2


class _MatchIndex:
    """The private values that share words with `spellings`.

    Attributes:
        whole_values: The source of each string that occurs in a spelling, by its words joined with spaces.
        ngrams: The source of each sequence of up to three words that occurs in both a string and a candidate part.
        words: The source of each word that is replaced wherever it occurs.
    """

    def __init__(self, spellings: Sequence[_Spelling]) -> None:
        self.whole_values: dict[str, PrivateValue] = {}
        self.ngrams: dict[_Words, PrivateValue] = {}
        self.words: dict[str, PrivateValue] = {}
        self._joined_text = "\n".join([" ".join(spelling.words) for spelling in spellings])
        self._ngrams_by_first_word: dict[str, set[_Words]] = {}
        for spelling in spellings:
            for start, end in spelling.iterate_candidate_parts():
                for ngram in _list_part_ngrams(spelling.words[start:end]):
                    self._ngrams_by_first_word.setdefault(ngram[0], set()).add(ngram)
        self._first_words = frozenset(self._ngrams_by_first_word)
        matches = [match[0] for spelling in spellings for match in spelling.matches]
        self._uncommon_words = {
            word
            for word in map(str.casefold, matches)
            if len(word) >= _MIN_VALUE_LENGTH and word.isalpha() and not is_common_word(word)
        }
        self._names = {word.casefold() for word in matches if not (word.isascii() and word.islower())}
        self._last_words = {word for spelling in spellings for word in spelling.words[-1:]}

    def add_value(self, index: ValueIndex, source: PrivateValue) -> None:
        """Record what `source`, whose value has `index`, has in common with the spellings."""
        for string in index.find_strings(self._joined_text):
            self.whole_values.setdefault(string, source)
        ngrams = [ngram for word in self._first_words & index.vocabulary for ngram in self._ngrams_by_first_word[word]]
        for ngram in index.find_ngrams(ngrams):
            self.ngrams.setdefault(ngram, source)
        for word in self._uncommon_words & index.vocabulary:
            if word not in self.words and self._is_content_word(word, index, source):
                self.words[word] = source

    def _is_content_word(self, word: str, index: ValueIndex, source: PrivateValue) -> bool:
        """Return whether `word`, which occurs in both `source` and a spelling, was probably copied from `source`."""
        # A conversation and an error message often name the same topic, as in "weather service unavailable".
        return (
            source.kind == "argument" or word in self._names or word in self._last_words or word.title() in index.text
        )

    def iterate_matches(self, spelling: _Spelling) -> Iterator[tuple[int, int, PrivateValue]]:
        """Yield the word ranges of `spelling` to replace, with their sources, in ascending order of precedence."""
        words = spelling.words
        for index, word in enumerate(words):
            if source := self.words.get(word):
                yield index, index + 1, source
        for start, end in spelling.iterate_candidate_parts():
            ngrams = _list_part_ngrams(words[start:end])
            if all(ngram in self.ngrams for ngram in ngrams):
                yield start, end, self.ngrams[ngrams[0]]
        for start, end in [*spelling.iterate_word_ranges(_QUOTED), (0, len(words))]:
            if source := self.whole_values.get(" ".join(words[start:end])):
                yield start, end, source
        joined_text = f" {' '.join(words)} "
        for value, source in sorted(self.whole_values.items(), key=lambda item: len(item[0])):
            length = len(value) - value.count(" ")
            if length >= _MIN_VALUE_LENGTH or not value.isascii():
                needle = value if length >= _MIN_EMBEDDED_VALUE_LENGTH else f" {value} "
                offset = -1
                while (offset := joined_text.find(needle, offset + 1)) >= 0:
                    start = joined_text.count(" ", 0, offset + 1) - 1
                    yield start, start + value.count(" ") + 1, source


def _count_characters(words: _Words) -> int:
    return sum(map(len, words))


def _list_part_ngrams(words: _Words) -> list[_Words]:
    return list(_iterate_ngrams(words, min(len(words), _PHRASE_WORD_COUNT)))


def _iterate_ngrams(words: Sequence[str], size: int) -> Iterator[_Words]:
    return zip(*[islice(words, offset, None) for offset in range(size)], strict=False)


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield the strings and numbers in the JSON `value`, and the keys that do not look like field names."""
    pending_values = [value]
    while pending_values:
        item = pending_values.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list | tuple):
            pending_values += item
        elif isinstance(item, float) or (type(item) is int and item.bit_length() < 2048):
            yield str(item)
        elif isinstance(item, Mapping):
            pending_values += item.values()
            yield from (key for key in item if not (key.isidentifier() and key[0].islower()))


def _iterate_spellings(text: str) -> Iterator[_Spelling]:
    """Yield `text`, and then the result of each round of decoding its escapes."""
    offsets = [(index, index + 1) for index in range(len(text))]
    yield _Spelling(text, offsets)
    for _ in range(_MAX_DECODING_DEPTH):
        chunks, decoded_offsets, end = [], [], 0
        for match in _ESCAPE.finditer(text):
            decoded = _decode_escape(match)
            chunks += [text[end : match.start()], decoded]
            decoded_offsets += offsets[end : match.start()]
            end = match.end()
            decoded_offsets += [(offsets[match.start()][0], offsets[end - 1][1])] * len(decoded)
        if not chunks:
            return
        text, offsets = "".join([*chunks, text[end:]]), decoded_offsets + offsets[end:]
        yield _Spelling(text, offsets)


def _decode_escape(match: re.Match[str]) -> str:
    match match.lastgroup:
        case "bytes":
            data = bytes.fromhex(match[0].replace("%", "").replace("\\x", ""))
            try:
                return data.decode()
            except UnicodeDecodeError:
                return data.decode("latin-1")
        case "utf16":
            return bytes.fromhex(match[0].replace("\\u", "")).decode("utf-16-be", "replace")
        case "code_point":
            return chr(int(match["code_point"], 16))
        case "entity":
            return html.unescape(match[0])
        case _:
            return "\\" if match[0] == "\\\\" else " "


def _insert_markers(text: str, spellings: Sequence[_Spelling], index: _MatchIndex) -> str:
    """Replace the matches of `index` in `text`. Matches that overlap share one marker."""
    sources: list[PrivateValue | None] = [None] * len(text)
    for spelling in spellings:
        for start_index, end_index, source in index.iterate_matches(spelling):
            start = spelling.offsets[spelling.matches[start_index].start()][0]
            end = spelling.offsets[spelling.matches[end_index - 1].end() - 1][1]
            sources[start:end] = [source] * (end - start)
    chunks, previous_source = [], None
    for character, current_source in zip(text, sources, strict=True):
        if current_source is None:
            chunks.append(character)
        elif current_source is not previous_source:
            chunks.append(_format_marker(current_source))
        previous_source = current_source
    return "".join(chunks)


def _format_marker(source: PrivateValue) -> str:
    return f"<{source.kind} {mask_credentials(source.name)}>" if _is_label_name(source.name) else f"<{source.kind}>"
