"""A name and a checksum for a user's function, so that cached results are not reused after its code changes."""

import ast
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib.util import resolve_name
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

from aurora.common.hashing import hash_file, hash_json

STANDARD_LIBRARY = sysconfig.get_path("stdlib")
PROJECT_PACKAGES = ("aurora", "evals", "geneval2")
MAX_VALUE_DEPTH = 6  # A recursive closure contains itself.


def is_library_path(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or path.is_relative_to(STANDARD_LIBRARY)


def get_function_name(function: Callable[..., Any]) -> str:
    """Return module:function. A partial has its function's name, and a callable object has its class's."""
    if isinstance(function, partial):
        return get_function_name(function.func)
    definition = function if hasattr(function, "__qualname__") else type(function)
    return f"{definition.__module__}:{definition.__qualname__}"


def hash_function(function: Callable[..., Any], module: str, import_path: Sequence[str]) -> str:
    """Hash the source of `module`, of the user's modules that it imports, and the constants bound to `function`."""
    roots = [root for entry in import_path if not is_library_path(root := Path(entry).absolute())]
    return hash_json([_hash_modules(module, roots), _describe_value(function)])


def _hash_modules(module: str, roots: Sequence[Path]) -> dict[str, str]:
    """Follow import statements instead of `sys.modules`, which depends on what else this process has run."""
    path = _get_module_file(module)
    checksums = {}
    pending = {module: path} if path else {}
    while pending:
        name, path = pending.popitem()
        checksums[name] = hash_file(path)
        for imported in _list_imports(name, path):
            if imported not in checksums and (source := _find_user_source(imported, roots)):
                pending[imported] = source
    return checksums


def _get_module_file(module: str | None) -> Path | None:
    filename = getattr(sys.modules.get(module or ""), "__file__", None)
    return Path(filename) if filename and Path(filename).is_file() else None


def _find_user_source(module: str, roots: Iterable[Path]) -> Path | None:
    parts = module.split(".")
    if parts[0] in PROJECT_PACKAGES:
        return None
    stems = (root.joinpath(*parts) for root in roots)
    paths = (path for stem in stems for path in (stem / "__init__.py", stem.with_suffix(".py")))
    return next(filter(Path.is_file, paths), None)


def _list_imports(module: str, path: Path) -> Iterator[str]:
    """Yield each name that may be a module that `path` imports, even inside a function, and its parent packages."""
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    names = [module]
    with suppress(SyntaxError, ValueError):  # A compiled module has no source.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # A relative import outside a package.
                    parent = resolve_name("." * node.level + (node.module or ""), package)
                    names += [f"{parent}.{alias.name}" for alias in node.names]
    for parts in (name.split(".") for name in names):
        yield from (".".join(parts[:length]) for length in range(1, len(parts) + 1))


def _describe_value(value: object, depth: int = 0) -> object:
    """Describe what distinguishes two functions of one module. A mutable value contributes only its type."""

    def describe_each(values: Iterable[object]) -> list[object]:
        return [_describe_value(each, depth + 1) for each in values] if depth < MAX_VALUE_DEPTH else []

    match value:
        case None | str() | bytes() | int() | float() | PurePath():
            return repr(value)
        case tuple():
            return describe_each(value)
        case frozenset():
            return sorted(describe_each(value), key=repr)
        case partial():
            return describe_each([value.func, value.args, *sorted(value.keywords.items())])
        case MethodType():
            return describe_each([value.__func__])
        case CodeType():
            return describe_each([value.co_code, value.co_names, value.co_consts])
        case FunctionType():
            # Bytecode changes with Python's version, so it is used only if a file and a name don't identify the code.
            is_identified = value.__name__ != "<lambda>" and _get_module_file(value.__module__)
            constants = [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # The variable is unassigned.
                    constants.append(cell.cell_contents)
            return describe_each([value.__qualname__, None if is_identified else value.__code__, *constants])
    return type(value).__qualname__
