"""Computes the built-in label `prompt`, which identifies an agent's instruction template and tool declarations."""

import inspect
import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from hashlib import sha256

from adktrace.core.model import ToolDeclaration
from adktrace.runtime.llm.instructions import InstructionProvider

_HASH_LENGTH = 8


class PromptHasher:
    """Hashes `instruction` with a list of tool declarations. It hashes again only if the declarations change."""

    def __init__(self, instruction: str | InstructionProvider) -> None:
        self._template = instruction if isinstance(instruction, str) else _describe_provider(instruction)
        self._latest: tuple[Sequence[ToolDeclaration] | None, str] = None, ""

    def get_hash(self, declarations: Sequence[ToolDeclaration]) -> str:
        """Return the hash for `declarations`, which is equal in every process."""
        latest_declarations, prompt_hash = self._latest
        if declarations != latest_declarations:
            tools = [(tool.name, tool.description, tool.parameters) for tool in declarations]
            prompt_hash = sha256(json.dumps([self._template, tools], sort_keys=True).encode()).hexdigest()[
                :_HASH_LENGTH
            ]
            self._latest = declarations, prompt_hash
        return prompt_hash


def _describe_provider(provider: object) -> object:
    """Return the name and source of the function `provider`, and the strings that it references, as JSON."""
    if isinstance(provider, partial):
        arguments = [*provider.args, *provider.keywords.values()]
        return _describe_provider(provider.func), [value for value in arguments if isinstance(value, str)]
    function = provider if inspect.isroutine(provider) else type(provider).__call__
    description: list[object] = [function.__qualname__]
    with suppress(OSError, TypeError):  # A built-in function, or one from an interactive prompt, has no source.
        description.append(inspect.getsource(function))
    with suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(function)
        values = {**variables.globals, **variables.nonlocals}
        description.append({name: value for name, value in values.items() if isinstance(value, str)})
    return description
