import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from aurora import export
from evals import geneval2, model_card
from evals.card.commands import format_commands
from evals.records.reading import read_run
from evals.run.flags import DEMO_PROMPT_COUNT
from geneval2.benchmarks import get_benchmark
from geneval2.prompts.files import hash_prompts, to_jsonl
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts

PROMPTS = generate_prompts(12)
PIPELINE = {"kind": "pipeline", "revision": None}


def parse_command(markdown):
    [command] = re.findall(r"```sh\n(.*)\n```", markdown)
    program, subcommand, *flags = shlex.split(command)
    assert (program, subcommand) == ("geneval2", "run")
    return flags


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["checkpoint", "pipeline"])
def test_command_reproduces_run(run_cli, tiny_run, tiny_judge, prompt_file, kind):
    judge = shutil.copytree(tiny_judge, Path("it's a $judge"))
    if kind == "checkpoint":
        model = shutil.copytree(tiny_run, Path("my model"))
        flags = ["--run", model, "--ckpt", "raw", "--step", 2, "--solver", "multistep"]
    else:
        export.main(export.Options(run=tiny_run, out=Path("export")))
        flags = ["--pipeline", "export", "--trust-remote-code"]
    flags += ["--steps", 2, "--shift", 3, "--seeds", 4, "--limit", 3, "--benchmark-data", prompt_file]
    assert run_cli(geneval2, *flags, "--judge", judge.absolute(), "--out", "results/mine")[0] == 0
    assert run_cli(model_card, "--card", "README.md")[0] == 0
    card = Path("README.md").read_text()
    assert str(Path.cwd()) not in card

    consent = ["--trust-remote-code"] if kind == "pipeline" else []
    status, _, err = run_cli(geneval2, *parse_command(card), *consent, "--out", "again")
    assert status == 0, err
    original, again = read_run(Path("results/mine")), read_run(Path("again"))
    assert (again.provenance, again.scores) == (original.provenance, original.scores)


def format_run(run, **changes):
    return format_commands({run.folder: replace(run.record, **changes)}, Path())


def test_official_run_needs_no_prompt_or_judge_flags(make_run, monkeypatch):
    monkeypatch.setattr(get_benchmark(), "prompts_sha256", hash_prompts(PROMPTS))
    Path("official.jsonl").write_text(to_jsonl(PROMPTS))
    monkeypatch.setenv("GENEVAL2_DATA", "official.jsonl")
    assert not {"--benchmark-data", "--limit", "--judge"} & set(parse_command(format_run(make_run("all", PROMPTS))))
    assert "--limit 4" in format_run(make_run("subset", PromptSubset(PROMPTS, 4).prompts))
    assert "--benchmark-data stopped/benchmark.jsonl" in format_run(make_run("stopped", PROMPTS[:4]))


def test_demo_run_uses_preset(make_run):
    prompts = PromptSubset(generate_prompts(DEMO_PROMPT_COUNT), 4).prompts
    assert "--preset demo --limit 4" in format_run(make_run("demo", prompts, source={"run": None}))


@pytest.mark.parametrize("path", ["/home/ada/model", r"C:\Users\ada\model", "../ada/model"])
def test_private_path_is_reduced_to_its_name(make_run, path):
    markdown = format_run(make_run("mine", PROMPTS, source={"run": path}))
    assert "ada" not in markdown and "--run model" in markdown and "your own paths for model" in markdown


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ({"kind": "images"}, "its images were supplied"),
        ({"kind": "function", "version": None, "seeded": True}, "from Python"),
        (PIPELINE | {"settings": {"api_key": "hunter2"}}, "api_key may be private"),
        (PIPELINE | {"settings": {"image": "/home/hunter2/a.png"}}, "image may be private"),
        ({"run": "a\n```\nhunter2"}, "control character"),
    ],
)
def test_run_without_command_gives_reason(make_run, source, reason):
    markdown = format_run(make_run("mine", PROMPTS, source=source))
    assert reason in markdown and "```" not in markdown and "hunter2" not in markdown
