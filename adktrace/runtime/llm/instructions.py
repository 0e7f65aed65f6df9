"""Renders instructions: templates over state and artifacts, or functions of a ReadonlyContext."""

import json
import re
from collections.abc import Awaitable, Callable
from inspect import isawaitable

from adktrace.core.monitoring import ReadonlyContext
from adktrace.runtime.contexts import CallbackContext, get_run
from adktrace.runtime.errors import TemplateError
from adktrace.runtime.validation import check_parameters

InstructionProvider = Callable[[ReadonlyContext], str | Awaitable[str]]

_NAME_PATTERN = r"artifact\.[^{}?\n]+|(?:app:|user:|temp:)?[^\W\d]\w*"
_PLACEHOLDER_PATTERN = re.compile(rf"\{{(\{{(?:{_NAME_PATTERN})\??\}})\}}|\{{({_NAME_PATTERN})(\??)\}}")
_ARTIFACT_PREFIX = "artifact."


class Instruction:
    """The validated `instruction` option of an LlmAgent.

    Attributes:
        constant_text: The instruction if it is a str without placeholders, and otherwise None.
    """

    def __init__(self, source: str | InstructionProvider) -> None:
        if not (isinstance(source, str) or callable(source)):
            raise TypeError(
                f"instruction must be a str or a function of a ReadonlyContext, got {type(source).__name__}."
            )
        if callable(source):
            check_parameters("An instruction provider", source, "ctx")
        self._source = source
        self._placeholders = list(_PLACEHOLDER_PATTERN.finditer(source)) if isinstance(source, str) else []
        self.constant_text = source if isinstance(source, str) and not self._placeholders else None

    async def render_text(self, ctx: CallbackContext) -> str:
        """Call the provider, or substitute the template's placeholders from `ctx`."""
        source = self._source
        if not isinstance(source, str):
            result = source(get_run(ctx).get_readonly_context())
            text = await result if isawaitable(result) else result
            if not isinstance(text, str):
                raise TypeError(
                    f"The instruction provider of {ctx.agent_name!r} must return a str, got {type(text).__name__}."
                )
            return text
        segments, position = [], 0
        for match in self._placeholders:
            escaped_text, name, optional_marker = match.groups()
            value = escaped_text or await _resolve_placeholder(ctx, name, bool(optional_marker))
            segments += [source[position : match.start()], value]
            position = match.end()
        return "".join(segments) + source[position:]


async def _resolve_placeholder(ctx: CallbackContext, name: str, is_optional: bool) -> str:
    if name.startswith(_ARTIFACT_PREFIX):
        part = await ctx.load_artifact(name.removeprefix(_ARTIFACT_PREFIX))
        if part is not None:
            try:
                return part.as_text()
            except UnicodeDecodeError:
                raise TemplateError(f"{{{name}}} is not UTF-8 text, so an instruction cannot include it.") from None
    elif name in ctx.state:
        value = ctx.state[name]
        return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    if is_optional:
        return ""
    raise TemplateError(
        f"The instruction of {ctx.agent_name!r} references {{{name}}}, which is missing. "
        f"Set it first, write {{{name}?}} to make it optional, or write {{{{{name}}}}} to escape the braces."
    )
