"""Update the result tables, plots, commands and Hub metadata in your model card from run directories."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

from aurora.common.cli import run_command
from aurora.common.errors import InputError
from evals.card.markers import choose_plot_prefix, find_sections, format_marker_pair, replace_sections
from evals.tables.flags import PublishedFlags


@dataclass(frozen=True, kw_only=True)
class Options(PublishedFlags):
    card: Path = Path("reports/model-card.md")
    """A Markdown file with the markers. It is created if missing. Plots go to plots/ in the same directory."""
    results: tuple[Path, ...] = (Path("results"),)
    """Run directories, or directories of them. A run's label is its --name, or else its directory's name."""
    model: str | None = None
    """The label or directory name of the run for the Hub metadata. Optional if the only comparable run used --ckpt."""
    entry: str | None = None
    """The entry of model-index that gets those scores, if there are several and none has the run's name."""
    check: bool = False
    """Write nothing, and exit with status 1 if the model card or its plots are stale."""


def read_card(path: Path) -> str:
    data = path.read_bytes()
    if not json.detect_encoding(data).startswith("utf-8"):
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    return data.decode(errors="surrogateescape")  # Every byte survives the round trip.


def main(options: Options) -> None:
    from evals.card.benchmarks import build_sections, group_runs_by_benchmark, list_headings, update_all_metadata
    from evals.card.commands import format_commands
    from evals.card.sections import find_run_directories
    from evals.records.reading import read_summary
    from evals.reports.blocks import Plot, to_markdown
    from evals.reports.output import update_page

    existing_text = read_card(options.card) if options.card.exists() else None
    runs = {each: read_summary(each) for each in find_run_directories(options.results, existing_text or "")}
    groups = group_runs_by_benchmark(runs)
    headings = list_headings(groups)
    new_card = "\n".join("\n".join([heading, "", *format_marker_pair(name), ""]) for name, heading in headings.items())
    text = new_card if existing_text is None else existing_text

    prefixes = {each: choose_plot_prefix(options.card, text, list(headings), each.name) for each in groups}
    blocks = build_sections(runs, groups, options.select_rows_by_benchmark(runs.values()), prefixes)
    plots = [block for name in find_sections(text, list(blocks)) for block in blocks[name] if isinstance(block, Plot)]
    contents = {name: to_markdown(section) for name, section in blocks.items()}
    contents["headline"] += f"\n{format_commands(runs, options.card.parent)}"
    text = replace_sections(text, contents)
    text = update_all_metadata(text, runs, groups, options.model, options.entry)
    update_page(options.card, text.encode(errors="surrogateescape"), plots, options.check)


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
