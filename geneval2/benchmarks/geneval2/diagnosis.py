"""Error analysis: scores by count, attribute, relation and object, and the findings that open a report."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Self, override

import numpy as np
import scipy

from geneval2.benchmarks.base import CountOutcomes, Diagnosis, Topic, TopicKind, join_names
from geneval2.benchmarks.geneval2.metrics import GM, compute_gm_if_perfect, list_skills
from geneval2.prompts.schema import NUMBER_WORDS, Atom, Prompt
from geneval2.scores.metrics import Estimate, PromptScores, compute_standard_error, estimate_interval
from geneval2.scores.score_lists import ScoreLists, SeenLists
from geneval2.scores.significance import SIGNIFICANCE_LEVEL

TOPIC_KINDS = {
    "count": TopicKind(plot_name="counts", is_ordinal=True),
    "attribute": TopicKind(plot_name="attributes"),
    "relation": TopicKind(label_format='"{}"'),
    "object": TopicKind(),
}
KIND_OF_SKILL = {"position": "relation", "verb": "relation"}

_COUNT_QUESTION = re.compile(r"how many (?P<noun>.+?) are in the image\?")
# The benchmark forms every plural with an s. "relation" precedes "attribute", whose pattern it could also match.
_QUESTIONS = {
    "object": re.compile(r"are there any (?P<name>.+?)s? in the image\?"),
    "relation": re.compile(r"(?:is|are) the \w+ (?P<name>\w+(?: \w+){0,3}) the \w+\?"),
    "attribute": re.compile(r"(?:is|are) the \w+ (?P<name>[\w-]+)\?"),
}


@lru_cache(1 << 14)
def get_topic(atom: Atom) -> Topic | None:
    """Parse the topic from the question. Return None if it has another form, or one that contradicts its skill."""
    question = atom.question.strip().lower()
    topic = None
    if atom.count is not None and question.startswith("how many"):
        topic = Topic("count", NUMBER_WORDS[atom.count])
    elif atom.bare_answer == "yes":
        matches = ((kind, pattern.fullmatch(question)) for kind, pattern in _QUESTIONS.items())
        topic = next((Topic(kind, match["name"]) for kind, match in matches if match), None)
    if topic and atom.skill and KIND_OF_SKILL.get(atom.skill, atom.skill) != topic.kind:
        return None
    return topic


def _get_sort_key(topic: Topic) -> tuple[int, int, str]:
    """Order by kind, then counts numerically and other topics alphabetically."""
    count = NUMBER_WORDS.index(topic.name) if topic.kind == "count" else 0
    return list(TOPIC_KINDS).index(topic.kind), count, topic.name


class AtomTable:
    """All of a run's atoms in flat arrays, so that any subset can be averaged."""

    def __init__(self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> None:
        atoms = [atom for prompt in prompts for atom in prompt.atoms]
        self._scores = np.array([np.concatenate(lists) for lists in scores])  # (seeds, atoms)
        self._starts = np.cumsum([0, *(len(prompt.atoms) for prompt in prompts[:-1])])
        self._atomicities = np.array([prompt.atomicity or 0 for prompt in prompts])
        _, self._skill_ids = np.unique([str(atom.skill) for atom in atoms], return_inverse=True)  # For a fast `isin`.
        self._kinds, self._names = np.array([get_topic(atom) or Topic("", "") for atom in atoms]).T
        self.topics = sorted(set(filter(None, map(get_topic, atoms))), key=_get_sort_key)

    def get_topic_scores(self, topic: Topic) -> PromptScores:
        """Return the mean score of the topic's atoms, pooled across prompts as for a skill."""
        return self._average_atoms(self._get_mask(topic))

    def get_peer_scores(self, topic: Topic) -> PromptScores | None:
        """Pool the other topics of the same kind and skill, so that a verb is compared with verbs, not positions."""
        mask = self._get_mask(topic)
        peers = (self._kinds == topic.kind) & np.isin(self._skill_ids, self._skill_ids[mask]) & ~mask
        return self._average_atoms(peers) if peers.any() else None

    def _get_mask(self, topic: Topic) -> np.ndarray:
        return (self._kinds == topic.kind) & (self._names == topic.name)

    def _average_atoms(self, atom_mask: np.ndarray) -> PromptScores:
        totals = np.add.reduceat(self._scores * atom_mask, self._starts, axis=1)  # (seeds, prompts)
        weights = np.add.reduceat(atom_mask.astype(float), self._starts)  # (prompts,)
        prompt_mask = weights > 0
        return PromptScores(totals[:, prompt_mask], weights[prompt_mask], self._atomicities[prompt_mask])


def find_weak_topics(table: AtomTable) -> list[Topic]:
    """Return the topics that score significantly below their peers.

    Among 40 objects, one is always the worst by chance. So each topic gets a one-sided t-test, with a Bonferroni
    correction over all topics.
    """
    weak_topics = []
    for topic in table.topics:
        scores = table.get_topic_scores(topic)
        peers = table.get_peer_scores(topic)
        if peers is None or (prompt_count := min(len(scores.weights), len(peers.weights))) < 2:
            continue
        # A few atoms can agree by chance, so their variance is floored at that of their peers.
        peer_error = compute_standard_error(peers)
        error = max(compute_standard_error(scores), peer_error * np.sqrt(peers.weights.sum() / scores.weights.sum()))
        critical_value = scipy.stats.t.isf(SIGNIFICANCE_LEVEL / len(table.topics), prompt_count - 1)
        if peers.value - scores.value > max(critical_value * np.hypot(error, peer_error), 1e-9):
            weak_topics.append(topic)
    return weak_topics


def tally_count_outcomes(
    prompts: Sequence[Prompt], scores: Sequence[ScoreLists], seen: Sequence[SeenLists]
) -> CountOutcomes | None:
    """Compare the predicted counts in `seen` with the requested ones. It and `scores` are [seed][prompt][atom]."""
    frequencies: dict[int, Counter[int]] = defaultdict(Counter)
    for seed_scores, seed_counts in zip(scores, seen, strict=True):
        for prompt, atom_scores, counts in zip(prompts, seed_scores, seed_counts, strict=True):
            failed = {get_topic(atom) for atom, score in zip(prompt.atoms, atom_scores, strict=True) if score < 0.5}
            for atom, count in zip(prompt.atoms, counts, strict=True):
                if count is None or atom.count is None:
                    continue
                match = _COUNT_QUESTION.fullmatch(atom.question.strip().lower())
                is_absent = match is not None and Topic("object", match["noun"].removesuffix("s")) in failed
                frequencies[atom.count][0 if is_absent else count] += 1
    if not frequencies:
        return None
    rows = {count: dict(sorted(row.items())) for count, row in sorted(frequencies.items())}
    return CountOutcomes.from_frequencies(rows)


@dataclass(frozen=True, kw_only=True)
class GenEval2Diagnosis(Diagnosis):
    gm_if_perfect: dict[str, Estimate] = field(default_factory=dict)  # For each skill.

    @override
    def recompute_from_scores(
        self,
        prompts: Sequence[Prompt],
        scores: Sequence[ScoreLists],
        seen: Sequence[SeenLists] | None,
        lower_bounds: Collection[str],
    ) -> Self:
        """Estimate each topic's score, find the weak topics, and estimate how much GM each skill costs."""
        table = AtomTable(prompts, scores)
        breakdown: dict[str, dict[str, Estimate]] = {}
        for topic in table.topics:
            breakdown.setdefault(topic.kind, {})[topic.name] = estimate_interval(table.get_topic_scores(topic))
        weaknesses: dict[str, list[str]] = {}
        for kind, name in sorted(find_weak_topics(table), key=lambda topic: breakdown[topic.kind][topic.name].value):
            weaknesses.setdefault(kind, []).append(name)
        skills = [] if GM in lower_bounds else list_skills(prompts)
        gm_if_perfect = {skill: estimate_interval(compute_gm_if_perfect(prompts, scores, skill)) for skill in skills}
        counting = tally_count_outcomes(prompts, scores, seen) if seen else self.counting
        return replace(self, breakdown=breakdown, weaknesses=weaknesses, gm_if_perfect=gm_if_perfect, counting=counting)

    @override
    def list_findings(self, metrics: Mapping[str, Estimate], judge_errors: Collection[str] = ()) -> list[str]:
        """Describe the errors that the judge reports, starting with the skill that costs the most GM."""
        skills = [skill for skill in self.gm_if_perfect if f"skills/{skill}" not in judge_errors]
        skills.sort(key=lambda skill: -self.gm_if_perfect[skill].value)
        sentences = [self._describe_gm_if_perfect(metrics[GM], skills)] if skills else []
        for kind in dict.fromkeys([*(KIND_OF_SKILL.get(skill, skill) for skill in skills), *self.breakdown]):
            if weak_names := [name for name in self.weaknesses.get(kind, []) if f"{kind}/{name}" not in judge_errors]:
                sentences.append(self._describe_weaknesses(kind, weak_names))
            if kind == "count" and self.counting and "skills/count" not in judge_errors:
                sentences += filter(None, [_describe_count_errors(self.counting)])
        if self.breakdown and not self.weaknesses:
            sentences.append(
                "No count, attribute, relation or object scores significantly below the others of its kind."
            )
        return sentences

    @override
    def get_extra_columns(self, group: str) -> dict[str, dict[str, Estimate]]:
        return {"GM if it were perfect": self.gm_if_perfect} if group == "skills" and self.gm_if_perfect else {}

    def _describe_gm_if_perfect(self, gm: Estimate, skills: Sequence[str]) -> str:
        first, *others = skills
        values = {skill: f"{estimate.value:.1f}" for skill, estimate in self.gm_if_perfect.items()}
        text = f"If the judge accepted every {first}, GM would rise from {gm.value:.1f} to {values[first]}."
        if others:
            text += f" With every {others[0]} accepted, it would be {values[others[0]]}."
        return text

    def _describe_weaknesses(self, kind: str, weak_names: Sequence[str]) -> str:
        estimates = self.breakdown[kind]
        label_format = TOPIC_KINDS[kind].label_format
        labels = {name: f"{label_format.format(name)} ({estimates[name].value:.1f})" for name in estimates}
        weak = [labels[name] for name in weak_names]
        best = max(estimates, key=lambda name: estimates[name].value)
        subject = f"The weak {kind}s are" if len(weak) > 1 else f"The one weak {kind} is"
        return f"{subject} {join_names(weak)}. The highest score is for {labels[best]}."


def _describe_count_errors(outcomes: CountOutcomes) -> str | None:
    errors = Counter({"too many": outcomes.too_many, "too few": outcomes.too_few, "a missing object": outcomes.missing})
    if not errors.total():
        return None
    causes = [f"{cause} in {frequency}" for cause, frequency in errors.most_common() if frequency]
    question_count = errors.total() + outcomes.right
    return f"The judge rejects {errors.total()} of {question_count} counts: it sees {join_names(causes)}."
