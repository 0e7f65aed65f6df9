"""Tools that call Python functions."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from inspect import isasyncgenfunction, isawaitable, iscoroutinefunction
from typing import Any

lazy from pydantic import BaseModel, create_model

from adktrace.core.model import ToolDeclaration
from adktrace.core.permissions import Access
from adktrace.core.threads import run_in_thread
from adktrace.runtime.contexts import ToolContext, get_run
from adktrace.runtime.tools.arguments import build_model_schema, validate_with_model
from adktrace.runtime.tools.base import Tool
from adktrace.runtime.tools.signature import ToolSignature
from adktrace.runtime.validation import check_parameters

RequiredPermissions = Access | Sequence[Access] | Callable[[Any], Access | Sequence[Access]]

_TOOL_NAME_PATTERN = re.compile(r"[\w.:-]{1,64}", re.ASCII)


class AsyncAdapter:
    """Makes `function` awaitable: an async function runs on the event loop, and a sync function in a thread."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function) or isasyncgenfunction(function):
            raise TypeError(f"Expected a sync or async function that returns its result, got {function!r}.")
        self._function = function
        self._is_async = iscoroutinefunction(function) or iscoroutinefunction(type(function).__call__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Return an awaitable for the result of `function(*args, **kwargs)`."""
        if self._is_async:
            return self._function(*args, **kwargs)
        return self._call_in_thread(partial(self._function, *args, **kwargs))

    async def _call_in_thread(self, call: Callable[[], Any]) -> Any:
        result = await run_in_thread(call)
        return await result if isawaitable(result) else result


class _ValidatedTool:
    def __init__(
        self,
        declaration: ToolDeclaration,
        validate_args: Callable[[Mapping[str, Any]], Any],
        function: Callable[..., Any],
        permissions: RequiredPermissions,
        idempotent: bool,
    ) -> None:
        if not isinstance(idempotent, bool):
            raise TypeError(f"idempotent must be True or False, got {idempotent!r}.")
        if not _TOOL_NAME_PATTERN.fullmatch(declaration.name):
            raise ValueError(
                f"A tool name must be 1 to 64 ASCII letters, digits, _ or -, got {declaration.name!r}. "
                "Set a name with FunctionTool(function, name=...)."
            )
        self.declaration = declaration
        self.idempotent = idempotent
        self._validate_args = validate_args
        self._function = AsyncAdapter(function)
        if callable(permissions):
            check_parameters(f"The permissions function of the tool {declaration.name!r}", permissions, "args")
        self._permissions = permissions if callable(permissions) else _to_access_list(permissions)

    async def run(self, args: Mapping[str, Any], ctx: ToolContext) -> Any:
        """Validate the arguments, request the tool's permissions, and call the function.

        Args:
            args: The model's arguments.
            ctx: The context of the tool call.

        Returns:
            The function's return value.

        Raises:
            ValueError: `args` does not match the tool's schema.
            PermissionError: A required permission was denied.
        """
        validated_args, permissions = self._validate_args(args), self._permissions
        if permissions:
            for access in _to_access_list(permissions(validated_args)) if callable(permissions) else permissions:
                await get_run(ctx).require_permission(access, f"The tool {self.declaration.name} needs this")
        return await self._call_function(validated_args, ctx)

    def _call_function(self, args: Any, ctx: ToolContext) -> Any:
        return self._function(args, ctx)


def _to_access_list(permissions: Access | Iterable[Access]) -> list[Access]:
    accesses = list(permissions) if isinstance(permissions, Iterable) else [permissions]
    for access in accesses:
        if not isinstance(access, Access):
            raise TypeError(
                "permissions must be a list of FileAccess, WebAccess and ToolAccess, or [] for none, "
                f"got {type(access).__name__}."
            )
    return accesses


class FunctionTool(_ValidatedTool):
    """A tool that calls a function. `tools=[function]` creates one with the default options.

    Args:
        function: A sync or async function. Its annotations and docstring define the schema.
        name: The tool name. Defaults to the function's name.
        description: The description for the model. Defaults to the function's docstring.
        permissions: The accesses to request before each call, or a function that computes them from the dict of
            validated arguments.
        idempotent: Whether a resumed turn may repeat a call that was running when the turn was interrupted.

    Attributes:
        declaration: The name, description and parameter schema that the model receives.
        idempotent: The value of `idempotent`.

    Raises:
        TypeError: A parameter type cannot be represented as JSON, or `permissions` is invalid.
        ValueError: The tool name is invalid.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        name: str | None = None,
        description: str | None = None,
        permissions: RequiredPermissions = (),
        idempotent: bool = False,
    ) -> None:
        signature = self._signature = ToolSignature(function)
        declaration = ToolDeclaration(
            name or signature.name, description or signature.description, signature.arguments.build_schema()
        )
        super().__init__(declaration, signature.arguments.validate_values, function, permissions, idempotent)

    def _call_function(self, args: Any, ctx: ToolContext) -> Any:
        positional_args, keyword_args = self._signature.bind_arguments(args, ctx)
        return self._function(*positional_args, **keyword_args)


def create_tool[Args: BaseModel](
    name: str,
    description: str = "",
    schema: type[Args] | None = None,
    fn: Callable[[Args, ToolContext], Any] | None = None,
    permissions: RequiredPermissions | None = None,
    *,
    idempotent: bool = False,
) -> Tool:
    """Create a tool whose arguments are a pydantic model.

    Args:
        name: The tool name.
        description: The description for the model.
        schema: The pydantic model class of the arguments, or None for no arguments.
        fn: A sync or async function `(args, ctx)`, where `args` is a validated instance of `schema`. Required.
        permissions: The accesses to request before each call, or a function that computes them from `args`.
        idempotent: Whether a resumed turn may repeat a call that was running when the turn was interrupted.

    Returns:
        A tool for the `tools` option of an LlmAgent.

    Raises:
        TypeError: `fn`, `schema` or `permissions` is invalid.
        ValueError: `name` is invalid.
    """
    model = create_model("NoArguments") if schema is None else schema
    if fn is None:
        raise TypeError(f"The tool {name!r} requires fn=function.")
    if not (isinstance(model, type) and issubclass(model, BaseModel)):
        raise TypeError(f"schema of the tool {name!r} must be a pydantic model class, got {model!r}.")
    check_parameters(f"fn of the tool {name!r}", fn, "args", "ctx")
    declaration = ToolDeclaration(name, description, build_model_schema(model))
    return _ValidatedTool(declaration, partial(validate_with_model, model), fn, permissions or (), idempotent)
