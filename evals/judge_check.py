"""Check that a judge distinguishes true from false statements about synthetic images with known answers."""

import logging
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed, InputError
from aurora.common.files import write_file
from aurora.common.hashing import hash_json
from aurora.common.image_io.formats import encode_png
from aurora.common.records import to_json
from evals.records.output_directory import DirectoryKind, get_default_directory, lock_output_directory
from evals.run.flags import JudgeOptions
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.spec import JudgeRecord
from geneval2.prompts.schema import SKILLS

if TYPE_CHECKING:
    from evals.reports.blocks import Block
    from geneval2.synthetic.probes import Probe

logger = logging.getLogger(__name__)

MIN_AUROC = 0.8
MIN_SCENE_COUNT = 14  # With fewer, some object count would have no image.


@dataclass(frozen=True, kw_only=True)
class Options(JudgeOptions):
    scenes: int = 56
    """The number of synthetic images."""
    seed: int = 0
    """The random seed of the synthetic images."""
    blank: bool = False
    """A control: show blank images, on which every skill should fail."""
    out: Path | None = None
    """The output directory. By default, one under runs/."""


@dataclass(frozen=True, kw_only=True)
class Separation:
    """How well the judge's scores separate one skill's true atoms from its false ones."""

    auroc: float  # The probability that a true atom outscores a false one, with ties counted as half.
    mean_true: float
    mean_false: float
    true: int  # The number of true atoms.
    false: int
    passed: bool


@dataclass(frozen=True, kw_only=True)
class JudgeCheck:
    judge: JudgeRecord
    scenes: int
    seed: int
    blank: bool
    skills: dict[str, Separation]
    not_gated: dict[str, Separation]
    not_tested: dict[str, str]  # For each skill, what synthetic images can't show.


def compute_separation(true: list[float], false: list[float]) -> Separation:
    from scipy.stats import mannwhitneyu

    auroc = float(mannwhitneyu(true, false, method="asymptotic").statistic / (len(true) * len(false)))
    return Separation(
        auroc=auroc,
        mean_true=100 * sum(true) / len(true),
        mean_false=100 * sum(false) / len(false),
        true=len(true),
        false=len(false),
        passed=auroc >= MIN_AUROC,
    )


def score_probes(probes: Sequence["Probe"], blank: bool, judge: CachedJudge, directory: Path) -> dict[str, Separation]:
    from PIL import Image

    items = []
    for index, probe in enumerate(probes):
        path = directory / "scenes" / f"{index}.png"
        write_file(path, encode_png(Image.new("RGB", probe.image.size, "white") if blank else probe.image))
        items.append(ImageQuestions(path, [*probe.true_atoms, *probe.false_atoms]))
    judge.validate_atoms({atom for item in items for atom in item.atoms})

    true: dict[str, list[float]] = defaultdict(list)
    false: dict[str, list[float]] = defaultdict(list)
    for probe, item, answers in zip(probes, items, judge.score(directory, items), strict=True):
        for atom, answer in zip(item.atoms, answers, strict=True):
            (true if atom in probe.true_atoms else false)[str(atom.skill)].append(answer.probability)
    return {skill: compute_separation(true[skill], false[skill]) for skill in true}


def build_report(check: JudgeCheck) -> list["Block"]:
    from evals.reports.blocks import Heading, Notice, Table

    rows = []
    for skill in [*SKILLS, *check.not_gated]:
        cells = ["–", "–", "–", "–", "not tested"]
        if row := (check.skills | check.not_gated).get(skill):
            outcome = "not gated" if skill in check.not_gated else "pass" if row.passed else "FAIL"
            cells = [f"{row.auroc:.3f}", f"{row.mean_true:.1f}", f"{row.mean_false:.1f}"]
            cells += [f"{row.true} + {row.false}", outcome]
        rows.append([skill, *cells, check.not_tested.get(skill, "")])
    return [
        Heading(f"Judge check: {check.judge.name}", 1),
        *([Notice("Control run on blank images.")] if check.blank else []),
        f"{check.scenes} synthetic images, {check.judge.answer_rule} rule. A skill needs AUROC {MIN_AUROC}. "
        "Position is gated on left and right only, since flat sprites can't show one thing resting on another. "
        "Passing shows that the judge uses the image, not that its scores are comparable with the official judge's.",
        Table(["Skill", "AUROC", "True (%)", "False (%)", "Atoms", "Result", "Not tested"], rows),
    ]


def main(options: Options) -> None:
    from evals.reports.blocks import to_terminal
    from evals.reports.output import write_results
    from geneval2.synthetic.probes import UNTESTED_SKILLS, VERTICAL_SKILL, make_probes

    if options.scenes < MIN_SCENE_COUNT:
        raise InputError(f"--scenes must be at least {MIN_SCENE_COUNT}, to cover every count, not {options.scenes}.")
    probes = make_probes(options.scenes, options.seed)
    judge = CachedJudge(options.resolve_standalone_judge(), options.batch_size)
    record = judge.spec.to_record()
    key = hash_json([to_json(record), options.scenes, options.seed, options.blank])
    directory = options.out or get_default_directory("judge-check", key)
    with lock_output_directory(directory, DirectoryKind.JUDGE_CHECK):
        separations = score_probes(probes, options.blank, judge, directory)
        check = JudgeCheck(
            judge=record,
            scenes=options.scenes,
            seed=options.seed,
            blank=options.blank,
            skills={skill: separations[skill] for skill in SKILLS if skill in separations},
            not_gated={VERTICAL_SKILL: separations[VERTICAL_SKILL]},
            not_tested=UNTESTED_SKILLS,
        )
        report = build_report(check)
        write_results(directory, DirectoryKind.JUDGE_CHECK, to_json(check), report)
    print(to_terminal(report))
    logger.info(f"\nWrote {directory}")
    if failed := [skill for skill, row in check.skills.items() if not row.passed]:
        raise CheckFailed(f"AUROC is under {MIN_AUROC} for: {', '.join(failed)}.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
