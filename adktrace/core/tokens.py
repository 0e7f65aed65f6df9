"""The sidecar's bearer tokens: their scopes, their variables and their files."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Self

from adktrace.core.text import read_text_file, strip_quotes

logger = logging.getLogger(__name__)


class TokenScope(Enum):
    """What a token allows. The value is the token's environment variable."""

    FULL = "ADKTRACE_TOKEN"
    INGEST = "ADKTRACE_INGEST_TOKEN"
    READ = "ADKTRACE_READ_TOKEN"
    METRICS = "ADKTRACE_METRICS_TOKEN"

    @property
    def accepted_scopes(self) -> tuple[TokenScope, ...]:
        """The scopes whose tokens allow a request that requires this scope, narrowest first."""
        if self is TokenScope.METRICS:
            return self, TokenScope.READ, TokenScope.FULL
        return (self,) if self is TokenScope.FULL else (self, TokenScope.FULL)

    def format_variables(self) -> str:
        """Return the variables of `accepted_scopes`, for an error message."""
        return " or ".join(scope.value for scope in reversed(self.accepted_scopes))


@dataclass(slots=True, unsafe_hash=True)
class Token:
    """A token. `source` is its constant value, or the path of the regular file that holds its current value."""

    source: str | Path = field(repr=False)
    _value: str = field(repr=False, compare=False)
    _is_file_invalid: bool = field(default=False, repr=False, compare=False)

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Return the constant token `text`. Raise ValueError if it is not valid in an HTTP header."""
        return cls(text, _validate_token(text))

    @classmethod
    def from_file(cls, path_text: str) -> Self:
        """Return the token in the file at `path_text`. A pipe is read once. Raise ValueError if there is no token."""
        # Path.expanduser raises RuntimeError for an unknown user.
        path = Path(os.path.expanduser(path_text)).absolute()  # noqa: PTH111
        value = _read_token_file(path)
        return cls(path if path.is_file() else value, value)

    @property
    def is_replaceable(self) -> bool:
        """Whether the value can change while the process runs."""
        return isinstance(self.source, Path)

    def read_value(self) -> str:
        """Return the current value. While the file is missing or invalid, as during a rewrite, it is the last one."""
        if isinstance(self.source, Path):
            try:
                self._value, self._is_file_invalid = _read_token_file(self.source), False
            except ValueError as error:
                if not self._is_file_invalid:
                    logger.warning("Cannot use %s, so its previous token stays in use. %s", self.source, error)
                self._is_file_invalid = True
        return self._value


type Tokens = Mapping[TokenScope, Token]


def load_token(scope: TokenScope) -> Token | None:
    """Return the token in the variable of `scope`, or in its `_FILE` form, which takes precedence.

    Raises:
        ValueError: The value is invalid. The message names the variable.
    """
    for name, parse in ((f"{scope.value}_FILE", Token.from_file), (scope.value, Token.from_text)):
        if text := strip_quotes(os.environ.get(name, "")):
            try:
                return parse(text)
            except ValueError as error:
                raise ValueError(f"Cannot use {name}. {error}") from None
    return None


def select_scope(tokens: Tokens, required_scope: TokenScope) -> TokenScope | None:
    """Return the narrowest scope in `tokens` that allows `required_scope`, or None."""
    return next((scope for scope in required_scope.accepted_scopes if scope in tokens), None)


def _read_token_file(path: Path) -> str:
    try:
        return _validate_token(strip_quotes(read_text_file(path)))
    except OSError as error:
        raise ValueError(f"The file is not readable: {error.strerror}.") from None


def _validate_token(text: str) -> str:
    if not re.fullmatch("[ -~]+", text):
        raise ValueError("The token must be one line of printable ASCII characters.")
    return text
