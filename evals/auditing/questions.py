"""A run's questions as flat arrays, with the weights that make each auditable metric a weighted sum of scores."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np

from aurora.common.errors import InputError
from evals.records.audit import QUESTION_MEAN
from evals.records.run import Run
from geneval2.prompts.schema import Atom, Prompt
from geneval2.scores.metrics import select_group


class Question(NamedTuple):
    """One atom, asked of one image."""

    seed_index: int
    prompt_index: int
    atom_index: int


class QuestionTable:
    """The questions that the judge scored.

    A refused image scores 0 whoever judges it. So its questions are left out, and a metric's weights then sum to less
    than 1.
    """

    def __init__(self, run: Run) -> None:
        if run.benchmark.question_mean_metric is None:
            raise InputError(
                f"{run.benchmark.title} has no metric that is a mean over questions, so none is auditable."
            )
        self.run = run
        images = product(range(len(run.seeds)), range(len(run.prompts)))
        self.questions: list[Question] = []
        self.refused_questions: list[Question] = []
        for seed_index, prompt_index in images:
            atom_count = len(run.scores[seed_index][prompt_index])  # An omitted image has no scores.
            target = self.refused_questions if run.was_refused(seed_index, prompt_index) else self.questions
            target += [Question(seed_index, prompt_index, atom_index) for atom_index in range(atom_count)]
        self._all_questions = [*self.questions, *self.refused_questions]
        if not self.questions:
            raise InputError(f"The model refused every image of {run.folder}, so there is nothing to audit.")
        scores = [run.scores[seed_index][prompt_index][index] for seed_index, prompt_index, index in self.questions]
        self.scores = np.array(run.benchmark.binarize_scores(scores), dtype=float)

    def get_prompt(self, question: Question) -> Prompt:
        return self.run.prompts[question.prompt_index]

    def get_atom(self, question: Question) -> Atom:
        return self.get_prompt(question).atoms[question.atom_index]

    @property
    def overall_metric(self) -> str:
        """With dependencies, a question's contribution depends on other answers, so one label can't correct it."""
        has_dependencies = any(prompt.has_dependencies for prompt in self.run.prompts)
        return QUESTION_MEAN if has_dependencies else str(self.run.benchmark.question_mean_metric)

    @cached_property
    def overall_weights(self) -> np.ndarray:
        return self.compute_overall_weights(self.questions)

    def compute_overall_weights(self, questions: Sequence[Question]) -> np.ndarray:
        """Give each prompt the same weight, which the questions of all its images share."""
        question_counts = np.bincount([question.prompt_index for question in self._all_questions])
        return 1 / (len(self.run.prompts) * question_counts[[question.prompt_index for question in questions]])

    def compute_metric_weights(self) -> dict[str, np.ndarray]:
        """Return the weights of the overall metric, and of each metric that pools questions, such as a skill."""
        weights = {self.overall_metric: self.overall_weights}
        for name, group in self.run.benchmark.metric_groups.items():
            if group.get_atom_member:
                pooled = self._pool_questions([group.get_atom_member(self.get_atom(q)) for q in self._all_questions])
                members = select_group(self.run.record.metrics, name)
                weights |= {f"{name}/{member}": pooled[member] for member in members if member in pooled}
        return weights

    def compute_topic_weights(self) -> dict[str, np.ndarray]:
        """Return the weights of each topic that the diagnosis calls weak, by KIND/NAME."""
        topics = [self.run.benchmark.get_topic(self.get_atom(question)) for question in self._all_questions]
        pooled = self._pool_questions([topic and "/".join(topic) for topic in topics])
        weaknesses = self.run.record.diagnosis.weaknesses
        keys = [f"{kind}/{name}" for kind, names in weaknesses.items() for name in names]
        return {key: pooled[key] for key in keys if key in pooled}

    def _pool_questions(self, members: Sequence[str | None]) -> dict[str, np.ndarray]:
        """Return equal weights for the questions of each member that has a judged question."""
        masks: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(members)))
        for index, member in enumerate(members):
            if member:
                masks[member][index] = 1
        weights = {member: mask[: len(self.questions)] / mask.sum() for member, mask in masks.items()}
        return {member: values for member, values in weights.items() if values.any()}
