"""A user's function as the judge: what it receives, how its results are scored, and when they are reused."""

import math
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from aurora.common.errors import InputError
from aurora.common.user_code import UserFunction
from evals import evaluate, geneval2
from evals.records.reading import read_run
from geneval2 import Atom, Prompt, SoftTIFA, load_prompts, serve
from geneval2.benchmarks import get_benchmark
from geneval2.judges.pinned import QWEN2_5_VL_7B
from tests import tiny

KITE = Atom("Is there a kite?", "Yes")
COUNT = Atom("How many kites are there?", "one")
# The files are the function's state outside its code.
MODULE = """
import sys
from pathlib import Path

def judge(image, questions):
    with open("calls", "a") as file:
        file.write("x")
    if Path("fault").exists() and len(Path("calls").read_text()) == 6:
        exec(Path("fault").read_text())
    return [float(Path("weights").read_text())] * len(questions)
"""


def score_atoms(function, atoms, **flags):
    [score] = SoftTIFA(function, **flags).score([tiny.make_image(0)], [Prompt("a kite", None, tuple(atoms))])
    return score


def count_calls():
    count = len(Path("calls").read_text())
    Path("calls").write_text("")
    return count


@pytest.fixture
def flags(write_module, prompt_file):
    write_module(MODULE)
    Path("weights").write_text("0.25")
    Path("images").mkdir()
    for index in range(len(load_prompts(prompt_file))):
        tiny.make_image(index).save(f"images/{index}.png")
    return ["--images", "images", "--benchmark-data", prompt_file, "--judge-function", "my_model:judge", "--out", "run"]


@pytest.mark.parametrize(
    ("atom", "reply", "expected"),
    [
        (KITE, " yes, it is.", 1),
        (KITE, "**YES**", 1),
        (KITE, "Yesterday", 0),
        (KITE, "No. Yes.", 0),
        (KITE, "", 0),
        (COUNT, "1 kite", 1),
        (COUNT, "10", 0),
        (COUNT, "1,000", 0),
        (Atom("Which option?", "A"), "A.", 1),
        (Atom("Which option?", "A"), "A cat", 0),
    ],
)
def test_reply_must_start_with_the_answer(atom, reply, expected):
    assert score_atoms(lambda image, questions: [reply], [atom]).atoms == (expected,)


def test_count_in_reply_is_recorded():
    assert score_atoms(lambda image, questions: ["Fourteen.", "Many"], [COUNT, COUNT]).seen == (14, None)


@pytest.mark.parametrize(
    ("benchmark", "text", "expected"),
    [
        ("geneval2", "Is there a kite?", (1, 1, 1)),
        ("oneig-alignment", "Is there a kite?. Please answer 'Yes' or 'No' only.", (1, 0, 0)),
        ("dpg", "Is there a kite?", (0, 1, 0)),
    ],
)
def test_benchmark_sets_question_text_and_comparison(benchmark, text, expected):
    calls = []

    def answer_questions(image, questions):
        calls.append((image.mode, questions, threading.current_thread()))
        return ["Yes", "yes", "Yes."]

    assert score_atoms(answer_questions, [KITE] * 3, benchmark=benchmark).atoms == expected
    assert calls == [("RGB", [text] * 3, threading.current_thread())]


def test_probabilities_are_unchanged_and_answers_are_optional(caplog):
    def answer_questions(image, questions, answers):
        return np.array([0.75 if answer == "one" else 0.125 for answer in answers], np.float32)

    assert score_atoms(answer_questions, [KITE, COUNT]).atoms == (0.125, 0.75)
    assert not caplog.text
    score_atoms(lambda image, questions: [0.5], [COUNT])
    assert "parameter `answers`" in caplog.text


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "must return a list"),
        ("y", "must return a list"),
        ({"Is there a kite?": "yes"}, "must return a list"),
        (["yes", "yes"], "2 results for 1 questions"),
        *(([value], "a probability from 0 to 1") for value in (math.nan, 1.5, -0.1, None, ["yes"], b"yes")),
    ],
)
def test_invalid_results_are_rejected(returned, message):
    with pytest.raises(InputError, match=message):
        score_atoms(lambda image, questions: returned, [KITE])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--judge", "owner/model"], "--judge has no effect"),
        (["--backend", "plain"], "--backend has no effect"),
        (["--judge-memory", 4], "--judge-memory has no effect"),
        (["--batch-size", 4], "--batch-size has no effect"),
        (["--answer-rule", "first-token"], "has no tokens"),
        (["--judge-function", "my_model:Path.cwd"], "must take (image, questions)"),
        (["--judge-function", "my_model:sys"], "must name a function"),
        (["--judge-function", "my_model.py"], "--judge-function takes package.module:function"),
    ],
)
def test_bad_flags_are_rejected(run_cli, flags, arguments, message):
    status, _, err = run_cli(geneval2, *flags, *arguments)
    assert status == 2 and message in err


@pytest.mark.parametrize("fault", ["sys.exit(0)", "1 / 0"])
def test_failure_loses_no_finished_answers(run_cli, flags, fault):
    Path("fault").write_text(fault)
    assert run_cli(geneval2, *flags)[0] == 2
    assert count_calls() == 6
    Path("fault").unlink()
    assert run_cli(geneval2, *flags)[0] == 0
    assert count_calls() == 3 + 3  # Three of the five finished images are checked again.


@pytest.mark.slow
def test_changed_function_never_gets_old_answers(run_cli, flags, write_module):
    def rerun_command(*arguments):
        status, _, err = run_cli(geneval2, *flags, *arguments)
        assert status == 0, err
        return count_calls(), read_run(Path("run"))

    _, first = rerun_command()
    Path("weights").write_text("0.5")
    status, _, err = run_cli(geneval2, *flags)
    assert status == 2 and "no longer gives its cached answers" in err and count_calls() == 1

    assert rerun_command("--judge-version", first.provenance.judge.revision)[0] == 0
    call_count, relabeled = rerun_command("--judge-version", "2")
    assert call_count == 8 and relabeled.scores[0][0][0] == 0.5

    write_module(MODULE + "# An edit.")
    call_count, edited = rerun_command()
    assert call_count == 8 and not edited.provenance.judge.has_same_weights(first.provenance.judge)


def test_checksum_covers_lazily_imported_modules(write_module):
    write_module("def judge(image, questions):\n    from helpers.settings import THRESHOLD")
    Path("helpers").mkdir()
    checksums = set()
    for threshold in (1, 2, 2):
        Path("helpers/settings.py").write_text(f"THRESHOLD = {threshold}")
        checksums.add(UserFunction.from_reference("my_model:judge", "--judge-function").hash_code())
    assert len(checksums) == 2


def test_checksum_distinguishes_functions_of_one_module():
    def create_judge(reply):
        return lambda image, questions: [reply]

    functions = [create_judge("yes"), create_judge("no"), create_judge("no"), lambda *_: ["yes"], lambda *_: ["no"]]
    functions += [partial(score_atoms, threshold=1), partial(score_atoms, threshold=2)]
    assert len({UserFunction.from_reference(function, "judge").hash_code() for function in functions}) == 6


def test_function_is_never_official_and_inexact_replies_warn(caplog):
    judge = SoftTIFA(
        lambda image, questions: ["Yes."], benchmark="oneig-alignment", judge_version=QWEN2_5_VL_7B.revision
    )
    prompts = [Prompt("a kite", None, (KITE,))]
    run = evaluate(
        lambda texts: [tiny.make_image(0)], judge=judge, benchmark="oneig-alignment", benchmark_data=prompts, seeds=[0]
    )
    assert not get_benchmark("oneig-alignment").is_official_judge(run.provenance.judge)
    assert "1 replies such as 'Yes.' score 0" in caplog.text


@pytest.mark.parametrize(("version", "fingerprint_count"), [(None, 2), ("1", 1)])
def test_restarted_server_reuses_answers_only_with_a_version(version, fingerprint_count):
    backend = SoftTIFA(lambda image, questions: [], judge_version=version).cached_judge.backend
    assert len({serve._build_server_info(backend).fingerprint for _ in range(2)}) == fingerprint_count


@pytest.mark.slow
def test_command_does_not_import_torch(flags):
    code = (
        "import sys; from aurora.common.cli import run_command; from evals.geneval2 import Options, main; "
        "assert run_command(main, Options) == 0; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *map(str, flags)], check=True)
