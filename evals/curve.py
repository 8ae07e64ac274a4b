"""Score a training run's checkpoints on a fixed subset as they appear, and plot the curve. Supports torchrun."""

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from time import sleep
from typing import TYPE_CHECKING

from aurora.checkpoints import (
    RELEASED_EMA_DECAY,
    SETTINGS_FILE,
    find_checkpoint,
    list_saved_steps,
    read_settings,
    recommend_weights,
)
from aurora.common.cli import run_command
from aurora.common.distributed import DistributedContext, init_distributed
from aurora.common.errors import InputError
from aurora.common.files import remove_directory
from aurora.common.hashing import hash_json
from aurora.common.records import to_json
from aurora.common.tracking import TENSORBOARD_DIRECTORY, validate_tracker
from aurora.sampling.settings import SamplerFlags, SamplerSettings
from evals.records.output_directory import SUMMARY_FILE, DirectoryKind, lock_output_directory
from evals.run.flags import BenchmarkOptions, TrainingRun
from evals.sources.checkpoint import CheckpointSource
from geneval2.prompts.files import hash_prompts

if TYPE_CHECKING:
    from evals.records.summary import Summary

logger = logging.getLogger(__name__)

POLL_SECONDS = 10
MISSING_RUN_MESSAGE = f"Give --run, an output directory of aurora.train with its {SETTINGS_FILE}."
# These strings are hashed into the name of the points' directory.
JUDGE_FIELD = "judge"
ANSWER_RULE_FIELD = "answer rule"
SETTINGS_FORMAT = "SamplerSettings({})"


@dataclass(frozen=True, kw_only=True)
class Options(SamplerFlags, BenchmarkOptions):
    run: TrainingRun = None
    """A training run's directory. Under torchrun, use --training-run."""
    limit: int | None = 64
    """The size of the stratified subset of the prompts."""
    ckpt: str | None = None
    """Which of each checkpoint's weights to score. By default, the recommended ones."""
    watch: bool = False
    """Wait for the run to start, and for new checkpoints, until the run's last step is scored."""
    out: Path | None = None
    """The directory for the curve and for each point's run. By default, the benchmark's name inside --run."""


class Curve:
    def __init__(self, options: Options, training_directory: Path, distributed: DistributedContext) -> None:
        self.training_directory = training_directory
        self.distributed = distributed
        self.vae = options.vae
        self.settings = SamplerSettings.from_mapping(vars(options))
        self.config = options.create_run_config()
        self.judge = options.create_judge(distributed)
        self.output_directory = options.out or training_directory / self.config.benchmark.name
        # Flags are validated before this wait. The recipe is read after it, since it can change until then.
        wait_for_checkpoint(training_directory, options.watch)
        self.recipe = read_settings(training_directory)
        self.ckpt = options.ckpt or distributed.run_on_rank_zero(self._choose_default_weights)
        self.points_directory = self._get_points_directory(self.ckpt)

    def _choose_default_weights(self) -> str:
        """Return the recommended weights, unless that would hide an existing curve of the former default, ema0.999."""
        recommended = recommend_weights(self.training_directory)
        former = f"ema{RELEASED_EMA_DECAY}"
        if self._get_points_directory(recommended).exists() or not self._get_points_directory(former).exists():
            return recommended
        logger.warning(f"The existing curve continues with {former}. This run's recommended --ckpt is {recommended}.")
        return former

    def _get_points_directory(self, ckpt: str) -> Path:
        """Return the directory for these settings. Changing its key hides points whose checkpoints may be deleted."""
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.to_record().items())
        judge = self.judge.spec.to_record()
        identity = judge.sha256 if Path(judge.name).is_dir() else judge.identity
        protocol: dict[str, object] = {JUDGE_FIELD: identity, ANSWER_RULE_FIELD: judge.answer_rule}
        protocol |= self.settings.get_solver_version() | ({"vae": self.vae} if self.vae else {})
        prompts = hash_prompts(self.config.subset.prompts)
        key = hash_json([self.recipe, ckpt, SETTINGS_FORMAT.format(settings), prompts, self.config.seeds, protocol])
        return self.output_directory / f"points-{key[:8]}{self.config.directory_suffix}"

    def score_step(self, step: int) -> None:
        from evals.run.pipeline import evaluate_jobs

        def create_source() -> CheckpointSource:
            checkpoint = find_checkpoint(self.training_directory, self.ckpt, step, self.vae)
            source = CheckpointSource(checkpoint, self.settings, self.distributed.device_name, self.vae)
            _ = source.record  # This reads the files, which the trainer may be about to remove.
            return source

        try:
            source = self.distributed.all_gather(create_source)[self.distributed.rank]
            job = self.config.create_job(source, self.points_directory / f"step-{step}")
            evaluate_jobs([replace(job, writes_report=False, custom_prompts=False)], self.judge, self.distributed)
        except (InputError, OSError):
            if step in list_saved_steps(self.training_directory):
                raise
            logger.warning(f"Step {step} was pruned before it could be scored. Train with a larger --keep.")

    def list_points(self) -> dict[int, Path]:
        """Return the run directory of each step that has been scored, in order."""
        directories = [path.parent for path in self.points_directory.glob(f"step-*/{SUMMARY_FILE}")]
        return dict(sorted((int(directory.name.removeprefix("step-")), directory) for directory in directories))

    def write_report(self) -> str:
        """Write the report of all points so far, and return its text."""
        from evals.records.reading import read_summary
        from evals.records.summary import FORMAT_VERSION
        from evals.reports.blocks import to_terminal
        from evals.reports.output import write_results
        from evals.reports.sweep_report import build_curve_report

        points = {step: read_summary(directory) for step, directory in self.list_points().items()}
        if not points:
            return ""
        record = {"format_version": FORMAT_VERSION, "points": [to_json(summary) for summary in points.values()]}
        report = build_curve_report(points, self.ckpt)
        write_results(self.output_directory, DirectoryKind.CURVE, record, report, archive_previous=False)
        self._write_tensorboard(points)
        return to_terminal(report)

    def _write_tensorboard(self, points: Mapping[int, "Summary"]) -> None:
        """Write the headline metrics to a separate directory. A resuming trainer purges later steps in its own."""
        from torch.utils.tensorboard import SummaryWriter

        benchmark = self.config.benchmark
        name = self.points_directory.name.replace("points", f"{benchmark.name}-{self.ckpt}", 1)
        log_directory = self.training_directory / TENSORBOARD_DIRECTORY / name
        try:
            remove_directory(log_directory)
            with SummaryWriter(log_directory, purge_step=0) as writer:
                for step, summary in points.items():
                    for metric in benchmark.headline_metrics:
                        writer.add_scalar(f"{benchmark.name}/{metric}", summary.metrics[metric].value, step)
        except OSError as error:  # With --out, the training run may be read-only.
            logger.warning(f"Can't write the scores to TensorBoard: {error}")


def wait_for_checkpoint(training_directory: Path, watch: bool) -> None:
    logged_event = None
    while True:
        has_checkpoint = bool(list_saved_steps(training_directory))
        has_settings = (training_directory / SETTINGS_FILE).is_file()
        if training_directory.is_file() or (has_checkpoint and not has_settings):
            raise InputError(MISSING_RUN_MESSAGE)
        if has_checkpoint:
            return
        event = "the first checkpoint of stage 2" if has_settings else "aurora.train to start"
        if not watch:
            raise InputError(
                f"{training_directory} has no checkpoint yet. Check --run, or add --watch to wait for {event}."
            )
        if event != logged_event:
            logger.info(f"Waiting for {event} in {training_directory}.")
            logged_event = event
        sleep(POLL_SECONDS)


def main(options: Options) -> None:
    from evals.run.tracking import CurveLog

    validate_tracker(options.log_to)
    training = options.run
    if not training:
        raise InputError(MISSING_RUN_MESSAGE)
    scored_steps: set[int] = set()
    with init_distributed(options.device) as distributed:
        curve = Curve(options, training, distributed)
        with (
            distributed.enter_on_rank_zero(lock_output_directory(curve.output_directory, DirectoryKind.CURVE)),
            CurveLog(options.log_to if distributed.is_rank_zero else None) as log,
        ):
            while True:
                pending_steps = set(distributed.run_on_rank_zero(lambda: list_saved_steps(training))) - scored_steps
                if pending_steps:
                    curve.score_step(min(pending_steps))
                    scored_steps.add(min(pending_steps))
                    text = distributed.run_on_rank_zero(curve.write_report)
                    # A pending step's stored point may change. Points of pruned checkpoints are final.
                    later_steps = pending_steps - scored_steps
                    log.log_new_points([path for step, path in curve.list_points().items() if step not in later_steps])
                expects_more = options.watch and curve.recipe["steps"] not in scored_steps
                if expects_more and len(pending_steps) == 1 and distributed.is_rank_zero:
                    logger.info(f"Waiting for the checkpoint after step {max(scored_steps)}.")
                if not pending_steps:
                    if not expects_more:
                        break
                    sleep(POLL_SECONDS)
    if not scored_steps:
        raise InputError(f"{training} has no checkpoint yet. Add --watch to wait for one.")
    if distributed.is_rank_zero:
        print(text)
        logger.info(f"\nWrote {curve.output_directory}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
