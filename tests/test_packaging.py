"""The package's metadata."""

import re
import tomllib
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())


def test_version_has_changelog_heading():
    headings = re.findall(r"(?m)^## (\S+)", (REPOSITORY / "CHANGELOG.md").read_text())
    assert PYPROJECT["project"]["version"] in headings


@pytest.mark.parametrize("package", ["aurora", "evals", "geneval2"])
def test_package_ships_py_typed(package):
    assert (REPOSITORY / package / "py.typed").is_file()
    assert "py.typed" in PYPROJECT["tool"]["setuptools"]["package-data"][package]
