"""Glob patterns over sequences of names, such as a path's segments or a host's labels."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Sequence

GLOBSTAR = "**"


def fold_case(text: str) -> str:
    """Normalize `text` so that names which a case-insensitive file system or server equates compare equal."""
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


def has_wildcard(text: str) -> bool:
    """Return whether `text` contains a glob metacharacter."""
    return "*" in text or "?" in text or "[" in text


def reject_unsupported_syntax(pattern: str) -> None:
    """Raise ValueError if `pattern` is a regular expression, a negation or a list.

    As a glob it would match nothing, so a deny rule would silently have no effect.
    """
    if re.search(r"^\^|[*)]\$$|\\[.dw]|\.\+", pattern):
        raise ValueError("Regular expressions are not supported. Write a glob, in which * matches any text.")
    if pattern.startswith("!"):
        raise ValueError("A pattern cannot be negated with !. Use separate allow and deny rules.")
    if re.search(r"\{[^{}]*,[^{}]*\}", pattern):
        raise ValueError("Brace expansion is not supported. Write one rule for each alternative.")
    if re.search(r"[,;|]\s*(?:[*~]|\.\w|\w+://)|[,|]\s*/|[\r\n]", pattern):
        raise ValueError("A list of patterns is not supported. Write one rule for each pattern.")


def compile_name_pattern(pattern: str) -> Callable[[str], object]:
    """Return a predicate that matches a single name against the glob `pattern`."""
    # fnmatch emits atomic groups, so repeated wildcards cannot cause exponential backtracking. The pattern also
    # matches itself literally, for directory names such as [id].
    translated = fnmatch.translate(re.sub(r"(?<!\[)\[\^", "[!", pattern))
    return re.compile(rf"{re.escape(pattern)}\Z|{translated}").match


class Glob:
    """A sequence of `patterns`, in which `**` matches any number of names and other wildcards match within one.

    If `broad` is true, the glob is case-insensitive and also matches every descendant of a match.
    """

    def __init__(self, patterns: Sequence[str], *, broad: bool) -> None:
        for pattern in patterns:
            if GLOBSTAR in pattern and pattern != GLOBSTAR:
                raise ValueError("** must be a complete path segment, as in a/**/*.txt. Within a segment, use *.")
        if broad:
            patterns = [*map(fold_case, patterns), GLOBSTAR]
        self._broad = broad
        self._matchers = [None if pattern == GLOBSTAR else compile_name_pattern(pattern) for pattern in patterns]

    def is_match(self, names: Sequence[str]) -> bool:
        """Return whether the patterns match the complete sequence `names`."""
        if self._broad:
            names = [fold_case(name) for name in names]
        # Each number of names that the preceding patterns can consume, ascending. The cost is O(patterns * names).
        match_lengths: Sequence[int] = (0,)
        for matcher in self._matchers:
            if matcher is None:
                match_lengths = range(match_lengths[0], len(names) + 1)
            else:
                match_lengths = [count + 1 for count in match_lengths if count < len(names) and matcher(names[count])]
                if not match_lengths:
                    return False
        return match_lengths[-1] == len(names)
