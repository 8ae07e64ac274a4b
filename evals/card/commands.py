"""The command that reproduces a run, from its summary. A card is public, so it has no absolute path and no secret."""

import json
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, get_args

from aurora.common.records import may_be_secret
from aurora.sampling.settings import SETTING_LABELS
from evals.records.migrations import predates_release_0_3
from evals.records.output_directory import PROMPTS_FILE, REWRITES_FILE
from evals.records.reading import get_run_labels
from evals.records.source import CheckpointRecord, FunctionRecord, PipelineRecord
from evals.records.summary import Summary
from evals.reports.blocks import escape_markdown
from evals.run.flags import DEMO_PROMPT_COUNT
from evals.sources.diffusers.source import RELEASE
from geneval2.benchmarks import DEFAULT_BENCHMARK
from geneval2.benchmarks.base import Benchmark
from geneval2.benchmarks.geneval2 import OFFICIAL_FILE
from geneval2.judges.answer_rules import DEMO_JUDGE
from geneval2.judges.spec import Dtype, JudgeRecord
from geneval2.prompts.files import hash_prompts
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts

_IMPORTABLE_FUNCTION = re.compile(r"(?!__main__:)[\w.]+:[\w.]+")
_PRIVATE_VALUE = re.compile(r'://|"(/|~|[A-Za-z]:\\|\\\\)')  # In JSON: a URL, or an absolute path.


class NotReproducibleError(Exception):
    """No command can repeat the run. The message completes a sentence after "because"."""


@dataclass
class Command:
    arguments: list[str] = field(default_factory=lambda: ["geneval2", "run"])
    local_names: list[str] = field(default_factory=list)  # The last components of the paths that were withheld.

    def add_flag(self, flag: str, *values: object) -> None:
        self.arguments += [f"--{flag}", *map(str, values)]

    def add_location(self, flag: str, location: str) -> None:
        """Add a Hub name or a path. A path outside the working directory is reduced to its last component."""
        path = PureWindowsPath(location)  # This class accepts both separators.
        if path.anchor or ".." in path.parts:
            location = path.name
            self.local_names.append(location)
        self.add_flag(flag, location)


def format_commands(runs: Mapping[Path, Summary], card_directory: Path) -> str:
    """Return Markdown with each run's command, or with the reason why it has none."""
    paragraphs = []
    labels = get_run_labels(list(runs), list(runs.values()))
    for label, (directory, summary) in zip(labels, runs.items(), strict=True):
        try:
            command = build_command(directory, summary, card_directory)
        except NotReproducibleError as error:
            paragraphs.append(escape_markdown(f"No command reproduces {label}, because {error}."))
            continue
        names = " and ".join(command.local_names)
        hint = f", with your own paths for {names}" if names else ""
        paragraphs += [escape_markdown(f"To reproduce {label}{hint}:"), f"```sh\n{shlex.join(command.arguments)}\n```"]
    return "\n\n".join(paragraphs) + "\n"


def build_command(directory: Path, summary: Summary, card_directory: Path) -> Command:
    """Return the command of the run in `directory`. Paths of the run's own files start from `card_directory`."""
    command = Command()
    provenance = summary.provenance
    _add_source(command, summary)
    if not provenance.judge:
        raise NotReproducibleError("it records no judge")
    is_demo_model = isinstance(provenance.source, CheckpointRecord) and not provenance.source.run
    has_demo_prompts = provenance.data_sha256 == _hash_demo_prompts(summary.prompts)
    if is_demo_model or has_demo_prompts:
        command.add_flag("preset", "demo")

    card_directory = card_directory.absolute()
    is_inside = directory.is_relative_to(card_directory)
    run_path = PurePosixPath(directory.relative_to(card_directory).as_posix() if is_inside else directory.name)
    if summary.benchmark.name != DEFAULT_BENCHMARK:
        command.add_flag("benchmark", summary.benchmark.name)
    # The demo preset replaces GenEval 2's official prompts, unless a file is given.
    replaces_prompts = is_demo_model and summary.benchmark.name == DEFAULT_BENCHMARK
    if has_demo_prompts:
        if summary.prompts < DEMO_PROMPT_COUNT:
            command.add_flag("limit", summary.prompts)
    elif not _is_official_subset(directory, summary):
        command.add_flag("benchmark-data", run_path / PROMPTS_FILE)
    else:
        if replaces_prompts:
            command.add_flag("benchmark-data", OFFICIAL_FILE)
            command.local_names.append(OFFICIAL_FILE)
        if provenance.data_sha256 != summary.benchmark.prompts_sha256:
            command.add_flag("limit", summary.prompts)
    if provenance.seeds != list(range(summary.benchmark.images_per_prompt)):
        command.add_flag("seeds", *provenance.seeds)
    if provenance.rewrites:
        command.add_flag("rewrites", run_path / REWRITES_FILE)

    _add_judge(command, summary.benchmark, provenance.judge, is_demo_model or has_demo_prompts)
    switches = {
        "trust-rewrites": provenance.rewrites,
        "trained-on-benchmark": provenance.trained_on_benchmark,
        "allow-refusals": summary.refused and isinstance(provenance.source, FunctionRecord),
        "allow-missing": provenance.missing_image_count,
    }
    for flag in filter(switches.get, switches):
        command.add_flag(flag)
    if not all(map(str.isprintable, command.arguments)):
        raise NotReproducibleError("one of its names has a control character")
    return command


@cache
def _hash_demo_prompts(count: int) -> str:
    return hash_prompts(PromptSubset(generate_prompts(DEMO_PROMPT_COUNT), count).prompts)


def _is_official_subset(directory: Path, summary: Summary) -> bool:
    """Return whether the run has the official prompts, or the subset of them that --limit selects."""
    provenance = summary.provenance
    if provenance.data_sha256 == summary.benchmark.prompts_sha256:
        return True
    if summary.custom_prompts or provenance.missing_image_count:
        return False
    if not (directory / PROMPTS_FILE).exists():  # A run may omit only such prompts.
        return True
    if not summary.benchmark.has_local_prompts():
        return not predates_release_0_3(provenance)
    # A sweep or a gate that stopped early has a random subset.
    subset = PromptSubset(summary.benchmark.load_prompts(), summary.prompts)
    return hash_prompts(subset.prompts) == provenance.data_sha256


def _add_source(command: Command, summary: Summary) -> None:
    source = summary.provenance.source
    match source:
        case CheckpointRecord():
            if source.run:
                command.add_location("run", source.run)
            if source.ckpt:
                command.add_flag("ckpt", source.ckpt)
            if source.run and source.step is not None:
                command.add_flag("step", source.step)
            if source.vae:
                command.add_location("vae", source.vae)
            settings = source.settings
        case PipelineRecord(kind="release"):
            command.add_flag("ckpt", source.ckpt)
            if source.name != RELEASE:
                command.add_location("release", source.name)
            settings = {name: value for name, value in source.settings.items() if name in SETTING_LABELS}
        case PipelineRecord():
            settings = _add_pipeline(command, source)
        case FunctionRecord(imported=True) if source.settings.keys() <= SETTING_LABELS.keys():
            command.add_flag("generator", source.name)
            if source.version is not None:
                command.add_flag("generator-version", source.version)
            if not source.seeded:
                raise NotReproducibleError("its function takes no seeds")
            settings = source.settings
        case FunctionRecord():
            raise NotReproducibleError("it was evaluated from Python")
        case _:
            raise NotReproducibleError(f"its {source.kind} were supplied")
    for name, value in settings.items():
        command.add_flag(name.replace("_", "-"), value)


def _add_pipeline(command: Command, source: PipelineRecord) -> dict[str, Any]:
    """Add the pipeline and its arguments, and return the settings that have a sampler flag."""
    command.add_location("pipeline", source.name)
    if source.revision:
        command.add_flag("revision", source.revision)
    if source.lora:
        command.add_location("lora", source.lora.name)
        command.add_flag("lora-scale", source.lora.scale)
    settings = dict(source.settings)
    if observed := source.observed:  # A default that the pipeline didn't apply would be rejected as a flag.
        actual = {"steps": observed.steps, "cfg": observed.guidance, "height": observed.height, "width": observed.width}
        settings = {name: value for name, value in settings.items() if actual.get(name) in (None, value)}
    for name, flag in (("dtype", "pipeline-dtype"), ("scheduler", "scheduler")):
        if name in settings:
            command.add_flag(flag, settings.pop(name))
    sampler_settings = {name: settings.pop(name) for name in ("steps", "cfg") if settings.get(name) is not None}
    for name, value in settings.items():
        if may_be_secret(name, value) or _PRIVATE_VALUE.search(json.dumps(value)):
            raise NotReproducibleError(f"its setting {name} may be private")
    if settings:
        command.add_flag("pipeline-args", json.dumps(settings))
    return sampler_settings


def _add_judge(command: Command, benchmark: Benchmark, judge: JudgeRecord, has_demo_preset: bool) -> None:
    """Add the judge. One that ran on a server or in vLLM runs in the default backend, which gives the same scores."""
    is_official = benchmark.is_official_judge(judge)
    if judge.is_function:
        if not _IMPORTABLE_FUNCTION.fullmatch(judge.name):
            raise NotReproducibleError("its judge is a function that can't be imported")
        command.add_flag("judge-function", judge.name)
        if judge.version_label:
            command.add_flag("judge-version", judge.version_label)
    else:
        name = benchmark.official_judge if is_official else judge.name
        if name != (DEMO_JUDGE if has_demo_preset else benchmark.official_judge):
            command.add_location("judge", name)
        if "plain" in (judge.backend, judge.server_backend):
            command.add_flag("backend", "plain")
        if judge.dtype in get_args(Dtype):
            command.add_flag("judge-dtype", judge.dtype)
    if not (is_official and judge.answer_rule == benchmark.answer_rule):
        command.add_flag("answer-rule", judge.answer_rule)
