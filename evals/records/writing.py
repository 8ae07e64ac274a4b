"""Writing a run to its directory, which never mixes the files of two runs."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from aurora.common.errors import InputError
from aurora.common.files import read_json, remove_directory, write_file, write_json
from aurora.common.hashing import hash_file
from aurora.common.image_io.directories import IMAGE_MAP_PATTERNS
from aurora.common.records import to_json
from evals.records.function_metrics import read_function_values
from evals.records.output_directory import (
    ARCHIVE_DIRECTORY,
    ATOMS_FILE,
    AUDIT_FILE,
    FUNCTION_VALUES_FILE,
    PREVIEW_MAP_FILE,
    PROMPTS_FILE,
    REPLICATE_SCORES_FILE,
    REPORT_FILES,
    REWRITES_FILE,
    RUN_DATA_PATTERNS,
    SCORE_LIST_PATTERNS,
    SUMMARY_FILE,
    TWIN_DIRECTORY,
    archive_results,
    file_contains_record,
    glob_files,
    replace_results,
)
from evals.records.reading import get_seed_file, read_replicates, read_unverified_summary
from evals.records.run import Run, write_atoms
from geneval2.benchmarks import BENCHMARKS
from geneval2.prompts.files import to_jsonl
from geneval2.prompts.schema import Prompt

logger = logging.getLogger(__name__)


def write_run(run: Run, write_report: Callable[[Run], None] | None = None) -> None:
    """Write `run`. Different stored results move to earlier/, so that a quick trial never erases a full run."""
    if not run.record.twin:
        _archive_twin(run.folder)
    if (run.folder / SUMMARY_FILE).exists():
        if not _has_different_results(run):
            _write_data(run)
            update_summary(run, write_report)
            return
        _archive_run(run.folder)
    with replace_results(run.folder / SUMMARY_FILE, to_json(run.record), _list_derived_patterns()):
        _write_data(run)
        if write_report:
            write_report(run)


def write_unjudged_images(
    directory: Path, prompts: Sequence[Prompt], image_paths: Mapping[int, Sequence[Path]]
) -> None:
    """Write the prompts and image maps of --generate-only. Stored results of other images move to earlier/."""
    image_maps = _build_image_maps(directory, prompts, image_paths)
    stored_maps = {path: read_json(path) for path in glob_files(directory, *IMAGE_MAP_PATTERNS)}
    if (directory / SUMMARY_FILE).exists():
        if stored_maps == image_maps:
            return
        _archive_run(directory)
    for stale_path in glob_files(directory, SUMMARY_FILE, *_list_derived_patterns(), *RUN_DATA_PATTERNS):
        stale_path.unlink(missing_ok=True)
    write_file(directory / PROMPTS_FILE, to_jsonl(prompts))
    for path, image_map in image_maps.items():
        write_json(path, image_map)


def keep_function_metrics(run: Run) -> Run:
    """Add the stored function metrics that `run` lacks, if they are of the same images and prompts, or else warn."""
    stored = read_unverified_summary(run.folder)
    omitted = {name: each for name, each in stored.function_metrics.items() if name not in run.record.function_metrics}
    has_same_images = file_contains_record(run.folder / PREVIEW_MAP_FILE, _list_preview_names(run))
    values = {}
    if has_same_images and stored.provenance.data_sha256 == run.provenance.data_sha256:
        values = read_function_values(run.folder, omitted, run.seeds, len(run.prompts))
    if lost := [name for name in omitted if name not in values]:
        logger.warning(
            f"The previous results in {run.folder} have the metric {', '.join(lost)}, and the new ones don't. "
            "To compute it for these images, evaluate them with --metric-function."
        )
    metrics = {name: omitted[name] for name in values} | run.record.function_metrics
    record = replace(run.record, function_metrics=metrics)
    return replace(run, record=record, function_values={**values, **run.function_values})


def format_current_time() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def reconcile_with_stored(run: Run) -> Run:
    """Prepare the directory for `run`, and return the run to write there.

    Different stored results move to earlier/ now, so that they are never paired with the new run's twin. Identical
    results keep their stored name, date, twin, replicates and published check. The caller may replace the check.
    """
    run = replace(run, record=replace(run.record, date=_find_archived_date(run) or format_current_time()))
    if not (run.folder / SUMMARY_FILE).exists():
        return run
    run = keep_function_metrics(run)
    stored = read_unverified_summary(run.folder)
    has_twin_directory = (run.folder / TWIN_DIRECTORY / SUMMARY_FILE).exists()
    twin = run.record.twin or (stored.twin if has_twin_directory else None)
    name = run.record.name or stored.name
    merged = replace(run, record=replace(run.record, name=name, date=stored.date, against=stored.against, twin=twin))
    if _has_different_results(merged):
        _archive_run(run.folder)
        (run.folder / SUMMARY_FILE).unlink()
        return run
    return replace(merged, replicates=run.replicates or read_replicates(run.folder))


def _find_archived_date(run: Run) -> str | None:
    """Return the date of identical results in earlier/, which a rerun restores from the cache."""
    for directory in glob_files(run.folder, f"{ARCHIVE_DIRECTORY}/*/"):
        with suppress(InputError):
            archived = read_unverified_summary(directory)
            if archived.date and (archived.provenance, archived.metrics) == (run.provenance, run.record.metrics):
                return archived.date
    return None


def is_stored_as_trained(directory: Path, weights_sha256: str) -> bool:
    """Return whether `directory` has a run of these weights that is marked as trained on the benchmark."""
    if not (directory / SUMMARY_FILE).exists():
        return False
    provenance = read_unverified_summary(directory).provenance
    return provenance.trained_on_benchmark and provenance.source.sha256 == weights_sha256


def _archive_twin(directory: Path) -> None:
    twin = directory / TWIN_DIRECTORY
    if (twin / SUMMARY_FILE).exists():
        target = directory / ARCHIVE_DIRECTORY / f"{TWIN_DIRECTORY}-{hash_file(twin / SUMMARY_FILE)[:8]}"
        remove_directory(target)  # An existing one has the same results.
        target.parent.mkdir(exist_ok=True)
        twin.rename(target)
        logger.warning("Moved the previous run's twin to %s", target)


def update_summary(run: Run, write_report: Callable[[Run], None] | None) -> None:
    """Rewrite the summary and report of the stored scores. The directory remains a finished run throughout."""
    if not file_contains_record(run.folder / SUMMARY_FILE, to_json(run.record)):
        for stale in glob_files(run.folder, *_list_report_patterns()):
            stale.unlink()
        write_json(run.folder / SUMMARY_FILE, to_json(run.record))
    if write_report:
        write_report(run)


def _write_data(run: Run) -> None:
    _write_scores(run)
    write_file(run.folder / PROMPTS_FILE, to_jsonl(run.prompts))
    image_paths = dict(zip(run.seeds, run.images or [], strict=False))
    for path, image_map in _build_image_maps(run.folder, run.prompts, image_paths).items():
        write_json(path, image_map)
    if run.previews:
        write_json(run.folder / PREVIEW_MAP_FILE, _list_preview_names(run), indent=None)
    write_atoms(run)


def _build_image_maps(
    directory: Path, prompts: Sequence[Prompt], image_paths: Mapping[int, Sequence[Path]]
) -> dict[Path, dict[str, str]]:
    """Return each seed's map from prompt to image, by the path of its file."""
    return {
        get_seed_file(directory, "image_paths", seed, list(image_paths)): {
            prompt.text: str(path) for prompt, path in zip(prompts, paths, strict=True)
        }
        for seed, paths in image_paths.items()
    }


def _list_preview_names(run: Run) -> list[list[str]]:
    """Return the previews' file names, which are the checksums of their images, as [seed][prompt]."""
    return [[path.name for path in paths] for paths in run.previews or []]


def write_scores_and_summary(run: Run) -> None:
    """Replace a run that has only scores and a summary. The old files are archived until the new ones are complete."""
    has_new_prompts = read_unverified_summary(run.folder).provenance.data_sha256 != run.provenance.data_sha256
    archive = _archive_run(run.folder)
    with replace_results(run.folder / SUMMARY_FILE, to_json(run.record)):
        _write_scores(run)
        if has_new_prompts:  # --allow-missing removed some.
            write_file(run.folder / PROMPTS_FILE, to_jsonl(run.prompts))
    remove_directory(archive)
    with suppress(OSError):  # The archive directory stays if it is not empty.
        archive.parent.rmdir()


def _has_different_results(run: Run) -> bool:
    stored = read_unverified_summary(run.folder)
    if stored.benchmark != run.benchmark or (stored.twin and stored.twin != run.record.twin):
        return True
    if not stored.function_metrics.items() <= run.record.function_metrics.items():
        return True
    return stored.provenance != run.provenance or stored.metrics != run.record.metrics


def _archive_run(directory: Path) -> Path:
    prefix = f"{read_unverified_summary(directory).prompts}-prompts-"
    patterns = (*RUN_DATA_PATTERNS, *IMAGE_MAP_PATTERNS, AUDIT_FILE, "report.html")
    return archive_results(directory / SUMMARY_FILE, patterns, prefix)


def _list_derived_patterns() -> list[str]:
    """Return the patterns of the files that must not outlive the summary that they belong to."""
    names = [ATOMS_FILE, PREVIEW_MAP_FILE, REWRITES_FILE, REPLICATE_SCORES_FILE]
    return [*_list_report_patterns(), *names, *IMAGE_MAP_PATTERNS]


def _list_report_patterns() -> list[str]:
    """Return the patterns of every file that a run's report can have. The directory may hold another benchmark's."""
    names = ["against", "counting"]
    for benchmark in BENCHMARKS.values():
        topic_plots = [kind.plot_name for kind in benchmark.topic_kinds.values() if kind.plot_name]
        names += [*benchmark.metric_groups, *topic_plots]
    return [*REPORT_FILES, *(f"plots/{name}.*" for name in dict.fromkeys(names))]


def _write_scores(run: Run) -> None:
    paths = [get_seed_file(run.folder, "score_lists", seed, run.seeds) for seed in run.seeds]
    for stale_path in set(glob_files(run.folder, *SCORE_LIST_PATTERNS)) - set(paths):
        stale_path.unlink()
    for path, lists in zip(paths, run.scores, strict=True):
        write_json(path, lists, indent=None)
    if run.rewrites:
        write_json(run.folder / REWRITES_FILE, run.rewrites)
    if run.function_values:
        write_json(run.folder / FUNCTION_VALUES_FILE, run.function_values, indent=None)
    else:
        (run.folder / FUNCTION_VALUES_FILE).unlink(missing_ok=True)
    if run.replicates:
        write_json(run.folder / REPLICATE_SCORES_FILE, to_json(run.replicates), indent=None)
    else:
        (run.folder / REPLICATE_SCORES_FILE).unlink(missing_ok=True)
