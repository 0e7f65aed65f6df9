"""Deeply immutable JSON values.

They subclass dict and list, so `json.dumps` and comparisons work, and they can be shared without a copy.
"""

from collections.abc import Mapping
from math import isfinite
from typing import Any, NoReturn

MAX_DEPTH = 100
MAX_INTEGER_BITS = 14_284
"""About 4,300 digits, Python's limit for converting an integer to or from a JSON string."""


def _reject_mutation(self: FrozenDict | FrozenList, *args: object, **kwargs: object) -> NoReturn:
    key = getattr(self, "_state_key", None)
    if key is None:
        raise TypeError("This value is a read-only snapshot. To get a mutable copy, use: copy.deepcopy(value)")
    raise TypeError(f'state["{key}"] is frozen. To change it in place, use: with ctx.state.edit("{key}") as value: ...')


class FrozenDict(dict[str, Any]):
    """A dict whose mutating methods raise TypeError."""

    __slots__ = ("_state_key",)
    _state_key: str | None

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation
    # The mutating methods of `State`.
    set = edit = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy is a plain dict, because callers copy a frozen value to mutate it.
        return dict, (dict(self),)


class FrozenList(list[Any]):
    """A list whose mutating methods raise TypeError."""

    __slots__ = ("_state_key",)
    _state_key: str | None

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


EMPTY = FrozenDict()


def freeze(value: Any, state_key: str | None = None, _depth: int = 0) -> Any:
    """Return a deeply frozen copy of the JSON `value`, or raise TypeError if it is not JSON.

    That error, and the error of a later mutation, name `state_key`.
    """
    value_type = type(value)
    if (
        value_type is str
        or (value_type is int and value.bit_length() <= MAX_INTEGER_BITS)
        or value_type is bool
        or value is None
    ):
        return value
    if _depth > MAX_DEPTH:
        raise _create_json_error(state_key, f"a reference to itself, or more than {MAX_DEPTH} levels of nesting")
    frozen: FrozenDict | FrozenList
    if isinstance(value, (dict, Mapping)):
        # The copy is atomic, so a tool in another thread may keep mutating the original.
        frozen = FrozenDict(value)
        for key, item in frozen.items():
            if not isinstance(key, str):
                raise _create_json_error(state_key, f"a key of type {type(key).__name__}")
            if type(item) is not str:
                dict.__setitem__(frozen, key, freeze(item, state_key, _depth + 1))
    elif isinstance(value, (list, tuple)):
        frozen = FrozenList([freeze(item, state_key, _depth + 1) for item in value])
    elif isinstance(value, float):
        if not isfinite(value):
            raise _create_json_error(state_key, str(value))
        return float(value)
    elif isinstance(value, str):
        # A database returns an enum member as a plain str, so it is converted now for consistency.
        return str.__str__(value)
    elif isinstance(value, int):
        if value.bit_length() > MAX_INTEGER_BITS:
            raise _create_json_error(state_key, "an integer of 4,300 digits or more")
        return int(value)
    else:
        raise _create_json_error(state_key, f"a value of type {value_type.__name__}")
    frozen._state_key = state_key  # noqa: SLF001 - a public attribute would be visible on every state value
    return frozen


def thaw(value: Any) -> Any:
    """Return a mutable deep copy of the frozen `value`."""
    if isinstance(value, dict):
        return {key: thaw(item) for key, item in value.items()}
    if isinstance(value, list):
        return [thaw(item) for item in value]
    return value


def _create_json_error(state_key: str | None, description: str) -> TypeError:
    subject = "The value" if state_key is None else f'state["{state_key}"]'
    return TypeError(
        f"{subject} must be JSON (str, int, finite float, bool, None, list, dict), but contains {description}."
    )
