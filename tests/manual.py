"""Helpers that extract the examples from the manual and parse its command lines."""

import importlib
import re
import runpy
import shlex
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple
from unittest.mock import patch

import pytest
import tyro
from markdown_it import MarkdownIt

from aurora import train
from aurora.common.cli import run_command
from geneval2.__main__ import MODULES

REPOSITORY = Path(__file__).parents[1]
COMMAND_PATTERN = re.compile(
    r"(?:-m (?P<module>(?:aurora|evals|geneval2)\.\w+)|python scripts/(?P<script>\w+)\.py|^geneval2 (?P<alias>\w+))"
    r"(?P<arguments>.*)",
    re.MULTILINE,
)


class Command(NamedTuple):
    module_name: str
    arguments: list[str]

    def __str__(self):
        return shlex.join([self.module_name, *self.arguments])

    @property
    def module(self) -> ModuleType:
        return importlib.import_module(self.module_name)


def extract_code_blocks(text, *languages):
    """Return the contents of the fenced code blocks in the given languages."""
    return [token.content for token in MarkdownIt().parse(text) if token.type == "fence" and token.info in languages]


def extract_commands(text):
    """Return the project's commands in a page's shell and YAML blocks, without comments and pipes."""
    source = "".join(extract_code_blocks(text, "sh", "yaml")).replace("\\\n", " ")
    return [
        Command(
            match["module"] or match["script"] or MODULES[match["alias"]],
            shlex.split(re.split(r" [#|>]", match["arguments"])[0]),
        )
        for match in COMMAND_PATTERN.finditer(source)
    ]


def parse_arguments(command):
    """Run a command's entry point as far as parsing its arguments, and return the exit status."""

    def parse_only(main, options_type):
        return run_command(lambda options: None, options_type, command.arguments)

    with patch("aurora.common.cli.run_command", parse_only), pytest.raises(SystemExit) as exit_info:
        if command.module is train:  # It passes the flags that Options lacks to a second parser, for the recipe.
            options, recipe_flags = tyro.cli(train.Options, args=command.arguments, return_unknown_args=True)
            train.main(["--preset", options.preset or "smoke", "--show", *recipe_flags])
            sys.exit(0)
        runpy.run_path(command.module.__file__, run_name="__main__")
    return exit_info.value.code


def run_python_examples(text):
    """Run a page's Python blocks in order, in one namespace."""
    exec("\n".join(extract_code_blocks(text, "python")), {"__name__": "example"})
