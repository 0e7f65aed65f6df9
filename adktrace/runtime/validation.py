"""Validates options at construction, so that an invalid one does not first fail during a turn."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, ClassVar


def check_type(option_name: str, value: object, expected_type: type, expected_description: str) -> None:
    """Raise TypeError unless `value` is an `expected_type` or None, which selects the default."""
    if value is not None and not isinstance(value, expected_type):
        raise _create_type_error(option_name, value, expected_description)


def check_service(option_name: str, service: object, method_name: str, example: str) -> None:
    """Raise TypeError unless `service` is None or an instance with `method_name`, which identifies its protocol."""
    if service is not None and (isinstance(service, type) or not hasattr(service, method_name)):
        raise _create_type_error(option_name, service, f"a service, such as {example}")


def to_list[T](option_name: str, values: Iterable[T] | None) -> list[T]:
    """Return `values` as a list, or [] for None. Raise TypeError for a str, a dict or a non-iterable."""
    if values is not None and (not isinstance(values, Iterable) or isinstance(values, str | dict)):
        raise _create_type_error(option_name, values, f"a list, as in {option_name}=[...]")
    return list(values or ())


def check_parameters(subject: str, function: Any, *parameter_names: str) -> None:
    """Raise TypeError, naming `subject`, unless `function` accepts one positional argument per parameter name."""
    with suppress(ValueError):  # Some built-in functions have no signature.
        signature = inspect.signature(function, follow_wrapped=False)
        try:
            signature.bind(*parameter_names)
        except TypeError:
            name = getattr(function, "__qualname__", type(function).__name__)
            expected, actual = ", ".join(parameter_names), ", ".join(signature.parameters)
            raise TypeError(f"{subject} is called with ({expected}), but {name} takes ({actual}).") from None


def _create_type_error(option_name: str, value: object, expected_description: str) -> TypeError:
    # The message omits the value, which may be a URL that contains a password.
    actual = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
    return TypeError(f"{option_name} must be {expected_description}, got {actual}.")


class FixedOptions:
    """Rejects assignment to the names in `_fixed_options` once `_is_initialized` is set.

    Only the constructor reads those options, so assigning one later, such as a deny rule, would have no effect.
    """

    _fixed_options: ClassVar[tuple[str, ...]] = ()
    _is_initialized = False

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_initialized and name in self._fixed_options:
            raise AttributeError(
                f"{name} cannot be assigned after construction. Pass it as {type(self).__name__}(..., {name}=...)."
            )
        super().__setattr__(name, value)
