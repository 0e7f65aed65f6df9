"""Validates an agent's final reply against its `output_schema`."""

import re
from typing import Any

lazy from pydantic import TypeAdapter, ValidationError

from adktrace.core.immutable import freeze
from adktrace.core.model import remove_non_finite_values
from adktrace.runtime.errors import OutputValidationError
from adktrace.runtime.step_errors import format_validation_messages
from adktrace.runtime.tools.results import to_json

_CODE_FENCE_PATTERN = re.compile(r"\A```\w*\s|```\Z")


class OutputSchema:
    """The JSON schema and validator of the type `annotation`."""

    def __init__(self, annotation: Any) -> None:
        if isinstance(annotation, dict):
            raise TypeError("output_schema must be a type, such as a pydantic model class, got a JSON schema dict.")
        self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
        self.json_schema = freeze(remove_non_finite_values(self._adapter.json_schema()))

    def parse_output(self, text: str) -> Any:
        """Validate the JSON in `text`, which may be in a Markdown code fence, or raise OutputValidationError."""
        try:
            return self._adapter.validate_json(_CODE_FENCE_PATTERN.sub("", text.strip()))
        except ValidationError as error:
            raise OutputValidationError(
                *format_validation_messages("The reply does not match output_schema", error)
            ) from error

    def serialize_output(self, output: Any) -> Any:
        """Convert the validated `output` to a frozen JSON value."""
        return to_json(self._adapter.dump_python(output, mode="json"))
