"""Fixtures that the tests of the evaluation commands share."""

from functools import partial

import pytest

from evals import geneval2
from geneval2 import SoftTIFA


@pytest.fixture
def run_evaluation(run_cli, judge_flags):
    """Run `evals.geneval2` with the tiny judge and the test prompts. Return the exit status, stdout and stderr."""
    return partial(run_cli, geneval2, *judge_flags)


@pytest.fixture
def judge(tiny_judge, prompt_file):
    return SoftTIFA(tiny_judge, prompt_file)
