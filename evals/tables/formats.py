"""Rendering a results table as Markdown, CSV or LaTeX."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from string import ascii_lowercase

from evals.reports.blocks import Block, Heading, Table, to_markdown
from evals.reports.latex import escape_latex, format_latex_float, format_latex_row
from evals.reports.spreadsheet import format_csv_rows
from evals.tables.rows import MISSING, Group, Origin, Row, get_rank_columns
from geneval2.benchmarks.base import Benchmark
from geneval2.scores.metrics import split_metric_name

FUNCTION_CAPTION = "Each metric function is on its own scale."
RANK_CAPTION = (
    "Ranks compare only runs with the same prompts, judge and marks. A significance group has the best remaining run "
    "and those not significantly below it (paired t-tests, with Holm's correction over all pairs)."
)
RANK_INTERVAL_CAPTION = "A rank's brackets give the ranks that those tests don't exclude."


@dataclass(frozen=True)
class ResultsTable:
    benchmark: Benchmark
    sections: Mapping[str, Sequence[Row]]  # By heading.
    metrics: Sequence[str]
    with_intervals: bool
    labels: Mapping[str, str]  # For each of `metrics`.

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.sections.values() for row in rows]

    @property
    def has_headings(self) -> bool:
        return list(self.sections) != [Group.ORIGINAL]

    @cached_property
    def rank_headers(self) -> list[str]:
        return ["Rank", "Significance group"] if any(row.rank for row in self.rows) else []

    def format_rank_cells(self, row: Row) -> list[str]:
        return row.format_rank_cells(self.with_intervals) if self.rank_headers else []

    @property
    def caption(self) -> str:
        benchmark = self.benchmark
        sentences = [f"{benchmark.title}{f' ({benchmark.method})' if benchmark.method else ''}, in percent."]
        group_names = {split_metric_name(metric)[0] for metric in self.metrics}
        sentences += [group.caption for name, group in benchmark.metric_groups.items() if name in group_names]
        if any(row.function_decimals for row in self.rows):
            sentences.append(FUNCTION_CAPTION)
        if self.with_intervals and any(row.intervals for row in self.rows):
            sentences.append("Brackets give 95% intervals over prompts.")
        sentences += list_rank_captions(self.rows, self.with_intervals)
        if any(row.published for row in self.rows):
            sentences.append("Published scores are as their sources report them, with their settings where known.")
        return " ".join(filter(None, sentences))

    @property
    def metric_headers(self) -> list[str]:
        return [self.labels[metric] for metric in self.metrics]


def list_rank_captions(rows: Sequence[Row], with_intervals: bool) -> list[str]:
    if not any(row.rank for row in rows):
        return []
    return [RANK_CAPTION, RANK_INTERVAL_CAPTION] if with_intervals else [RANK_CAPTION]


def format_markdown(table: ResultsTable) -> str:
    header = ["Model", *table.metric_headers, *table.rank_headers, "Settings", "Source or caveats"]
    blocks: list[Block] = []
    for heading, rows in table.sections.items():
        lines = []
        for row in rows:
            scores = [row.format_cell(metric, table.with_intervals) for metric in table.metrics]
            notes = [row.settings or MISSING, row.source or MISSING]
            lines.append([row.label, *scores, *table.format_rank_cells(row), *notes])
        if table.has_headings:
            blocks.append(Heading(heading, level=3))
        blocks.append(Table(header, lines))
    return to_markdown([*blocks, table.caption])


def format_csv(table: ResultsTable) -> str:
    """Render as CSV. Each qualifier has its own column, so that sorting and filtering keep it with its row."""
    records = [_build_csv_record(row, heading, table) for heading, rows in table.sections.items() for row in rows]
    return format_csv_records(records)


def format_csv_records(records: Sequence[Mapping[str, object]]) -> str:
    return format_csv_rows([records[0].keys(), *(record.values() for record in records)])


def _build_csv_record(row: Row, heading: str, table: ResultsTable) -> dict[str, object]:
    primary_metric = table.benchmark.primary_metric
    record: dict[str, object] = {"model": row.name, "origin": row.origin, "group": heading}
    for metric in table.metrics:
        name, member = split_metric_name(metric)
        column = f"{table.benchmark.metric_groups[name].column.lower()}_{member}" if member else name
        if metric == primary_metric and table.benchmark.has_substitute_judge:
            column = table.labels[metric].replace(table.benchmark.get_label(metric), metric, 1)
        record[column], low, high = row.round_for_csv(metric)
        if table.with_intervals:
            record |= {f"{column}_low": low, f"{column}_high": high}
    return record | {
        "ranked": str(row.group != Group.NOT_COMPARABLE).upper(),
        "rewritten": str(row.rewritten).upper(),
        "trained_on_benchmark": str(row.group == Group.TRAINED).upper(),
        f"{primary_metric}_is_lower_bound": str(primary_metric in row.lower_bounds).upper(),
        "refused": row.refused,
        "parameters": row.parameters,
        "settings": row.settings,
        "source": row.source,
        "ranking": row.ranking,
        **get_rank_columns(row.rank, table.with_intervals),
        "date": row.date,
        "weights_sha256": row.weights_sha256,
        "directory": row.directory and row.directory.as_posix(),
    }


def format_latex(table: ResultsTable) -> str:
    """Render as a booktabs float, with each row's source and settings in notes beneath it."""
    notes = list(dict.fromkeys(note for row in table.rows for note in _list_notes(row)))
    letters = {note: format_note_letter(index) for index, note in enumerate(notes)}
    headers = [*table.metric_headers, *table.rank_headers]
    lines = [format_latex_row("Model", list(map(escape_latex, headers)))]
    for heading, rows in table.sections.items():
        lines.append(r"\midrule")
        if table.has_headings:
            lines.append(rf"\multicolumn{{{len(headers) + 1}}}{{l}}{{\textit{{{escape_latex(heading)}}}}} \\")
        for row in rows:
            lines += _format_latex_lines(row, table, [letters[note] for note in _list_notes(row)])
    return format_latex_float(table.caption, table.benchmark.name, len(headers), lines, letters)


def _list_notes(row: Row) -> list[str]:
    """Return the source and the settings as separate notes, so that rows from one publication share a note."""
    source = f"From {row.source}" if row.published else row.source
    settings = f"Settings: {row.settings}" if row.settings else ""
    return [f"{note.removesuffix('.')}." for note in (source, settings) if note]


def format_note_letter(index: int) -> str:
    """Return a to z, then aa, bb and so on. A superscript digit would look like part of a name such as FLUX.2."""
    repeats, remainder = divmod(index, len(ascii_lowercase))
    return ascii_lowercase[remainder] * (repeats + 1)


def _format_latex_name(row: Row) -> str:
    """Return a run's name in bold with all its qualifiers. A published row omits what its group's heading says."""
    if row.published:
        is_rewritten_and_trained = row.rewritten and row.group == Group.TRAINED
        return escape_latex(f"{row.name} (rewritten prompts)" if is_rewritten_and_trained else row.name)
    suffix = (f" ({row.origin})" if row.origin == Origin.SUPPLIED else "") + row.qualifiers
    return rf"\textbf{{{escape_latex(row.name)}}} {escape_latex(suffix)}".rstrip()


def _format_latex_lines(row: Row, table: ResultsTable, letters: list[str]) -> list[str]:
    """Return a line of values, and a line of intervals beneath it, which keeps a wide table within the page."""
    decimals = max(other.decimals for other in table.rows)
    cells = [format_latex_score(row, metric, decimals) for metric in table.metrics]
    cells += map(escape_latex, table.format_rank_cells(row))
    lines = [format_latex_row(rf"{_format_latex_name(row)}\textsuperscript{{\,{','.join(letters)}}}", cells)]
    if table.with_intervals and row.intervals:
        lines[0] += "[-2pt]"
        lines.append(format_latex_row("", [format_latex_interval(row, metric) for metric in table.metrics]))
    return lines


def format_latex_interval(row: Row, metric: str) -> str:
    if metric not in row.intervals:
        return ""
    decimals = row.function_decimals.get(metric, 1)
    low, high = (f"{end:.{decimals}f}".replace("-", "$-$") for end in row.intervals[metric])
    return rf"{{\scriptsize [{low}, {high}]}}"


def format_latex_score(row: Row, metric: str, decimals: int) -> str:
    """Format a value, padded with phantom digits to align the decimal points without adding false precision."""
    if metric not in row.values:
        return "--"
    number = row.format_value(metric)
    if metric in row.function_decimals:
        return number.replace("-", "$-$")
    before = r"\phantom{0}" if len(number.partition(".")[0]) == 1 else ""
    padding = ("." if decimals and not row.decimals else "") + "0" * (decimals - row.decimals)
    after = rf"\phantom{{{padding}}}" if padding else ""
    bound = r"\llap{$\geq$}" if metric in row.lower_bounds else ""
    return before + bound + number + after
