"""Rendering a table of several benchmarks as Markdown, CSV or LaTeX. Each cell refers to a note with its conditions."""

from evals.reports.blocks import Block, Bullets, Table, to_markdown
from evals.reports.latex import escape_latex, format_latex_float, format_latex_row
from evals.tables import formats
from evals.tables.multi_benchmark import Column, ModelRow, MultiBenchmarkTable
from evals.tables.rows import MISSING, Group, Origin, Row, get_rank_columns

NOT_COMPARABLE_MARK = "†"


def _format_note(result: Row) -> str:
    """Return the source or caveats, the qualifiers and the settings of one cell."""
    qualifiers = result.qualifiers.strip(" ()")
    parts = [
        f"From {result.source}" if result.published else result.source,
        qualifiers[:1].upper() + qualifiers[1:],
        f"Settings: {result.settings}" if result.settings else "",
    ]
    return " ".join(f"{part.removesuffix('.')}." for part in parts if part)


def _list_results(table: MultiBenchmarkTable) -> list[Row]:
    return [result for row in table.rows for column in table.columns if (result := row.get_result(column))]


def _assign_note_letters(table: MultiBenchmarkTable) -> dict[str, str]:
    notes = dict.fromkeys(map(_format_note, _list_results(table)))
    return {note: formats.format_note_letter(index) for index, note in enumerate(notes)}


def _get_mark(result: Row, column: Column) -> str:
    """Return the mark of a benchmark's score that can't be ranked against ordinary published ones."""
    is_marked = result.group in (Group.NOT_COMPARABLE, Group.TRAINED) and column.metric not in result.function_decimals
    return NOT_COMPARABLE_MARK if is_marked else ""


def _format_rank(result: Row | None, column: Column, with_interval: bool) -> str:
    """Return the rank of a benchmark's score within its column, or "" if it has none."""
    if not (result and result.rank and column.metric == column.protocol.benchmark.primary_metric):
        return ""
    rank, group = result.format_rank_cells(with_interval)
    return f"rank {rank}, group {group}" if result.rank.significance_group else f"rank {rank}"


def _format_caption(table: MultiBenchmarkTable) -> str:
    results = _list_results(table)
    sentences = ["Each benchmark's headline score, in percent."]
    if any(result.function_decimals for result in results):
        sentences.append(formats.FUNCTION_CAPTION)
    if table.with_intervals:
        sentences.append("Brackets give 95% intervals over prompts.")
    sentences += formats.list_rank_captions(results, table.with_intervals)
    if any(result.group in (Group.NOT_COMPARABLE, Group.TRAINED) for result in results):
        sentences.append(f"{NOT_COMPARABLE_MARK} Not comparable with published scores, for the reasons in its note.")
    return " ".join(sentences)


def build_blocks(table: MultiBenchmarkTable) -> list[Block]:
    letters = _assign_note_letters(table)

    def format_cell(row: ModelRow, column: Column) -> str:
        result = row.get_result(column)
        if result is None:
            return MISSING
        score = result.format_cell(column.metric, table.with_intervals)
        cell = f"{score}{_get_mark(result, column)} ({letters[_format_note(result)]})"
        return ", ".join(filter(None, [cell, _format_rank(result, column, table.with_intervals)]))

    lines = []
    for row in table.rows:
        origin = f" ({Origin.PUBLISHED})" if row.first_result.published else ""
        lines.append([row.name + origin + row.qualifiers, *(format_cell(row, column) for column in table.columns)])
    notes = Bullets([f"({letter}) {note}" for note, letter in letters.items()])
    return [Table(["Model", *(column.header for column in table.columns)], lines), _format_caption(table), notes]


def format_markdown(table: MultiBenchmarkTable) -> str:
    return to_markdown(build_blocks(table))


def format_csv(table: MultiBenchmarkTable) -> str:
    """Render as CSV. Each score is followed by its interval, whether it is comparable, its note, rank and date."""
    records = []
    for row in table.rows:
        record: dict[str, object] = {
            "model": row.name,
            "published": str(row.first_result.published).upper(),
            "rewritten": str(row.first_result.rewritten).upper(),
            "weights_sha256": next(filter(None, (each.weights_sha256 for each in row.results.values())), None),
        }
        for column in table.columns:
            result = row.get_result(column)
            value, low, high = result.round_for_csv(column.metric) if result else (None, None, None)
            record[column.header] = value
            if table.with_intervals:
                record |= {f"{column.header} low": low, f"{column.header} high": high}
            if column.metric == column.protocol.benchmark.primary_metric:
                record[f"{column.header} comparable"] = result and str(not _get_mark(result, column)).upper()
                record[f"{column.header} note"] = result and _format_note(result)
                for name, cell in get_rank_columns(result.rank if result else None, table.with_intervals).items():
                    record[f"{column.header} {name}"] = cell
                record[f"{column.header} date"] = result and result.date
        records.append(record)
    return formats.format_csv_records(records)


def format_latex(table: MultiBenchmarkTable) -> str:
    letters = _assign_note_letters(table)
    results = _list_results(table)
    decimals = max(result.decimals for result in results)

    def format_score(result: Row | None, column: Column) -> str:
        if result is None:
            return "--"
        marks = escape_latex(_get_mark(result, column)) + letters[_format_note(result)]
        return rf"{formats.format_latex_score(result, column.metric, decimals)}\rlap{{\textsuperscript{{{marks}}}}}"

    lines = [format_latex_row("Model", [_format_latex_header(column.header) for column in table.columns])]
    for is_published in sorted({row.first_result.published for row in table.rows}):
        lines.append(r"\midrule")
        for row in (row for row in table.rows if row.first_result.published == is_published):
            name = escape_latex(row.name) if is_published else rf"\textbf{{{escape_latex(row.name)}}}"
            cells = [(row.get_result(column), column) for column in table.columns]
            label = f"{name} {escape_latex(row.qualifiers)}".rstrip()
            lines.append(format_latex_row(label, [format_score(*cell) for cell in cells]))
            intervals = [formats.format_latex_interval(each, column.metric) if each else "" for each, column in cells]
            if table.with_intervals and any(intervals):
                lines[-1] += "[-2pt]"
                lines.append(format_latex_row("", intervals))
            ranks = [escape_latex(_format_rank(*cell, table.with_intervals)) for cell in cells]
            if any(ranks):
                lines[-1] += "[-2pt]"
                lines.append(format_latex_row("", [rf"{{\scriptsize {rank}}}" for rank in ranks]))
    return format_latex_float(_format_caption(table), "benchmarks", len(table.columns), lines, letters)


def _format_latex_header(header: str) -> str:
    """Put the part from the first parenthesis on a second line, which keeps the columns narrow."""
    title, parenthesis, details = header.partition(" (")
    if not parenthesis:
        return escape_latex(header)
    return rf"\shortstack{{{escape_latex(title)}\\{{\scriptsize {escape_latex(parenthesis + details)}}}}}"
