"""Marks up text that mixes right-to-left and left-to-right scripts, so that a browser shows it in reading order.

A browser takes the direction from the first letter. That is wrong for a Hebrew sentence that starts with a Latin id,
and for every string in JSON.
"""

import re
from collections.abc import Callable

from markupsafe import Markup, escape

_RTL_RANGES = "\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff"
_RTL_CHARACTER = re.compile(f"[{_RTL_RANGES}]")
_LTR_CHARACTER = rf"[^\W{_RTL_RANGES}]"
_LTR_PHRASE = re.compile(rf"[#$+]?{_LTR_CHARACTER}+(?:[-./:@#,=?&' ]{{1,3}}{_LTR_CHARACTER}+)*")
_LTR_WORD = re.compile(rf"(?<![\w@./-])[^\W\d_{_RTL_RANGES}]+(?![\w@/-]|\.\w)")
_RTL_WORD = re.compile(f"[{_RTL_RANGES}]+")
_RTL_PHRASE = re.compile(f"[{_RTL_RANGES}](?:.*[{_RTL_RANGES}])?")
_JSON_STRING = re.compile(r'"((?:[^"\\\n]|\\.)*+)"?')


def render_text(text: str) -> Markup:
    """Escape `text`, and give each of its lines the direction of most of its words."""
    if not _RTL_CHARACTER.search(text):
        return escape(text)
    return Markup().join(_isolate_line(line, "span") for line in text.splitlines(keepends=True))


def render_json(text: str) -> Markup:
    """Escape the JSON `text`, and give each string its own direction. Text without a string is rendered as prose."""
    if '"' not in text or not _RTL_CHARACTER.search(text):
        return render_text(text)
    return _replace_matches(text, _JSON_STRING, lambda string: _isolate_line(string, "bdi"), _isolate_rtl_phrase, 1)


def _isolate_line(line: str, tag: str) -> Markup:
    rtl_word_count = len(_RTL_WORD.findall(line))
    if rtl_word_count and rtl_word_count >= len(_LTR_WORD.findall(line)):
        return _wrap_text(tag, "rtl", _isolate_ltr_phrases(line))
    return _wrap_text(tag, "ltr", _replace_matches(line, _LTR_WORD, escape, _isolate_rtl_phrase))


def _isolate_rtl_phrase(text: str) -> Markup:
    return _replace_matches(text, _RTL_PHRASE, lambda phrase: _wrap_text("bdi", "rtl", _isolate_ltr_phrases(phrase)))


def _isolate_ltr_phrases(text: str) -> Markup:
    return _replace_matches(text, _LTR_PHRASE, lambda phrase: _wrap_text("bdi", "ltr", phrase))


def _wrap_text(tag: str, direction: str, content: str) -> Markup:
    return Markup('<{0} dir="{1}">{2}</{0}>').format(tag, direction, content)


def _replace_matches(
    text: str,
    pattern: re.Pattern[str],
    render_match: Callable[[str], Markup],
    render_remainder: Callable[[str], Markup] = escape,
    group: int = 0,
) -> Markup:
    """Render `group` of each match of `pattern` with `render_match`, and the other text with `render_remainder`."""
    parts, end = [], 0
    for match in pattern.finditer(text):
        parts += [render_remainder(text[end : match.start(group)]), render_match(match[group])]
        end = match.end(group)
    return Markup().join([*parts, render_remainder(text[end:])])
