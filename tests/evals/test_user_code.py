"""A user's function can't change the exit status, the output directory or which module is scored."""

import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from evals import evaluate, geneval2
from evals.records.reading import read_run
from geneval2 import InputError, SoftTIFA, load_prompts
from tests import tiny

REPOSITORY = Path(__file__).parents[2]
MODEL = """
import atexit, os, sys
from tests import tiny
{at_import}

def generate(prompts, seeds):
    {at_call}
    return [tiny.make_image(seed) for seed in seeds]
"""


@pytest.mark.parametrize("code", [("sys.exit()", "pass"), ("pass", "sys.exit(0)")])
def test_sys_exit_gives_status_2(run_cli, judge_flags, write_module, code):
    write_module(MODEL.format(at_import=code[0], at_call=code[1]))
    status, _, err = run_cli(geneval2, "--generator", "my_model:generate", *judge_flags)
    assert status == 2 and "called sys.exit" in err


def test_sys_exit_in_evaluate_is_an_input_error(judge):
    with pytest.raises(InputError, match="called sys.exit"):
        evaluate(lambda prompts: sys.exit(0), judge=judge)


@pytest.mark.slow
@pytest.mark.parametrize("at_import", ["os._exit(0)", "atexit.register(os._exit, 0); raise ValueError('no weights')"])
def test_os_exit_gives_status_2(judge_flags, at_import):
    Path("my_model.py").write_text(MODEL.replace("from tests import tiny", "").format(at_import=at_import, at_call=""))
    command = [sys.executable, "-m", "geneval2", "run", "--generator", "my_model:generate", *map(str, judge_flags)]
    assert subprocess.run(command, env=os.environ | {"PYTHONPATH": str(REPOSITORY)}).returncode == 2


@pytest.mark.slow
def test_chdir_is_isolated(run_cli, judge_flags, write_module, tmp_path):
    Path("weights").mkdir()
    tiny.make_image(0).save("weights/0.png")
    write_module(MODEL.format(at_import="os.chdir('weights')", at_call="return ['0.png'] * len(prompts)"))
    assert run_cli(geneval2, "--generator", "my_model:generate", *judge_flags, "--limit", 1, "--out", "out")[0] == 0
    assert Path.cwd() == tmp_path and Path("out/summary.json").exists() and not Path("weights/out").exists()


def test_local_module_has_priority_and_sys_path_is_isolated(run_cli, judge_flags, write_module, monkeypatch):
    Path("installed").mkdir()
    Path("installed/my_model.py").write_text("raise ValueError('an older copy')")
    monkeypatch.syspath_prepend("installed")
    first_entry = sys.path[0]
    write_module(MODEL.format(at_import="sys.path.insert(0, 'vendor')", at_call="assert sys.path[0] == 'vendor'"))
    assert run_cli(geneval2, "--generator", "my_model:generate", *judge_flags, "--limit", 1)[0] == 0
    assert sys.path[0] == first_entry


def test_shadowed_module_is_rejected(run_cli, judge_flags):
    Path("random.py").write_text("def sample(prompts): ...")
    status, _, err = run_cli(geneval2, "--generator", "random:sample", *judge_flags)
    assert status == 2 and "another random is already loaded" in err


def create_model(create_images, failing_call=None):
    """Return a function that fails at its call index `failing_call`, and the list of prompts that it was given."""
    seen_prompts = []
    calls = count()

    def generate_images(prompts, seeds):
        if next(calls) == failing_call:
            raise RuntimeError("injected failure")
        seen_prompts.extend(prompts)
        return create_images(seeds)

    return generate_images, seen_prompts


def count_images_after_failure(judge, create_images):
    with pytest.raises(RuntimeError, match="injected failure"):
        evaluate(create_model(create_images, failing_call=3)[0], judge=judge, batch_size=2, out="out")
    generate, seen_prompts = create_model(create_images)
    evaluate(generate, judge=judge, batch_size=2, out="out")
    return len(seen_prompts)


@pytest.mark.slow
def test_batch_seeded_function_resumes(judge):
    def create_images(seeds):
        return [tiny.make_image(seeds[0] + index) for index in range(len(seeds))]

    assert count_images_after_failure(judge, create_images) == 4 + 2


@pytest.mark.slow
def test_nondeterministic_function_restarts(judge):
    rng = np.random.default_rng(0)
    assert (
        count_images_after_failure(judge, lambda seeds: [tiny.make_image(rng.integers(10**6)) for _ in seeds]) == 2 + 8
    )


@pytest.mark.slow
def test_changed_helper_module_restarts_run(run_cli, judge_flags, write_module):
    arguments = ["--generator", "my_model:generate", *judge_flags, "--batch-size", 2, "--out", "out"]
    Path("my_helper.py").write_text("CALL_LIMIT = 3")
    at_call = "import my_helper; calls.append(1); assert len(calls) < my_helper.CALL_LIMIT"
    write_module(MODEL.format(at_import="calls = []", at_call=at_call))
    assert run_cli(geneval2, *arguments)[0] == 2
    del sys.modules["my_helper"]
    Path("my_helper.py").write_text("CALL_LIMIT = 300")
    status, _, err = run_cli(geneval2, *arguments)
    assert status == 0 and "my_helper has changed" in err and "Generating 8 images" in err


def test_judge_overriding_score_is_rejected(tiny_judge):
    class Ensemble(SoftTIFA):
        def score(self, images, prompts):
            return []

    with pytest.raises(InputError, match="overrides score"):
        evaluate(lambda prompts: [], judge=Ensemble(tiny_judge))


@pytest.mark.slow
def test_evaluate_accepts_judge_name_and_prompt_list(tiny_judge, prompt_file, judge):
    def generate_images(prompts, seeds):
        return [tiny.make_image(seed) for seed in seeds]

    run = evaluate(generate_images, judge=str(tiny_judge), benchmark_data=load_prompts(prompt_file), limit=2)
    assert read_run(run.folder).scores == evaluate(generate_images, judge=judge, limit=2).scores
