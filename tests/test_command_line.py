"""The commands in new processes, from the entry points and working directories that users start them in."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from geneval2.__main__ import MODULES

REPOSITORY = Path(__file__).parents[1]


def run_process(*command, **environment):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.slow
def test_console_script_ignores_users_evals_package(version_1):
    Path("evals").mkdir()
    Path("evals/__init__.py").write_text("raise SystemExit('This is the evals of another project.')")
    flags = ["--scores", version_1 / "inputs/soft.json", "--benchmark-data", version_1 / "prompts.jsonl"]
    assert "another project" in run_process(sys.executable, "-m", "evals.geneval2", *flags).stderr
    result = run_process(Path(sys.executable).with_name("geneval2"), "run", *flags, PYTHONPATH=".")
    assert result.returncode == 0 and "Soft-TIFA GM" in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("command", ["geneval2 train", "python -m geneval2 table", "python -m evals.table"])
def test_usage_shows_the_typed_command(command):
    program, *arguments = command.split()
    help_text = run_process(Path(sys.executable).with_name(program), *arguments, "--help", NO_COLOR="1").stdout
    assert help_text.startswith(f"usage: {command} ")


@pytest.mark.slow
def test_worker_processes_start_beside_a_users_evals_package():
    """A DataLoader starts its workers in this way, with the working directory first in the import path."""
    Path("evals").mkdir()
    Path("evals/__init__.py").write_text("raise SystemExit('This is the evals of another project.')")
    Path("my_model.py").write_text(
        "import multiprocessing, sys\n"
        "worker = multiprocessing.get_context('spawn').Process(target=print, args=['The worker ran.'])\n"
        "worker.start()\n"
        "worker.join()\n"
        "sys.exit()\n"
    )
    flags = ["--generator", "my_model:generate", "--preset", "demo", "--device", "cpu"]
    result = run_process(sys.executable, "-m", "geneval2", "run", *flags)
    assert "The worker ran." in result.stdout, result.stderr


def test_console_script_lists_every_command():
    paths = [path for package in ("aurora", "evals", "geneval2") for path in (REPOSITORY / package).glob("*.py")]
    commands = {f"{path.parent.name}.{path.stem}" for path in paths if '== "__main__":' in path.read_text("utf-8")}
    assert set(MODULES.values()) == commands - {"geneval2.__main__"}
    unknown = run_process(sys.executable, "-m", "geneval2", "score")
    assert unknown.returncode == 2 and set(re.findall(r"(?m)^  (\w+)", unknown.stderr)) == set(MODULES)


@pytest.mark.slow
def test_official_commands_run_as_scripts():
    for script in ("evaluation.py", "soft_tifa_analysis.py"):
        assert "--benchmark-data" in run_process(sys.executable, REPOSITORY / "geneval2" / script, "--help").stdout
    assert not {path.stem for path in (REPOSITORY / "geneval2").iterdir()} & sys.stdlib_module_names


@pytest.mark.slow
def test_cache_depends_on_version_constants_not_source_text(tiny_flags):
    for package in ("aurora", "evals", "geneval2"):
        shutil.copytree(REPOSITORY / package, package, ignore=shutil.ignore_patterns("demo", "__pycache__"))
    command = [sys.executable, "-m", "evals.geneval2", "--ckpt", "raw", *tiny_flags]  # It imports these copies.
    first = run_process(*command)
    assert "Generating" in first.stderr and "Judging" in first.stderr

    for path in Path().rglob("*.py"):
        path.write_text(f"{path.read_text()}\n# A new comment.\n")
    second = run_process(*command)
    assert second.stdout == first.stdout and "Generating" not in second.stderr and "Judging" not in second.stderr

    settings = Path("aurora/sampling/settings.py")
    settings.write_text(re.sub(r"SAMPLER_VERSION = \d+", "SAMPLER_VERSION = 0", settings.read_text()))
    assert "can't be reused, because the sampler's version changed" in run_process(*command).stderr
    assert len(list(Path("runs").iterdir())) == 1
