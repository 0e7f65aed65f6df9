"""Registration of agent callbacks and plugins, and conversion of the values that they return."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from adktrace.core.content import Content, Part
from adktrace.core.model import ModelResponse
from adktrace.runtime.validation import check_parameters

Callback = Callable[..., Any]
CallbackOption = Callback | Sequence[Callback] | None
Callbacks = Mapping[str, tuple[Callback, ...]]
"""Functions by callback point, such as "before_model". A point without functions is omitted."""

CALLBACK_PARAMETERS = {
    "before_agent": ("ctx",),
    "after_agent": ("ctx",),
    "before_model": ("ctx", "request"),
    "after_model": ("ctx", "response"),
    "before_tool": ("ctx", "call"),
    "after_tool": ("ctx", "call", "result"),
    "on_model_error": ("ctx", "request", "error"),
    "on_tool_error": ("ctx", "call", "error"),
}
"""The parameter names of each callback point."""
CALLBACK_OPTIONS = tuple(f"{point}_callback" for point in CALLBACK_PARAMETERS)


class Plugin:
    """Base class for callbacks that apply to every agent of a runner, before the agent's own callbacks.

    Define any of these methods, sync or async. The first callback that returns a value other than None determines
    the result, and later callbacks are skipped.

        before_agent_callback(ctx)             after_agent_callback(ctx)
        before_model_callback(ctx, request)    after_model_callback(ctx, response)
        before_tool_callback(ctx, call)        after_tool_callback(ctx, call, result)
        on_model_error_callback(ctx, request, error)
        on_tool_error_callback(ctx, call, error)
    """


def collect_callbacks(**options: CallbackOption) -> Callbacks:
    """Validate and normalize `options`, whose keys are callback points."""
    callbacks = {}
    for point, option in options.items():
        functions = tuple(option) if isinstance(option, list | tuple) else () if option is None else (option,)
        if not all(map(callable, functions)):
            raise TypeError(f"{point}_callback must be a function or a list of functions, got {option!r}.")
        for function in functions:
            check_parameters(f"{point}_callback", function, *CALLBACK_PARAMETERS[point])
        if functions:
            callbacks[point] = functions
    return callbacks


def collect_plugin_callbacks(plugins: Sequence[Plugin]) -> Callbacks:
    """Validate `plugins` and return their callback methods."""
    valid_names = list(CALLBACK_OPTIONS)
    for plugin in plugins:
        names = [name for name in dir(plugin) if name.endswith("_callback") and not name.startswith("_")]
        if isinstance(plugin, type) or not names or not set(names) <= set(valid_names):
            raise TypeError(
                f"A plugin must be an instance that defines one or more of {valid_names}, got {plugin!r} with {names}."
            )
    return collect_callbacks(
        **{
            point: [getattr(plugin, name) for plugin in plugins if hasattr(plugin, name)]
            for point, name in zip(CALLBACK_PARAMETERS, valid_names, strict=True)
        }
    )


def merge_callbacks(first: Callbacks, second: Callbacks) -> Callbacks:
    """Return, for each point, the functions of `first` followed by those of `second`."""
    if not (first and second):
        return first or second
    return {point: first.get(point, ()) + second.get(point, ()) for point in {*first, *second}}


def to_reply(value: Any) -> Content:
    """Convert a str, Part, Content or ModelResponse to a Content with the role "model"."""
    if isinstance(value, ModelResponse):
        value = value.content
    if isinstance(value, Content):
        return value if value.role == "model" else Content("model", value.parts)
    if isinstance(value, str | Part):
        return Content("model", (Part(value) if isinstance(value, str) else value,))
    raise TypeError(f"A reply must be a str, Part, Content or ModelResponse, got {type(value).__name__}.")


def to_model_response(value: Any) -> ModelResponse:
    """Convert any value that `to_reply` accepts to a ModelResponse."""
    if isinstance(value, ModelResponse) and isinstance(value.content, Content) and value.content.role == "model":
        return value
    return ModelResponse(to_reply(value))
