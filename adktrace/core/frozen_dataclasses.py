"""A faster `__init__` for the frozen dataclasses that every turn constructs many times."""

from dataclasses import fields
from typing import Any


def optimize_init[T: type[Any]](cls: T) -> T:
    """Replace the `__init__` of the frozen dataclass `cls`, which has slots, with an equivalent that is faster.

    `dataclass` generates a call to `object.__setattr__` for each field, which looks up the slot by name every time.
    This generates a call to the slot's own setter. `cls` must have only positional fields without a default factory.
    """
    names = [field.name for field in fields(cls)]
    namespace = {f"set_{name}": getattr(cls, name).__set__ for name in names}
    statements = [f"set_{name}(self, {name})" for name in names]
    if hasattr(cls, "__post_init__"):
        statements.append("self.__post_init__()")
    exec(f"def __init__(self, {', '.join(names)}): {'; '.join(statements)}", namespace)
    original, optimized = cls.__init__, namespace["__init__"]
    for attribute in ("__annotate__", "__defaults__", "__module__", "__qualname__"):
        setattr(optimized, attribute, getattr(original, attribute))
    cls.__init__ = optimized
    return cls
