"""Writing a report's files: report.md, report.html and plots/."""

import logging
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from aurora.common.errors import CheckFailed
from aurora.common.files import write_file
from aurora.common.hashing import hash_json
from evals.records.audit import find_audit
from evals.records.output_directory import (
    REPORT_FILES,
    DirectoryKind,
    archive_results,
    file_contains_record,
    get_record_path,
    replace_results,
)
from evals.records.run import Run
from evals.reports.blocks import Block, Gallery, Plot, to_markdown
from evals.reports.breakdown_sections import find_imprecise_rows
from evals.reports.gallery import build_run_gallery
from evals.reports.page import render_page
from evals.reports.run_report import build_run_report

logger = logging.getLogger(__name__)

PLOT_FORMATS = ("png", "svg", "pdf")


def write_results(
    output_directory: Path, kind: DirectoryKind, record: object, blocks: Sequence[Block], archive_previous: bool = True
) -> None:
    """Write a command's record and report. With `archive_previous`, different existing results move to earlier/."""
    path = get_record_path(output_directory, kind)
    if archive_previous and path.exists() and not file_contains_record(path, record):
        archive_results(path, (*REPORT_FILES, "plots/*.*"))
    with replace_results(path, record):
        write_report(output_directory, blocks)


def write_run_report(run: Run) -> None:
    blocks = build_run_report(run.record, find_audit(run), find_imprecise_rows(run))
    write_report(run.folder, [*blocks, Gallery(build_run_gallery(run))])


def write_report(output_directory: Path, blocks: Sequence[Block]) -> None:
    encoded_plots = {}
    for plot in (block for block in blocks if isinstance(block, Plot)):
        save_plot(plot, output_directory / "plots")
        encoded_plots[plot.name] = b64encode((output_directory / "plots" / f"{plot.name}.svg").read_bytes()).decode()
    write_file(output_directory / "report.md", to_markdown(blocks))
    write_file(output_directory / "report.html", render_page(blocks, encoded_plots))


def update_page(page: Path, content: bytes, plots: Sequence[Plot], check: bool) -> None:
    """Update a committed page and its plots. With `check`, write nothing, and raise CheckFailed if any is stale."""
    plot_directory = page.parent / "plots"
    has_changed = not page.exists() or page.read_bytes() != content
    stale = [str(page)] if has_changed else []
    stale += [str(plot_directory / plot.name) for plot in plots if not is_plot_current(plot, plot_directory)]
    if check and stale:
        raise CheckFailed(f"Stale: {', '.join(stale)}. Run the same command without --check.")
    for plot in plots:
        save_plot(plot, plot_directory)
    if has_changed:
        write_file(page, content)
    logger.info(f"Updated {', '.join(stale)}" if stale else f"{page} is up to date.")


def _hash_plot(plot: Plot) -> str:
    """Hash the plot's data. Its files store the hash to detect staleness, as pixels vary with matplotlib's version."""
    return f"plot-data:{hash_json(asdict(plot))}"


def is_plot_current(plot: Plot, plot_directory: Path) -> bool:
    paths = [plot_directory / f"{plot.name}.{suffix}" for suffix in PLOT_FORMATS]
    return all(path.is_file() and _hash_plot(plot).encode() in path.read_bytes() for path in paths)


def save_plot(plot: Plot, plot_directory: Path) -> None:
    """Save the plot in each of PLOT_FORMATS. If its files are current, matplotlib is not even imported."""
    if not is_plot_current(plot, plot_directory):
        from evals.reports.plots import write_plot

        write_plot(plot, [plot_directory / f"{plot.name}.{suffix}" for suffix in PLOT_FORMATS], _hash_plot(plot))
