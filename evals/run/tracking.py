"""What --log-to sends for a finished run: its config, its metrics with their intervals, and sample images."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from aurora.common.errors import InputError
from aurora.common.records import to_json
from aurora.common.tracking import Tracker, TrackerName, TrackerRun
from evals.records.experiments import Sweep
from evals.records.reading import read_run
from evals.records.run import Run
from evals.records.source import ModelRecord
from evals.reports.labels import add_qualifiers, format_run_name

logger = logging.getLogger(__name__)

SAMPLE_IMAGE_COUNT = 8


def build_run_config(run: Run) -> dict[str, Any]:
    """Return the run's provenance, and the caveats that apply to its metrics."""
    summary = run.record
    return {
        "benchmark": run.benchmark.name,
        "directory": str(run.folder),
        "prompts": summary.prompts,
        "comparable": summary.comparable,
        "reasons": " ".join(summary.reasons),
        "lower_bounds": summary.lower_bounds or None,
        **to_json(run.provenance),
    }


def collect_metrics(run: Run) -> dict[str, float]:
    """Return `run.metrics()`, with the bounds of each interval under NAME_low and NAME_high."""
    summary = run.record
    estimates: dict[str, Any] = {**summary.metrics, **summary.function_metrics}
    if summary.twin:
        estimates |= {f"twin_gap/{metric}": result.gap for metric, result in summary.twin.metrics.items()}
    values = run.metrics()
    for metric, estimate in estimates.items():
        if estimate.low is not None and metric not in summary.lower_bounds:
            key = f"{run.benchmark.name}/{metric}"
            values |= {f"{key}_low": estimate.low, f"{key}_high": estimate.high}
    return values


def log_results(tracker: Tracker, run: Run) -> None:
    """Log the metrics and the first seed's images of evenly spaced prompts, at the model's training step or else 0."""
    source = run.provenance.source
    step = (source.step or 0) if isinstance(source, ModelRecord) else 0
    tracker.log_metrics(collect_metrics(run), step)
    if not run.previews:
        return
    stride = max(1, len(run.prompts) // SAMPLE_IMAGE_COUNT)
    for sample_index, index in enumerate(range(0, len(run.prompts), stride)[:SAMPLE_IMAGE_COUNT]):
        if not (run.was_refused(0, index) or run.was_omitted(0, index)):
            tracker.log_image(f"images/{sample_index}", run.previews[0][index], run.prompts[index].text, step)


def log_runs(tracker_name: TrackerName | None, runs: Sequence[Run]) -> None:
    """Log each of `runs` as a tracker run."""
    if not tracker_name:
        return
    with closing(Tracker(tracker_name)) as tracker:
        for run in runs:
            _log_run(tracker, run, format_run_name(run.record), {})


def log_sweep(tracker_name: TrackerName | None, sweep: Sweep, runs: Sequence[Run]) -> None:
    """Log each point of `sweep` as a tracker run. A stopped point's name says that it has fewer prompts."""
    if not tracker_name:
        return
    runs_by_name = {run.folder.name: run for run in runs}
    with closing(Tracker(tracker_name)) as tracker:
        for rank, entry in enumerate(sweep.ranking, start=1):
            run = runs_by_name[entry.directory_name]
            sweep_name = run.folder.resolve().parent.name
            suffix = f" (stopped at {entry.stopped_at})" if entry.stopped_at else ""
            config = {"name": sweep_name, "rank": rank, "stopped_at": entry.stopped_at, "point": entry.point}
            name = add_qualifiers(f"{sweep_name}/{entry.directory_name}{suffix}", run.record)
            _log_run(tracker, run, name, {"sweep": config})


def _log_run(tracker: Tracker, run: Run, name: str, extra_config: Mapping[str, Any]) -> None:
    config = {**build_run_config(run), **extra_config}
    with tracker.open_run(TrackerRun(name, run.folder, config)):
        log_results(tracker, run)


class CurveLog(ExitStack):
    """One tracker run for the points of a curve. It starts with the first point, which supplies its config."""

    def __init__(self, tracker_name: TrackerName | None) -> None:
        super().__init__()
        self._tracker = self.enter_context(closing(Tracker(tracker_name)))
        self._logged_directories: set[Path] = set()

    def log_new_points(self, directories: Sequence[Path]) -> None:
        """Log each of the run `directories` that hasn't been logged."""
        for directory in directories:
            if not self._tracker.name or directory in self._logged_directories:
                continue
            try:
                run = read_run(directory)
            except InputError as error:
                logger.warning(f"{directory} is not logged to {self._tracker.name}: {error}")
                continue
            if not self._logged_directories:
                self._open_run(run)
            log_results(self._tracker, run)
            self._logged_directories.add(directory)

    def _open_run(self, first_point: Run) -> None:
        points_directory = first_point.folder.parent
        config = build_run_config(first_point)
        config["directory"] = str(points_directory)
        source = config["source"]
        source |= {"step": None, "sha256": None}  # These differ among the points.
        name = add_qualifiers(f"{source['name']} {source['ckpt']}, {first_point.benchmark.name}", first_point.record)
        self.enter_context(self._tracker.open_run(TrackerRun(name, points_directory, config)))
