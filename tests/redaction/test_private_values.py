"""Replacement of known values in error text."""

import html
import itertools
import json
import random
from urllib.parse import quote, quote_plus

import pytest

from adktrace.core.steps import PrivateValue
from adktrace.redaction.private_values import replace_private_values

ENCODERS = {
    "plain": str,
    "upper case": str.upper,
    "repr": repr,
    "ascii": ascii,
    "bytes": lambda text: repr(text.encode()),
    "JSON": json.dumps,
    "JSON in repr": lambda text: repr(json.dumps(text)),
    "URL": quote,
    "form": quote_plus,
    "URL twice": lambda text: quote(quote(text)),
    "HTML": html.escape,
}


def replace_argument(text, value):
    return replace_private_values([text], [PrivateValue("argument", "x", value)])[0]


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
def test_every_encoding_of_random_values_is_replaced(encode):
    rng = random.Random(1)
    words = ["Zoë", "qux", "Ørsted", "東京", "Москва", "w7731", "\U00020bb7yz"]
    separators = [" ", "\n", "\t", ".", "/", "'", '"', "\\", " & ", "@", "_", " 😀 "]
    for _ in range(50):
        value = "".join(rng.choice(words) + rng.choice(separators) for _ in range(rng.randrange(4))) + rng.choice(words)
        result = replace_argument(f"Cannot find {encode(value)} here", value)
        assert result.replace("b'", "").replace('b"', "").translate(dict.fromkeys(b"'\"")) == (
            "Cannot find <argument x> here"
        ), value


@pytest.mark.parametrize(
    ("text", "value", "expected"),
    [
        ("No patient named Bob", "Bob", "No patient named <argument x>"),
        ("No order 10442", 10442, "No order <argument x>"),
        ("No price 12.5", {"items": [{"price": 12.5}]}, "No price <argument x>"),
        ("No entry for Ada", {"Ada": 1}, "No entry for <argument x>"),
        ("7", 7, "<argument x>"),
        ("No country 'fr'", "FR", "No country '<argument x>'"),
        ("No table tenant_acmecorporation2", "acmecorporation", "No table tenant_<argument x>"),
        ("找不到张伟的记录", "张伟", "找不到<argument x>的记录"),
        ("No key 'Doe'", "Look up Jane Doe", "No key '<argument x>'"),
        ("Jane Doe is absent", "Look up Jane Doe", "<argument x> is absent"),
        ("Cannot open scan.pdf", "/home/jane/scan.pdf", "Cannot open <argument x>"),
        ("Too long: my test came back...", "my test came back positive", "Too long: <argument x>..."),
    ],
)
def test_value_or_specific_part_is_replaced(text, value, expected):
    assert replace_argument(text, value) == expected


@pytest.mark.parametrize(
    "value", ["", "a", "no", "or", "rect", 2, True, None, "?", {"file": 1}, "Is there no file in the directory?"]
)
def test_short_values_and_common_words_leave_the_text_intact(value):
    text = "[Errno 2] No such file or directory: True, None"
    assert replace_argument(text, value) == text


def test_marker_omits_a_name_that_is_not_an_identifier():
    assert replace_private_values(["No Paris"], [PrivateValue("state", "jane@example.com", "Paris")]) == ["No <state>"]


@pytest.mark.parametrize(
    ("kind", "text", "value", "expected"),
    [
        ("argument", "no such city springfield, retry", "Springfield Illinois", "no such city <argument>, retry"),
        ("argument", "No file /srv/herpes/a.txt", "herpes test results", "No file /srv/<argument>/a.txt"),
        ("message", "no such city lyon", "weather in lyon please", "no such city <message>"),
        ("message", "user okafor is absent", "I am Okafor, hello", "user <message> is absent"),
        ("state", "OKAFOR is absent", ["ngozi okafor"], "<state> is absent"),
        ("message", "weather service unavailable", "the weather service in Lyon", "weather service unavailable"),
        ("state", "red green blue failed", ["light red", "green blue"], "red <state> failed"),
    ],
)
def test_single_word_is_replaced_if_it_is_probably_content(kind, text, value, expected):
    assert replace_private_values([text], [PrivateValue(kind, "", value)]) == [expected]


def test_long_excerpt_of_a_value_is_replaced():
    words = ["".join(letters) for letters in itertools.permutations("qxzj")] * 2
    random.Random(1).shuffle(words)
    text, value = f"Rejected {' '.join(words[1:-1])} here", PrivateValue("state", "", " ".join(words))
    assert replace_private_values([text], [value]) == ["Rejected <state> here"]
