"""Verify that a run's score depends on prompt following, by judging some of its images against other prompts."""

import random
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed, InputError
from aurora.common.files import write_json
from aurora.common.records import to_json
from evals.records.output_directory import lock_output_directory
from evals.records.reading import read_run
from evals.run.flags import JudgeOptions
from geneval2.benchmarks.geneval2.metrics import AM, compute_metrics
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.metrics import estimate_interval

MIN_GAP = 20  # The minimum gap in AM, in points.


@dataclass(frozen=True, kw_only=True)
class Options(JudgeOptions):
    run_folder: Path
    """A run directory that has its images."""
    limit: int = 64
    out: Path = Path("results/shuffle-check.json")


def main(options: Options) -> None:
    run = read_run(options.run_folder)
    if not run.images:
        raise InputError(f"{run.folder} has no images.")
    indices = PromptSubset(run.prompts, options.limit).indices
    random.Random(0).shuffle(indices)
    prompts = [run.prompts[index] for index in indices]
    images = [run.images[0][index] for index in indices]
    judge = CachedJudge(options.resolve_judge(), options.batch_size)
    am = {}
    with lock_output_directory(run.folder):
        for name, paths in {"matched": images, "shuffled": images[1:] + images[:1]}.items():
            answers = judge.score(
                run.folder, [ImageQuestions(path, p.atoms) for path, p in zip(paths, prompts, strict=True)]
            )
            am[name] = compute_metrics(prompts, [[[answer.probability for answer in atoms] for atoms in answers]])[AM]
    gap = estimate_interval(am["matched"].subtract_paired(am["shuffled"]), lower_limit=-100)
    figures = {f"am_{name}": sample.value for name, sample in am.items()} | {"gap": asdict(gap), "target": MIN_GAP}
    provenance = {"notice": run.record.notice, "prompts": len(indices), "source": run.provenance.source.sha256}
    write_json(options.out, provenance | {"judge": to_json(judge.spec.to_record())} | figures)
    print(options.out.read_text())
    if gap.value < MIN_GAP:
        raise CheckFailed(f"AM is only {gap.value:.1f} points higher than with shuffled images. Expected {MIN_GAP}.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
