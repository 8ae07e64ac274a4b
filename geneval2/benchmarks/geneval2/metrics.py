"""GM, AM and the scores by skill and by atomicity, as the official analysis computes them."""

from collections.abc import Sequence

import numpy as np

from geneval2.benchmarks.base import MetricGroup
from geneval2.benchmarks.geneval2.grammar import ATOMICITIES
from geneval2.prompts.schema import SKILLS, Prompt, apply_dependencies
from geneval2.scores.metrics import PromptScores, geometric_mean
from geneval2.scores.score_lists import ScoreLists

GM = "gm"
AM = "am"
METRIC_GROUPS = {
    "skills": MetricGroup(
        column="Skill",
        title="Soft-TIFA by skill",
        axis="Mean atom score (%)",
        caption="Skills are mean atom scores.",
        card_heading="By skill (atom level)",
        members=SKILLS,
        get_atom_member=lambda atom: atom.skill,
    ),
    "atomicity": MetricGroup(
        column="Atomicity",
        title="Soft-TIFA GM by atomicity",
        axis="GM (%)",
        label_format="atomicity {}",
        caption="Atomicities are GMs.",
        card_heading="By atomicity (GM)",
        members=tuple(map(str, ATOMICITIES)),
        is_ordinal=True,
        has_twin_gap=False,
        get_prompt_member=lambda prompt: str(prompt.atomicity or ""),
    ),
}


def list_skills(prompts: Sequence[Prompt]) -> list[str]:
    """Return the skills of `prompts`, official ones first, or none unless every prompt has skills."""
    if not all(prompt.has_skills for prompt in prompts):
        return []
    skills = {atom.skill for prompt in prompts for atom in prompt.atoms if atom.skill}
    return [skill for skill in SKILLS if skill in skills] + sorted(skills - set(SKILLS))


def compute_metrics(prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> dict[str, PromptScores]:
    """Aggregate `scores`, indexed as [seed][prompt][atom]. A metric group is omitted unless it covers every prompt."""
    has_atomicities = all(prompt.atomicity is not None for prompt in prompts)
    atomicities = np.array([prompt.atomicity if has_atomicities else 0 for prompt in prompts])
    skills = list_skills(prompts)
    scores_by_prompt = dict(zip(range(len(prompts)), zip(*scores, strict=True), strict=True))
    gms, ams = np.zeros((2, len(scores), len(prompts)))
    skill_totals = np.zeros((len(skills), len(scores), len(prompts)))
    skill_atom_counts = np.zeros((len(skills), len(prompts)))

    # Prompts with the same number of atoms form one array, which is much faster than an array for each prompt.
    atom_counts = np.array([len(prompt.atoms) for prompt in prompts])
    for atom_count in np.unique(atom_counts):
        indices = np.flatnonzero(atom_counts == atom_count).tolist()
        values = np.array([scores_by_prompt[index] for index in indices], dtype=float)  # (prompts, seeds, atoms)
        counted = values.copy()
        for row, index in enumerate(indices):
            if prompts[index].has_dependencies:
                counted[row] = [apply_dependencies(prompts[index].atoms, image) for image in values[row]]
        gms[:, indices] = geometric_mean(counted).T
        ams[:, indices] = counted.mean(-1).T
        atom_skills = np.array([[atom.skill for atom in prompts[index].atoms] for index in indices], dtype=object)
        for skill_index, skill in enumerate(skills):
            mask = atom_skills == skill  # (prompts, atoms)
            skill_totals[skill_index][:, indices] = (values @ mask[..., None])[..., 0].T
            skill_atom_counts[skill_index, indices] = mask.sum(1)

    def build_scores(totals: np.ndarray, weights: np.ndarray) -> PromptScores:
        mask = weights > 0
        return PromptScores(totals[:, mask], weights[mask].astype(float), atomicities[mask])

    ones = np.ones(len(prompts))
    metrics = {GM: build_scores(gms, ones), AM: build_scores(ams, ones)}
    for skill, totals, weights in zip(skills, skill_totals, skill_atom_counts, strict=True):
        metrics[f"skills/{skill}"] = build_scores(totals, weights)
    if has_atomicities:
        for atomicity in np.unique(atomicities):
            metrics[f"atomicity/{atomicity}"] = build_scores(gms, atomicities == atomicity)
    return metrics


def compute_gm_if_perfect(prompts: Sequence[Prompt], scores: Sequence[ScoreLists], skill: str) -> PromptScores:
    """Compute GM with the score of every atom of `skill` set to 1."""

    def set_skill_to_one(lists: ScoreLists) -> ScoreLists:
        return [
            [1.0 if atom.skill == skill else score for atom, score in zip(prompt.atoms, atom_scores, strict=True)]
            for prompt, atom_scores in zip(prompts, lists, strict=True)
        ]

    return compute_metrics(prompts, list(map(set_skill_to_one, scores)))[GM]
