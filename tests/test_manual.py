"""The current manual's links, flags and examples are valid."""

import json
import logging
import pkgutil
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
from markdown_it import MarkdownIt

from aurora import export, train
from aurora.common.cli import run_command
from evals import evaluate, geneval2
from geneval2.__main__ import MODULES
from geneval2.benchmarks import BENCHMARKS
from geneval2.synthetic.grammar import generate_prompts
from tests import stubs, tiny
from tests.manual import (
    REPOSITORY,
    Command,
    extract_commands,
    parse_arguments,
    run_python_examples,
)

PAGE_PATHS = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(REPOSITORY.glob("docs/*.md"))]
PAGES = {path.relative_to(REPOSITORY).as_posix(): path.read_text(encoding="utf-8") for path in PAGE_PATHS}
# These are flags of pytest, torchrun and TensorBoard.
EXTERNAL_FLAGS = {"--help", "--slow", "--all", "--gpu", "--shutdown-timeout", "--logdir", "--nproc-per-node"}
DEMO_JUDGE = "HuggingFaceTB/SmolVLM-500M-Instruct"
PROMPT_COUNT = 8

# Commands that match one of these patterns are parsed, but not run.
SKIPPED_COMMAND_PATTERNS = [
    # These need a downloaded model or the official prompts.
    r"--pipeline (?!my-aurora)",
    r"^evals.geneval2 --ckpt ema0.999(?! --preset demo)",
    r"^(aurora.convert|aurora.prepare|evals.fid|geneval2.training_prompts)",
    r"--vae|aurora-100m|--published FLUX",
    r"--benchmark .*(oneig-alignment|dpg)",
    # These need a server or a GPU.
    r"^geneval2.serve|--backend|--log-to|cuda",
    # These take minutes, or need the output of a command that does. A script's module name has no period.
    r"^\w+( |$)",
    r"^(evals.architectures|evals.judge_check)",
    r"--extend|--step |--data |--max-drop",
    # These need a person's labels, or a second judge.
    r"^evals.audit .*--(labels|reference) ",
]
GENERATOR_SOURCE = """
from tests.tiny import make_image

def generate(prompts, seeds):
    return [make_image(seed) for seed in seeds]

small = generate

def judge(image, questions):
    return ["Yes"] * len(questions)

def large(prompts, seeds):
    return [make_image(seed, (96, 96)) for seed in seeds]
"""


def list_inline_tokens(text):
    return [child for token in MarkdownIt().enable("table").parse(text) for child in token.children or ()]


def list_anchors(text):
    """Return the anchors that GitHub generates for a page's headings."""
    tokens = MarkdownIt().parse(text)
    headings = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def list_runnable_commands(page):
    skipped_pattern = "|".join(SKIPPED_COMMAND_PATTERNS)
    return [command for command in extract_commands(PAGES[page]) if not re.search(skipped_pattern, str(command))]


@pytest.mark.parametrize("page", PAGES)
def test_internal_links_resolve(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in list_inline_tokens(PAGES[page])]
    broken_links = []
    for target in targets:
        if not target or target.startswith("https://"):
            continue
        relative_path, _, anchor = target.partition("#")
        path = (REPOSITORY / page).parent / (relative_path or Path(page).name)
        if not path.exists() or (anchor and anchor not in list_anchors(path.read_text(encoding="utf-8"))):
            broken_links.append(target)
    assert broken_links == []


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_commands_parse(page):
    for command in extract_commands(PAGES[page]):
        assert parse_arguments(command) == 0, command


def test_readme_command_table_parses():
    rows = re.findall(r"(?m)^\| `geneval2 (\w+)([^`]*)`", PAGES["README.md"])
    assert len(rows) > 10
    for name, arguments in rows:
        assert parse_arguments(Command(MODULES[name], arguments.split())) == 0, name


@pytest.mark.parametrize("source", ["python -m evals.table --typo", "python -m aurora.train --preset smoke --typo 1"])
def test_unknown_flag_fails_to_parse(source):
    [command] = extract_commands(f"```sh\n{source}\n```")
    assert parse_arguments(command) == 2


def test_inline_flags_exist(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")  # Help text doesn't wrap, so only a flag's definition starts a line.
    module_names = {command.module_name for text in PAGES.values() for command in extract_commands(text)}
    for module_name in module_names | set(MODULES.values()):
        parse_arguments(Command(module_name, ["--help"]))
    train.main(["--preset", "aurora-100m", "--show"])
    definitions = re.findall(r"(?m)^\W*?(--.*?)(?:  |$)", capsys.readouterr().out)
    defined_flags = set(re.findall(r"--[\w.-]+", " ".join(definitions))) | EXTERNAL_FLAGS

    for page, text in PAGES.items():
        code_spans = [token.content for token in list_inline_tokens(text) if token.type == "code_inline"]
        mentioned_flags = set(re.findall(r"(?<!\S)--[\w.-]+(?!\S)", " ".join(code_spans)))
        assert mentioned_flags - defined_flags == set(), page


def test_documented_code_paths_exist():
    code_spans = [token.content for token in list_inline_tokens(PAGES["docs/code.md"]) if token.type == "code_inline"]
    paths = [span for span in code_spans if re.fullmatch(r"(aurora|evals|geneval2|scripts|tests)/\S*", span)]
    dotted_names = [span for span in code_spans if re.fullmatch(r"(aurora|evals|geneval2)(\.\w+)+", span)]
    assert paths and dotted_names
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []
    for dotted_name in dotted_names:
        pkgutil.resolve_name(dotted_name)


@pytest.fixture
def example_inputs(prompt_file, tiny_run, write_module, monkeypatch):
    """Create tiny versions of the files that the examples name, in the working directory."""
    prompts = generate_prompts(PROMPT_COUNT)
    shutil.copy(prompt_file, "geneval2_data.jsonl")
    monkeypatch.setenv("GENEVAL2_DATA", str(prompt_file))
    write_module(GENERATOR_SOURCE)
    for name in ("aurora", "aurora-50m"):
        shutil.copytree(tiny_run, f"runs/{name}")
    for directory in ("my-images", "my-twin-images"):
        Path(directory).mkdir()
        for index in range(PROMPT_COUNT):
            tiny.make_image(index).save(f"{directory}/{index}.png")
    image_paths = {prompt.text: f"my-images/{index}.png" for index, prompt in enumerate(prompts)}
    Path("image_paths.json").write_text(json.dumps(image_paths))
    Path("score_lists.json").write_text(json.dumps(tiny.make_scores(prompts)))


def substitute_tiny_settings(command, judge_directory):
    """Return the command's arguments, followed by overrides for the judge, prompt count and step count."""
    arguments = list(command.arguments)
    uses_judge = command.module_name in ("evals.geneval2", "evals.sweep", "geneval2.evaluation")
    if uses_judge and not {"--scores", "--judge-function"} & set(arguments):
        arguments += ["--judge", str(judge_directory)]
    if "--limit" in arguments or "demo" in arguments:
        arguments += ["--limit", str(PROMPT_COUNT)]
    if "demo" in arguments or command.module_name == "aurora.sample":
        arguments += ["--steps", "2"]
    return arguments


@pytest.mark.slow
@pytest.mark.usefixtures("example_inputs")
@pytest.mark.parametrize("page", [page for page in PAGES if list_runnable_commands(page)])
def test_commands_run(page, tiny_judge):
    for command in list_runnable_commands(page):
        create_missing_inputs(command)
        arguments = substitute_tiny_settings(command, tiny_judge)
        if command.module is train:
            train.main(arguments)
        else:
            with stubs.skip_self_check(tiny_judge):
                assert run_command(command.module.main, command.module.Options, arguments) == 0, command


def create_missing_inputs(command):
    """Create the inputs that take too long to create for every page."""
    for seed, run_directory in enumerate(["runs/base", "runs/tuned"]):
        if run_directory in command.arguments and not Path(run_directory).exists():
            Path("scores.json").write_text(json.dumps(tiny.make_scores(generate_prompts(PROMPT_COUNT), seed)))
            assert (
                run_command(geneval2.main, geneval2.Options, ["--scores", "scores.json", "--out", run_directory]) == 0
            )
    if "--pipeline" in command.arguments:
        export.main(export.Options(run=Path("runs/aurora"), out=Path("my-aurora")))
    if "--image-pattern" in command.arguments:
        for index in range(PROMPT_COUNT):
            Path(f"my-images/p{index}/s0").mkdir(parents=True)
            Path(f"my-images/{index}.png").rename(f"my-images/p{index}/s0/cand0.png")


@pytest.fixture
def restore_log_levels():
    loggers = [logging.getLogger(name) for name in ("aurora", "geneval2", "evals")]
    levels = [logger.level for logger in loggers]
    yield
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


@pytest.mark.slow
@pytest.mark.usefixtures("example_inputs", "restore_log_levels")
@pytest.mark.parametrize(
    ("page", "expected_output"),
    [("docs/model.md", "cats.png"), ("docs/python.md", "runs/*/report.html"), ("docs/training.md", "kettle.png")],
)
def test_python_examples_run(page, expected_output, tiny_judge, monkeypatch):
    # The hosted model's wrapper is only defined here. tests/evals/test_generator.py calls it against a stub service.
    monkeypatch.setenv("IMAGES_URL", "http://127.0.0.1/unused")
    monkeypatch.setenv("IMAGES_KEY", "unused")
    export.main(export.Options(run=Path("runs/aurora"), out=Path("my-aurora")))
    run_python_examples(PAGES[page].replace(DEMO_JUDGE, tiny_judge.as_posix()))
    assert list(Path().glob(expected_output))


@pytest.mark.slow
def test_example_benchmark_runs(tiny_judge):
    def generate_images(prompts, seeds):
        return [tiny.make_image(seed) for seed in seeds]

    with patch.dict(BENCHMARKS):
        run_python_examples(PAGES["docs/code.md"])
        run = evaluate(generate_images, "example", judge=str(tiny_judge), benchmark="kites")
        assert list(run.summary["metrics"]) == ["score"]
