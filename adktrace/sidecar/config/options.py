"""Settings models in which one field defines a flag, an environment variable, a parser and a default."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, SettingsConfigDict

from adktrace.core.text import strip_quotes
from adktrace.sidecar.errors import StartupError

_VARIABLE_PREFIX = "ADKTRACE_"
_MAX_QUOTED_LENGTH = 200


@dataclass(frozen=True, slots=True)
class Option:
    """The text form of one setting. `define_option` describes the attributes."""

    parse: Callable[[str], Any]
    metavar: str | None
    help: str
    separator: str | None
    is_secret: bool
    has_flag: bool

    def parse_texts(self, texts: Sequence[str]) -> Any:
        """Parse the `texts` of a flag or variable into a value, or into a tuple if the option has a `separator`.

        Raises:
            PydanticUseDefault: If every text is blank.
            ValueError: If a text is invalid.
        """
        items = [strip_quotes(text) for text in texts]
        if self.separator:
            items = [part.strip() for item in items for part in re.split(self.separator, item)]
        values = [self._parse_item(item) for item in items if item]
        if not values:
            raise PydanticUseDefault
        return tuple(dict.fromkeys(values)) if self.separator else values[-1]

    def _parse_item(self, text: str) -> Any:
        try:
            return self.parse(text)
        except ValueError as error:
            # Text with an "@" may be a URL that contains a password.
            raise _InvalidTextError(str(error), None if self.is_secret or "@" in text else text) from None


class _InvalidTextError(ValueError):
    """A parser rejected `text`, which is None if it must not appear in a message."""

    def __init__(self, message: str, text: str | None) -> None:
        super().__init__(message)
        self.text = text


def define_option(
    parse: Callable[[str], Any],
    metavar: str | None,
    help: str,
    *,
    default: str | None = None,
    separator: str | None = None,
    is_secret: bool = False,
    has_flag: bool = True,
) -> Any:
    """Create a field of an `OptionSettings` model.

    Args:
        parse: Converts one text to a value. It raises ValueError with a sentence that names the expected format.
        metavar: The placeholder for the value in `--help`. None defines a boolean flag that defaults to False.
        help: The description in `--help`, to which `default` is appended.
        default: The default, written as a user would write it. It is passed to `parse`.
        separator: For a repeatable option, the regular expression between items. The value is then a tuple.
        is_secret: Whether to omit the value from `repr` and from error messages.
        has_flag: False for a setting that only an environment variable can set.
    """
    empty_value = () if separator else None if metavar else False
    field: Any = Field(empty_value if default is None else default, repr=not is_secret)
    help = help if default is None else f"{help} Default: {default}."
    field.metadata.append(Option(parse, metavar, help, separator, is_secret, has_flag))
    return field


def format_flag(field_name: str) -> str:
    """Return the flag of `field_name`, such as `--max-disk` for `max_disk`."""
    return f"--{field_name.replace('_', '-')}"


def format_variable(field_name: str) -> str:
    """Return the environment variable of `field_name`, such as `ADKTRACE_MAX_DISK` for `max_disk`."""
    return f"{_VARIABLE_PREFIX}{field_name.upper()}"


class OptionSettings(BaseSettings):
    """The base of settings whose fields are created by `define_option`."""

    model_config = SettingsConfigDict(
        env_prefix=_VARIABLE_PREFIX, enable_decoding=False, frozen=True, hide_input_in_errors=True, defer_build=True
    )

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Read the settings from `flags`, keyed by field name, and from the environment.

        A flag takes precedence over its variable, unless its value is None, False or empty.

        Raises:
            StartupError: If a value is invalid. The message names its flag or variable.
        """
        flags = {name: value for name, value in flags.items() if value}
        try:
            return cls(**flags)
        except ValidationError as validation_error:
            details = validation_error.errors()[0]
            name, error = str(details["loc"][0]), details.get("ctx", {}).get("error", details["msg"])
        source = format_flag(name) if name in flags else format_variable(name)
        if isinstance(error, _InvalidTextError) and error.text is not None:
            source += f" {error.text[:_MAX_QUOTED_LENGTH]!r}"
        raise StartupError(f"Cannot use {source}. {error}")

    @classmethod
    def get_option(cls, field_name: str) -> Option:
        """Return the `Option` of the field `field_name`."""
        return next(item for item in cls.model_fields[field_name].metadata if isinstance(item, Option))

    @field_validator("*", mode="before")
    @classmethod
    def _parse_text(cls, value: Any, info: ValidationInfo) -> Any:
        """Parse a text, or the texts of a repeated flag. Any other `value` must already have the field's type."""
        texts = value if isinstance(value, list | tuple) else [value]
        if texts and all(isinstance(text, str) for text in texts):
            return cls.get_option(str(info.field_name)).parse_texts(texts)
        return value
