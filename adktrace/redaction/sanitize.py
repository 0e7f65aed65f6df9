"""Masking, truncation and UTF-8 sanitization of the strings that monitors export."""

import re
from hashlib import sha256

from adktrace.core.steps import StepError, get_private_values
from adktrace.core.text import replace_surrogates
from adktrace.redaction.binary import remove_binary
from adktrace.redaction.credentials import TRUNCATION_MARKER, mask_and_truncate
from adktrace.redaction.private_values import ValueIndexCache, replace_private_values
from adktrace.redaction.sensitive_keys import MASK, is_secret
from adktrace.semconv.values import MAX_TEXT_LENGTH

MAX_MESSAGE_LENGTH = 500
MAX_STACK_LENGTH = 8000
_MAX_CACHED_NAMES = 4096

# The pattern is anchored at word starts and never backtracks, so matching takes linear time.
_URL_QUERY = re.compile(r"""(?<![^\s"'?#])((?>[^\s"'?#]*?(?<![^\s"'?#(<=:])/)[^\s"'?#]*+)[?#][^\s"']++""")
_QUERY_PARAMETERS = re.compile(r"""\?[\w.%\[\]-]{1,100}+=(?:[^\s"']|'(?=\w))*+""")
_MESSAGE_SECTION = re.compile(r"(?s)(\w*(?:Error|Exception|Group): |)(.*?)(\n\nThat led to:\n\n|\n|)\Z")
"""Splits the text between two lists of frames into an exception type, its message and a separator."""
_FRAMES = re.compile(r"""(?m)((?:^(?:Traceback \(most recent call last\):|  File ".*", line \d+, in .*)\n)+)""")


def sanitize_text(text: str, limit: int) -> str:
    """Mask `text`, truncate it to `limit` characters and replace lone surrogates, which would fail the export."""
    return replace_surrogates(mask_and_truncate(text, limit))


class _SanitizedNameCache(dict[object, str]):
    """A bounded cache of sanitized names. A cache hit runs no Python code."""

    def __missing__(self, name: object) -> str:
        sanitized = sanitize_text(str(name), MAX_TEXT_LENGTH)
        if type(name) is str and len(name) <= MAX_TEXT_LENGTH:
            if len(self) >= _MAX_CACHED_NAMES:
                self.clear()
            self[name] = sanitized
        return sanitized


sanitize_name = _SanitizedNameCache().__getitem__


def sanitize_id(text: str) -> str:
    """Sanitize the id `text`, and append a digest if that changes it.

    Without the digest, two ids could collide, and one user's turns would be attributed to another.
    """
    sanitized = sanitize_name(text)
    if sanitized == text:
        return text
    digest = sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{sanitized[: MAX_TEXT_LENGTH - 13]}~{digest}"


def sanitize_label(key: str, value: str) -> str:
    """Sanitize the `value` of a label, or mask all of it if `key` names a credential."""
    return MASK if is_secret(key, value) else sanitize_name(value)


def remove_url_queries(text: str) -> str:
    """Remove the query and fragment of each URL in `text`."""
    return _URL_QUERY.sub(r"\1", _QUERY_PARAMETERS.sub("", text)) if "?" in text or "#" in text else text


def sanitize_error(error: StepError, with_content: bool, cache: ValueIndexCache | None = None) -> tuple[str, str]:
    """Return the sanitized message and stack trace of `error`, including the messages of chained exceptions.

    Unless `with_content` is True, messages are truncated to `MAX_MESSAGE_LENGTH`, and URL queries and the error's
    private values are removed.
    """
    sections = _FRAMES.split(error.stack)
    message_matches = [_MESSAGE_SECTION.match(section) for section in sections[::2]]
    section_parts = [match.groups() for match in message_matches if match]
    messages = [error.message, *[message for _, message, _ in section_parts]]
    if with_content:
        messages = [remove_binary(sanitize_text(message, MAX_STACK_LENGTH)) for message in messages]
    else:
        # Masking is first because it depends on the surrounding words. Truncation is last, so that it splits no value.
        messages = [remove_url_queries(remove_binary(sanitize_text(text, 2 * MAX_MESSAGE_LENGTH))) for text in messages]
        if private_values := get_private_values(error):
            messages = replace_private_values(messages, private_values, cache)
        messages = [_truncate_message(message) for message in messages]
    sections[1::2] = [sanitize_text(frames, 4 * MAX_STACK_LENGTH) for frames in sections[1::2]]
    sections[::2] = [
        sanitize_name(type_prefix) + message + (separator or ("\n" if message else ""))
        for (type_prefix, _, separator), message in zip(section_parts, messages[1:], strict=True)
    ]
    stack = "".join(sections)
    return messages[0], stack if len(stack) <= MAX_STACK_LENGTH else TRUNCATION_MARKER + stack[1 - MAX_STACK_LENGTH :]


def _truncate_message(text: str) -> str:
    return text if len(text) <= MAX_MESSAGE_LENGTH else text[: MAX_MESSAGE_LENGTH - 1] + TRUNCATION_MARKER
