"""Builds the JSON schema of a tool's arguments, and validates the values that the model sends."""

from collections.abc import Mapping
from functools import cached_property
from inspect import Parameter
from typing import Annotated, Any, NamedTuple

lazy from pydantic import BaseModel, ConfigDict, Field, PydanticSchemaGenerationError, create_model

from adktrace.core.immutable import thaw
from adktrace.runtime.errors import InvalidArgumentsError
from adktrace.runtime.step_errors import format_validation_messages

_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def build_model_schema(model: type[BaseModel]) -> dict[str, Any]:
    """Return the JSON schema of `model` without its generated titles."""
    schema = model.model_json_schema()
    for subschema in (schema, *schema.get("properties", {}).values()):
        subschema.pop("title", None)
    return schema


def validate_with_model[Args: BaseModel](model: type[Args], args: Mapping[str, Any]) -> Args:
    """Return `args` as an instance of `model`, or raise InvalidArgumentsError."""
    try:
        return model.model_validate(thaw(args))
    except ValueError as error:
        raise InvalidArgumentsError(*format_validation_messages("The arguments are invalid", error)) from error


class Argument(NamedTuple):
    """One function parameter that the model supplies."""

    annotation: Any
    default: Any
    description: str | None

    @property
    def required(self) -> bool:
        """Whether the parameter has no default."""
        return self.default is Parameter.empty

    @property
    def is_primitive(self) -> bool:
        """Whether the type is str, int, float or bool, and any default has exactly that type."""
        is_scalar = type(self.annotation) is type and self.annotation in _JSON_TYPES
        return is_scalar and (self.required or type(self.default) is self.annotation)


class Arguments:
    """The arguments of the tool `tool_name`. `accepts_extra` permits names that are not in `by_name`.

    Importing pydantic dominates a program's startup time, so primitive arguments with values of the exact type take
    a fast path that does not use it.
    """

    def __init__(self, tool_name: str, by_name: Mapping[str, Argument], accepts_extra: bool) -> None:
        self._tool_name = tool_name
        self._by_name = by_name
        self._accepts_extra = accepts_extra
        self._has_fast_path = not accepts_extra and all(argument.is_primitive for argument in by_name.values())
        self._defaults = {name: argument.default for name, argument in by_name.items()}

    def build_schema(self) -> dict[str, Any]:
        """Return the JSON schema that the model receives."""
        if not self._has_fast_path:
            return build_model_schema(self._pydantic_model)
        properties = {
            name: ({} if argument.required else {"default": argument.default})
            | ({"description": argument.description} if argument.description else {})
            | {"type": _JSON_TYPES[argument.annotation]}
            for name, argument in self._by_name.items()
        }
        required = [name for name, argument in self._by_name.items() if argument.required]
        schema = {"additionalProperties": False, "properties": properties, "required": required, "type": "object"}
        return {key: value for key, value in schema.items() if value != []}

    def validate_values(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """Return `args` converted to the parameter types and with defaults, or raise InvalidArgumentsError."""
        if self._has_fast_path:
            values = {**self._defaults, **args}
            if len(values) == len(self._by_name) and all(
                type(values[name]) is argument.annotation for name, argument in self._by_name.items()
            ):
                return values
        if None in args.values():
            # With `city: str = None` the schema has a default of null, so the model may send null.
            nullable_names = [name for name, default in self._defaults.items() if default is None]
            args = {name: item for name, item in args.items() if item is not None or name not in nullable_names}
        instance = validate_with_model(self._pydantic_model, args)
        return (instance.__pydantic_extra__ or {}) | {
            name: instance.__dict__[f"field_{index}"] for index, name in enumerate(self._by_name)
        }

    @cached_property
    def _pydantic_model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {}
        for index, (name, argument) in enumerate(self._by_name.items()):
            metadata = [Field(description=argument.description)] if argument.description else []
            annotation: Any = Annotated[argument.annotation, *metadata, Field(alias=name)]
            # Fields have generated names, because a parameter may be named `json`, `_id` or `model_config`.
            fields[f"field_{index}"] = (annotation, ... if argument.required else argument.default)
        config = ConfigDict(extra="allow" if self._accepts_extra else "forbid")
        try:
            model: type[BaseModel] = create_model(self._tool_name, __config__=config, **fields)
        except PydanticSchemaGenerationError as error:
            raise TypeError(
                f"The tool {self._tool_name} has a parameter that a model cannot send as JSON. Annotate the context as "
                "ToolContext, and bind objects of your own with functools.partial."
            ) from error
        return model
