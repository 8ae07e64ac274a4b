"""Bundle a class, and only the top-level aurora definitions that it references, into one standalone source file."""

import ast
import copy
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import find_spec
from pathlib import Path

HEADING = '"""Assembled by aurora.export from the modules of aurora-geneval2 (Apache-2.0) that are named below."""'


@cache
def _parse_module(module: str) -> dict[ast.stmt, str]:
    """Map each top-level statement, in order, to its source with the comments that precede it."""
    spec = find_spec(module)
    assert spec and spec.origin, module
    source = Path(spec.origin).read_text(encoding="utf-8")
    lines = source.splitlines()
    statements = ast.parse(source).body
    starts = [0, *(statement.end_lineno for statement in statements[:-1])]
    return {node: "\n".join(lines[start : node.end_lineno]) for node, start in zip(statements, starts, strict=True)}


def _list_names(statement: ast.stmt, context: type[ast.expr_context]) -> list[str]:
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, context)]


def _defines_name(statement: ast.stmt, name: str) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name == name
    return name in _list_names(statement, ast.Store)


def bundle_source(module: str, class_name: str) -> str:
    """Return source that defines `class_name` without importing aurora. Quoted annotations are not followed."""
    library_imports: set[str] = set()
    selected: set[ast.stmt] = set()
    dependencies: dict[str, list[str]] = defaultdict(list, {module: []})

    def add_name(module: str, name: str) -> None:
        for statement in _parse_module(module):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                add_import(module, statement, name)
            elif statement not in selected and _defines_name(statement, name):
                selected.add(statement)
                for reference in _list_names(statement, ast.Load):
                    add_name(module, reference)

    def add_import(module: str, statement: ast.Import | ast.ImportFrom, name: str) -> None:
        statement = copy.copy(statement)
        statement.names = [alias for alias in statement.names if (alias.asname or alias.name.split(".")[0]) == name]
        source_module = getattr(statement, "module", "")
        if statement.names and source_module.startswith("aurora."):
            dependencies[module].append(source_module)
            add_name(source_module, name)
        elif statement.names:
            library_imports.add(ast.unparse(statement))

    add_name(module, class_name)
    sections = [HEADING, "\n".join(sorted(library_imports))]
    for name in TopologicalSorter(dependencies).static_order():
        definitions = [source for statement, source in _parse_module(name).items() if statement in selected]
        sections.append("\n".join([f"\n# ---- {name}", *definitions]))
    return "\n\n".join(sections) + "\n"
