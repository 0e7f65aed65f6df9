"""Derives a tool's name, description and arguments from a function's signature and docstring."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args, get_type_hints

lazy from docstring_parser import parse as parse_docstring

from adktrace.runtime.contexts import CallbackContext, get_run
from adktrace.runtime.tools.arguments import Argument, Arguments

_CONTEXT_PARAMETER_NAMES = ("ctx", "tool_context")
_CONTEXT_TYPE_PATTERN = re.compile(r"\b(?:Tool|Callback|Readonly)Context\b")


class ToolSignature:
    """The parameters of `function`, separated into model arguments and context parameters.

    Attributes:
        name: The name of the function.
        description: The docstring without its parameter section.
        arguments: The parameters that the model supplies.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        unwrapped = _unwrap_partial(function)
        definition = unwrapped if hasattr(unwrapped, "__name__") else type(unwrapped)
        self.name: str = definition.__name__
        docstring = parse_docstring(inspect.getdoc(definition) or "")
        self.description = (docstring.description or "").strip()
        descriptions = {parameter.arg_name: parameter.description for parameter in docstring.params}
        bound_keywords = function.keywords if isinstance(function, partial) else {}

        self._is_readonly_by_context_name: dict[str, bool] = {}
        self._positional_only_names: list[str] = []
        arguments: dict[str, Argument] = {}
        accepts_extra = False
        for name, parameter in inspect.signature(function).parameters.items():
            accepts_extra |= parameter.kind is parameter.VAR_KEYWORD
            if name in bound_keywords or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            if parameter.kind is parameter.POSITIONAL_ONLY:
                self._positional_only_names.append(name)
            if _is_context_parameter(parameter):
                self._is_readonly_by_context_name[name] = "ReadonlyContext" in str(parameter.annotation)
                continue
            annotation = _resolve_annotation(parameter, unwrapped, self.name)
            arguments[name] = Argument(annotation, parameter.default, descriptions.get(name))
        self.arguments = Arguments(self.name, arguments, accepts_extra)

    def bind_arguments(self, values: dict[str, Any], ctx: CallbackContext) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments for a call with the validated `values` and `ctx`."""
        keywords = dict(values)
        for name, is_readonly in self._is_readonly_by_context_name.items():
            keywords[name] = get_run(ctx).get_readonly_context() if is_readonly else ctx
        return [keywords.pop(name) for name in self._positional_only_names], keywords


def _unwrap_partial(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def _is_context_parameter(parameter: inspect.Parameter) -> bool:
    annotation = parameter.annotation
    if annotation in (parameter.empty, Any, "Any"):
        return parameter.name in _CONTEXT_PARAMETER_NAMES
    # Match by name, because the annotation may be a string whose import is under TYPE_CHECKING.
    names = [
        member if isinstance(member, str) else getattr(member, "__name__", "")
        for member in (annotation, *get_args(annotation))
    ]
    return any(_CONTEXT_TYPE_PATTERN.search(name) for name in names)


def _resolve_annotation(parameter: inspect.Parameter, function: Any, tool_name: str) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    source = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    namespace: Any = SimpleNamespace(__annotations__={"value": parameter.annotation})
    try:
        return get_type_hints(namespace, getattr(source, "__globals__", {}), include_extras=True)["value"]
    except NameError as error:
        raise TypeError(
            f"The type of {parameter.name!r} in the tool {tool_name} cannot be resolved: {error}. "
            "Define or import it at the top level of the tool's module."
        ) from error
