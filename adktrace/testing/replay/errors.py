"""Raises recorded exceptions again as instances of the application's classes, which its callbacks may test for."""

import builtins
from contextlib import suppress

from adktrace.runtime.error_records import rebuild_error
from adktrace.runtime.recording.turn_recording import Json
from adktrace.runtime.recording.values import decode_error


def create_recorded_error(values: Json) -> Exception:
    """Return the exception that `values` encodes. It has its original class if exactly one with that name is loaded."""
    record = decode_error(values)
    classes = set() if hasattr(builtins, record.type) else _find_error_classes(record.type)
    for base in classes.pop().__mro__ if len(classes) == 1 else ():
        with suppress(TypeError):  # A class may be final, or require arguments in `__new__`.
            return rebuild_error(record, base)
    return rebuild_error(record)


def _find_error_classes(name: str) -> set[type[Exception]]:
    classes = [Exception]
    for error_class in classes:
        classes += type.__subclasses__(error_class)
    return {item for item in classes if item.__name__ == name and item.__module__ != rebuild_error.__module__}
