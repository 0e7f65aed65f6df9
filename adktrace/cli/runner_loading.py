"""Imports the application's runner from a `MODULE:RUNNER` argument."""

import importlib
import sys
from operator import attrgetter
from pathlib import Path

from adktrace.cli.output import CommandError
from adktrace.runtime.runner import Runner


def load_runner(reference: str) -> Runner:
    """Return the Runner that `reference` names. The module is searched in the working directory first.

    An exception from the module's own code propagates, because its traceback locates the fault.
    """
    module_name, _, attribute = reference.strip().partition(":")
    module_name = module_name.removeprefix("./").removesuffix(".py").replace("/", ".")
    if not attribute or not all(module_name.split(".")):
        raise CommandError(f"The runner must be given as MODULE:RUNNER, such as app.main:runner, got {reference!r}.")
    sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise CommandError(f"There is no module {module_name!r} in {Path.cwd()} or on the Python path.") from None
    try:
        runner = attrgetter(attribute)(module)
    except AttributeError:
        raise CommandError(f"The module {module_name!r} has no attribute {attribute!r}.") from None
    if not isinstance(runner, Runner):
        raise CommandError(f"{reference} must be a Runner, got {type(runner).__name__}.")
    return runner
