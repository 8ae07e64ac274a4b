"""Check which claims of a run directory hold, and exit with status 1 if one fails. The run is never modified.

The metrics and checksums are recomputed, and a random sample of the images is judged again. Given the model, a sample
is also generated again.
"""

import secrets
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import tyro

from aurora.common.cli import run_command
from aurora.common.devices import choose_device
from aurora.common.distributed import get_world_size
from aurora.common.errors import CheckFailed, InputError, RetryableError
from evals.records.run import Run
from evals.records.source import SuppliedRecord
from evals.reports.blocks import collapse_whitespace
from evals.verification import images, judging
from evals.verification.claims import Claim, Status
from evals.verification.files import check_files
from evals.verification.models import MODEL_HINT, ModelFlags, check_weights, create_model_source
from evals.verification.recomputation import check_derived_values, describe_declarations
from evals.verification.regeneration import check_generation
from geneval2.judges.cache import CachedJudge


@dataclass(frozen=True, kw_only=True)
class Options(ModelFlags, judging.RecordedJudgeFlags):
    directory: tyro.conf.Positional[Path]
    """A finished run's directory."""
    sample: int = 32
    """The number of images to judge again, and to generate again. With 0, no judge or model is loaded."""
    seed: int | None = None
    """Repeat the sample of an earlier verification. By default, the sample is unpredictable."""
    images: Path | None = None
    """A directory with the run's images, if they are neither in the run nor at their recorded paths."""
    benchmark_data: Path | None = None
    """The prompt file or data directory, if the run lacks benchmark.jsonl or has a subset of the official prompts."""
    published_file: tuple[Path, ...] = ()
    """The published rows that the run was checked against, if they are not built in."""


def validate_flags(options: Options) -> None:
    if options.sample < 0:
        raise InputError(f"--sample must be 0 or more, not {options.sample}.")
    if (options.select_source_kind() or options.names_judge) and not options.sample:
        raise InputError("A model or a judge has no effect with --sample 0. Leave it out.")
    if get_world_size() > 1:
        raise InputError("Verification runs in one process. Start it without torchrun.")


def find_judge(options: Options, run: Run) -> CachedJudge | str:
    """Return the run's judge, or the reason why there is none. An error of a judge that the user named is raised."""
    record = run.provenance.judge
    if run.provenance.source.kind == "scores" or not record:
        if options.names_judge:
            raise InputError("The run's scores were supplied, so it has no images to judge. Leave out the judge.")
        return "The scores were supplied, so the run has no images to judge."
    if not options.sample:
        return "--sample is 0."
    judged = judging.list_judged_images(run)
    if not (options.select_source_kind() or any(image.path.is_file() for image in judged)):
        return images.describe_missing_images(len(judged), len(judged))
    try:
        return judging.create_recorded_judge(options, run.benchmark, record)
    except (InputError, RetryableError) as error:
        if options.names_judge:
            raise
        return str(error)


def check_run(options: Options, run: Run, seed: int, work_directory: Path) -> Iterator[Claim]:
    """Yield the claims that need the prompts and scores. The caches in the new `work_directory` start empty."""
    if options.images:
        run = images.relocate_images(run, options.images)
    source = None
    if kind := options.select_source_kind():
        source = create_model_source(options, kind, run, choose_device(options.device))
    yield from check_derived_values(run, options.published_file)
    if run.provenance.source.kind != "scores":
        yield from images.check_images(run, work_directory / "previews")

    judge = find_judge(options, run)
    judged = judging.list_judged_images(run)
    if isinstance(judge, str):
        yield Claim(judging.CLAIM_NAME, Status.NOT_CHECKED, judge)
    elif any(image.path.is_file() for image in judged):
        yield judging.check_scores(run, judge, options.sample, seed, work_directory)
    else:
        yield Claim(judging.CLAIM_NAME, Status.NOT_CHECKED, images.describe_missing_images(len(judged), len(judged)))

    if source:
        yield check_weights(run, source)
        usable_judge = None if isinstance(judge, str) else judge
        arguments = (options.sample, seed, work_directory / "generated", options.batch_size)
        yield from check_generation(run, source, usable_judge, *arguments)
    elif isinstance(run.provenance.source, SuppliedRecord):
        yield Claim("model", Status.NOT_CHECKED, "The run used supplied files, so it records no weights or seeds.")
    else:
        yield Claim("model", Status.NOT_CHECKED, f"The weights, settings and seeds need the model. {MODEL_HINT}")
    yield describe_declarations(run)


def check_directory(options: Options, seed: int) -> Iterator[Claim]:
    claims, run = check_files(options.directory, options.benchmark_data)
    yield from claims
    if run:
        with TemporaryDirectory() as work_directory:
            yield from check_run(options, run, seed, Path(work_directory))
    else:
        yield Claim("all other claims", Status.NOT_CHECKED, "They need the run's prompts and score lists.")


def format_claim(claim: Claim) -> str:
    prefix = f"{claim.status:<13}{claim.name:<18}"
    width = max(shutil.get_terminal_size((120, 0)).columns, 2 * len(prefix))
    detail = collapse_whitespace(claim.detail)  # It quotes the run, which must not be able to add a line.
    lines = textwrap.wrap(detail, width - len(prefix), break_long_words=False, break_on_hyphens=False)
    return prefix + f"\n{' ' * len(prefix)}".join(lines)


def main(options: Options) -> None:
    validate_flags(options)
    seed = secrets.randbits(32) if options.seed is None else options.seed
    claims = []
    try:
        for claim in check_directory(options, seed):
            print(format_claim(claim), flush=True)
            claims.append(claim)
    except InputError as error:  # A damaged file fails its claim, and then stops a later check.
        if all(claim.status != Status.FAILS for claim in claims):
            raise
        claims.append(Claim("all other claims", Status.NOT_CHECKED, str(error)))
        print(format_claim(claims[-1]))
    counts = Counter(claim.status for claim in claims)
    print(
        f"\nClaims that hold: {counts[Status.HOLDS]}. That fail: {counts[Status.FAILS]}. "
        f"Not checked: {counts[Status.NOT_CHECKED]}."
        + (f" To repeat the sample: --seed {seed}" if options.sample else "")
    )
    if failed := [claim.name for claim in claims if claim.status == Status.FAILS]:
        raise CheckFailed(f"These claims don't hold: {', '.join(failed)}.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
