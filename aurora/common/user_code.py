"""Import a user's function, and run it in this process.

The user's code must not change our working directory, import path, output streams or exit status.
"""

import logging
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from aurora.common.code_identity import get_function_name, hash_function, is_library_path
from aurora.common.errors import InputError, is_out_of_memory

logger = logging.getLogger(__name__)


class UserEnvironment:
    """The working directory and import path of one user's module. Only its own code sees its changes to them."""

    def __init__(self, imports_from_working_directory: bool = False) -> None:
        """`imports_from_working_directory` puts that directory first in the import path, as `python -m` does."""
        self.working_directory = Path.cwd()
        self.import_path = [str(self.working_directory)] * imports_from_working_directory + sys.path

    @contextmanager
    def isolate_code(self, name: str) -> Iterator[None]:
        """Run the user's code inside this block. `name` identifies it in the error for a call of sys.exit."""
        original_import_path = list(sys.path)
        sys.path[:] = self.import_path
        with chdir(self.working_directory), redirect_stdout(sys.stdout), redirect_stderr(sys.stderr):
            try:
                yield
            except SystemExit as request:
                raise InputError(f"{name} called sys.exit({request.code!r}), so there is no result.") from request
            finally:
                self.working_directory = Path.cwd()
                self.import_path = list(sys.path)
                # Its threads may still import from the directories that it added, but those can't shadow our imports.
                added = [os.path.abspath(entry) for entry in sys.path if entry not in original_import_path]  # noqa: PTH100
                sys.path[:] = dict.fromkeys([*original_import_path, *added])


@cache
def get_module_environment(module: str, working_directory: Path) -> UserEnvironment:
    """Return the module's environment. A module is imported once, so all its functions and sweep points share one."""
    return UserEnvironment(imports_from_working_directory=True)


def import_function(name: str, environment: UserEnvironment, flag: str = "--generator") -> Callable[..., Any]:
    """Import package.module:function, which is the value of `flag`."""
    module, _, function = name.partition(":")
    if not all(part.isidentifier() for part in [*module.split("."), *function.split(".")]) or module.endswith(".py"):
        raise InputError(f"{flag} takes package.module:function, such as my_module:my_function, not {name!r}.")
    _validate_not_shadowed(module.partition(".")[0])
    with environment.isolate_code(name):
        try:
            return pkgutil.resolve_name(name)
        except Exception as error:  # The module's own code can raise anything.
            raise InputError(f"Can't import {flag} {name}: {error!r:.400}") from error


def _validate_not_shadowed(package: str) -> None:
    """Reject a module in the working directory if a loaded module has its name, since Python would not import it."""
    local = PathFinder.find_spec(package, [str(Path.cwd())])
    loaded_file = getattr(sys.modules.get(package), "__file__", None)
    if package in sys.modules and local and local.origin and Path(local.origin) != Path(loaded_file or "").absolute():
        raise InputError(f"{local.origin} can't be imported, because another {package} is already loaded. Rename it.")


def is_user_function(name: str) -> bool:
    """Return whether package.module:function is outside Python and its installed packages. Nothing is imported."""
    package = name.partition(":")[0].partition(".")[0]
    with UserEnvironment(imports_from_working_directory=True).isolate_code(name):
        spec = find_spec(package) if package.isidentifier() else None
    if spec is None or not (spec.has_location or spec.submodule_search_locations):
        return False
    locations = spec.submodule_search_locations or [str(spec.origin)]
    return not any(is_library_path(Path(location)) for location in locations)


@dataclass(frozen=True)
class UserFunction:
    """A function that a flag names, or that a Python caller passes."""

    function: Callable[..., Any]
    name: str  # As package.module:function.
    environment: UserEnvironment
    is_imported: bool

    @classmethod
    def from_reference(cls, function: str | Callable[..., Any], flag: str) -> Self:
        """Wrap `function`, after importing it if it is a name. Errors call it `flag`."""
        if not isinstance(function, str):
            return cls(function, get_function_name(function), UserEnvironment(), is_imported=False)
        environment = get_module_environment(function.partition(":")[0], Path.cwd())
        imported = import_function(function, environment, flag)
        if not callable(imported):
            raise InputError(f"{flag} must name a function, but {function} is a {type(imported).__name__}.")
        return cls(imported, function, environment, is_imported=True)

    def call_isolated(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function. A Python caller gets its exceptions unchanged, and a command gets an InputError."""
        with self.environment.isolate_code(self.name):
            try:
                return self.function(*args, **kwargs)
            except Exception as error:
                if not self.is_imported or is_out_of_memory(error):
                    raise
                # An uncaught exception would exit with status 1, which means a failed gate.
                logger.exception(f"{self.name} raised an exception:")
                raise InputError(f"{self.name} failed: {error!r:.300}. Rerun the command to resume.") from error

    def hash_code(self) -> str:
        """Return a checksum of the function's code. It doesn't cover weights, data files or services."""
        return hash_function(self.function, self.name.partition(":")[0], self.environment.import_path)
