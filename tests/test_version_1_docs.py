"""The examples in the manuals of earlier releases still work. They are read from the git history."""

import subprocess
import sys
from pathlib import Path

import pytest

from aurora import export
from geneval2.judges.answer_rules import DEMO_JUDGE
from tests.conftest import require_resource
from tests.manual import REPOSITORY, extract_commands, parse_arguments, run_python_examples

RELEASE_COMMITS = {"0.1.0": "08f42be", "0.2.0": "bf92d91"}


def read_release_pages(version):
    def run_git(*arguments):
        return subprocess.run(["git", *arguments], cwd=REPOSITORY, capture_output=True, text=True).stdout

    commit = RELEASE_COMMITS[version]
    names = run_git("ls-tree", "-r", "--name-only", commit, "README.md", "docs").split()
    require_resource(names, "the git history")
    return {name: run_git("show", f"{commit}:{name}") for name in names if name.endswith(".md")}


@pytest.mark.slow
@pytest.mark.parametrize("version", RELEASE_COMMITS)
def test_released_commands_parse(version):
    commands = [command for text in read_release_pages(version).values() for command in extract_commands(text)]
    package_commands = [command for command in commands if "." in command.module_name]  # Scripts are not a public API.
    assert len(package_commands) > 35
    for command in package_commands:
        assert parse_arguments(command) == 0, command


@pytest.mark.slow
@pytest.mark.parametrize("page", ["docs/model.md", "docs/python.md", "docs/training.md"])
def test_every_python_example_runs(page, reference_data, tiny_judge, monkeypatch):
    monkeypatch.setenv("GENEVAL2_DATA", str(reference_data / "geneval2/geneval2_data.jsonl"))
    export.main(export.Options(out=Path("my-aurora")))
    run_python_examples(read_release_pages("0.1.0")[page].replace(DEMO_JUDGE, tiny_judge.as_posix()))
    assert list(Path().glob("*.png")) or list(Path().glob("runs/*/report.html"))


def test_documented_names_are_importable():
    code = (
        "import geneval2.synthetic.grammar, geneval2\n"
        "print(geneval2.synthetic.grammar.generate_prompts(1, 0)[0].text)\n"
        "print(geneval2.load_prompts, geneval2.InputError, geneval2.CheckFailed)"
    )
    assert "InputError" in subprocess.check_output([sys.executable, "-c", code], text=True)
