"""Identifies a token count by the words of its name, whatever their order, case and separators."""

import re
from functools import lru_cache

_WORD = re.compile(r"\d+[a-z]?|[A-Z]?[a-z]+|[A-Z]+")
# The synonyms of each word. Those of the empty string do not affect the meaning of a name.
_SYNONYMS = {
    "": "token tokens count detail details ephemeral content hit read flex priority requests",
    "input": "prompt",
    "output": "completion candidates response",
    "cache": "cached",
    "write": "creation",
    "reasoning": "thoughts thinking",
    "search": "searches",
}
_CANONICAL_WORDS = {synonym: word for word, text in _SYNONYMS.items() for synonym in text.split()}
# The combinations of words that name each count. A name with any other word, such as "text" or "miss", names none.
_PHRASES = {
    "input_tokens": "input",
    "output_tokens": "output",
    "total_tokens": "total",
    "cache_read_tokens": "cache, input cache",
    "cache_write_tokens": "cache write, input cache write",
    "cache_write_1h_tokens": "input 1h, cache write 1h, input cache write 1h",
    "reasoning_tokens": "reasoning, output reasoning",
    "input_audio_tokens": "input audio",
    "output_audio_tokens": "output audio",
    "cache_audio_read_tokens": "cache audio, input cache audio",
    "input_image_tokens": "input image",
    "output_image_tokens": "output image",
    "cache_image_read_tokens": "cache image, input cache image",
    "input_video_tokens": "input video",
    "output_video_tokens": "output video",
    "web_searches": "web search, server tool use web search",
}
_COUNTS_BY_WORDS = {frozenset(phrase.split()): count for count, text in _PHRASES.items() for phrase in text.split(",")}


@lru_cache(maxsize=4096)
def identify_count(name: str) -> str | None:
    """Return the count that `name` denotes, such as "cache_read_tokens" for "cachedPromptTokens", or None."""
    words = {_CANONICAL_WORDS.get(word, word) for word in map(str.lower, _WORD.findall(name))}
    return "input_tokens" if name == "tokens" else _COUNTS_BY_WORDS.get(frozenset(words - {""}))
