"""Reading user-supplied published results from JSON or a table. docs/reports.md lists the columns."""

import logging
import re
from collections.abc import Sequence
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from aurora.common.errors import InputError
from aurora.common.image_io.entries import NEGATIVE_CELLS, REWRITE_COLUMN_PATTERN
from aurora.common.tables import Row, normalize_column_name, read_table, to_row
from geneval2.benchmarks.base import Benchmark, PublishedResult

logger = logging.getLogger(__name__)

SETTING_COLUMNS = ("height", "width", "steps", "cfg", "true_cfg_scale", "shift", "guidance_off_below")
INTEGER_SETTINGS = ("height", "width", "steps")
TEXT_COLUMNS = ("model", "source", "parameters", "rewriter", "notes")
BOOLEAN_COLUMNS = ("rewritten", "trained_on_benchmark", "featured", "comparable")
COLUMNS = (*TEXT_COLUMNS, *SETTING_COLUMNS, *BOOLEAN_COLUMNS, "resolution", "settings", "aliases", "decimals")
SYNONYMS = {
    "name": "model",
    "model_name": "model",
    "method": "model",
    "guidance": "cfg",
    "guidance_scale": "cfg",
    "num_inference_steps": "steps",
    "params": "parameters",
    "note": "notes",
    "ranked": "comparable",
    "rewritten_prompts": "rewritten",
    "prompt_rewriting": "rewritten",
}
BLANKS = {"", "-", "–", "—", "n/a", "na", "#n/a", "nan", "null", "none"}
BOOLEANS = dict.fromkeys(["true", "yes", "y", "1"], True) | dict.fromkeys(["false", "no", "n", "0"], False)
MAX_DECIMALS = 2
_TRAINING = re.compile(r"train|tun(ed|ing)|reward|(^|_)rl($|_)")
# No score or setting needs a thousands separator, so a comma is a decimal point.
_NUMBER = re.compile(r"\+?(\d*[.,]?\d+(?:e[+-]?\d\d?)?)\s*%?", re.IGNORECASE)


def read_published(benchmark: Benchmark, paths: Sequence[Path]) -> list[PublishedResult]:
    """Read the results for `benchmark` from each --published-file in `paths`."""
    reader = _PublishedFileReader(benchmark)
    return [result for path in dict.fromkeys(paths) for result in reader.read_file(path)]


class _PublishedFileReader:
    """Parses rows whose score columns are those of one benchmark."""

    def __init__(self, benchmark: Benchmark) -> None:
        self.benchmark = benchmark
        self.score_columns = {metric: metric for metric in benchmark.headline_metrics}  # From column to metric.
        self.prefixes = {name: f"{group.column.lower()}_" for name, group in benchmark.metric_groups.items()}
        self.prefixed_columns = {}  # From the name that `evals.table` writes, such as skill_count, to the column.
        for name, group in benchmark.metric_groups.items():
            for member in group.members:
                column = self.prefixes[name] + member if group.is_ordinal else member
                self.score_columns[column] = f"{name}/{member}"
                self.prefixed_columns[self.prefixes[name] + member] = column
        self.columns = [*COLUMNS, *self.score_columns]
        metric_ids = {benchmark.get_metric_id(metric): metric for metric in benchmark.headline_metrics}
        self.synonyms = SYNONYMS | metric_ids | self.prefixed_columns

    def read_file(self, path: Path) -> list[PublishedResult]:
        primary_metric = self.benchmark.primary_metric
        table = read_table(path, self._list_column_names("model"), self._list_column_names(primary_metric))
        rows = list(map(self._normalize_row, table))
        if not rows:
            raise InputError(
                f"{path} has no rows. It needs the columns model and {primary_metric}, and a row per model."
            )
        results = [self._parse_row(row, path) for row in rows]
        if unused := sorted({name for row in rows for name in row.cells} - {*self.columns, ""}):
            logger.warning("These columns of %s aren't used: %s.", path, ", ".join(unused))
        return results

    def _list_column_names(self, column: str) -> list[str]:
        names = [column, *(synonym for synonym, name in self.synonyms.items() if name == column)]
        return [*names, *(f"{name} (%)" for name in names)]

    def _resolve_column(self, column: str) -> str:
        name = normalize_column_name(column).removesuffix("_(%)")
        return self.synonyms.get(name, name)

    def _normalize_row(self, row: Row) -> Row:
        """Return the non-blank cells under their canonical names. JSON may nest the members of a metric group."""
        items = []
        for column, value in row.cells.items():
            if column in self.prefixes and value is not None:
                members = to_row(value, f"{row.location}: {column}").cells
                items += [(self.prefixes[column] + member, score) for member, score in members.items()]
            else:
                items.append((column, value))

        cells: dict[str, Any] = {}
        for column, value in items:
            name = self._resolve_column(column)
            if str(value).strip().lower() in BLANKS:
                continue
            is_unknown = name not in self.columns and not name.endswith(("_low", "_high"))  # Interval bounds.
            if is_unknown and (matches := get_close_matches(name, [*self.columns, *self.prefixed_columns], 1, 0.85)):
                raise InputError(
                    f"{row.location}: the column {column!r} is unknown. "
                    f"Rename it to {self._resolve_column(matches[0])}, or remove it."
                )
            if name in cells:
                raise InputError(f"{row.location} gives {name} in two columns. Remove one.")
            cells[name] = value
        return Row(row.location, cells)

    def _parse_row(self, row: Row, path: Path) -> PublishedResult:
        required = ("model", self.benchmark.primary_metric)
        for column in required:
            if column not in row.cells:
                raise InputError(
                    f"{row.location} has no {column}. Every row needs the columns {' and '.join(required)}."
                )
        if not _parse_boolean(row, "comparable", default=True):
            raise InputError(f"{row.location} isn't comparable, so it can't be ranked as a published row. Remove it.")
        self._validate_qualifiers(row)
        texts = {name: " ".join(str(row.cells[name]).split()) for name in TEXT_COLUMNS if name in row.cells}
        scores = self._parse_scores(row)
        settings, other_settings = self._parse_settings(row)
        rewriter = texts.get("rewriter") or other_settings.pop("rewriter", None)
        rewritten = _parse_boolean(row, "rewritten", default=rewriter is not None)
        if rewriter and not rewritten:
            raise InputError(f"{row.location} names a rewriter, but says that it isn't rewritten. Correct one of them.")
        notes = [f"{name} {value}".strip() for name, value in other_settings.items()] + [texts.get("notes", "")]
        aliases = row.cells.get("aliases", [])
        if "decimals" in row.cells:  # JSON numbers lose their trailing zeros.
            decimals = int(_parse_number(row.cells["decimals"], "decimals", row.location))
        else:
            decimals = max(len(f"{score:f}".partition(".")[2]) for score in scores.values())
        return PublishedResult(
            name=texts["model"],
            source=texts.get("source", path.name),
            metrics={self.score_columns[column]: float(score) for column, score in scores.items()},
            decimals=min(MAX_DECIMALS, decimals),
            aliases=list(map(str, aliases)) if isinstance(aliases, list) else str(aliases).split(","),
            parameters=texts.get("parameters"),
            settings=settings,
            notes=", ".join(filter(None, notes)) or None,
            rewritten=rewritten,
            rewriter=rewriter,
            trained_on_benchmark=_parse_boolean(row, "trained_on_benchmark", default=False),
            featured=_parse_boolean(row, "featured", default=True),
        )

    def _validate_qualifiers(self, row: Row) -> None:
        """Reject a row that suggests rewriting or training on the benchmark, but lacks the column that declares it."""
        for name, value in row.cells.items():
            text = str(value).strip().lower()
            is_unknown = name not in self.columns
            if "rewritten" not in row.cells and "rewriter" not in f"{list(row.cells)}{row.cells.get('settings')}":
                is_rewrite_column = is_unknown and (REWRITE_COLUMN_PATTERN.search(name) or name == "pe")
                mentions_rewriting = name in ("model", "notes", "settings") and REWRITE_COLUMN_PATTERN.search(text)
                if (is_rewrite_column and text not in NEGATIVE_CELLS) or mentions_rewriting:
                    raise InputError(
                        f"{row.location}: {name} is {value!r}, which suggests rewritten prompts. "
                        "Add a column called rewritten, with yes or no."
                    )
            if "trained_on_benchmark" not in row.cells and is_unknown and _TRAINING.search(name) and BOOLEANS.get(text):
                raise InputError(
                    f"{row.location}: {name} is {value!r}, which suggests training on the benchmark. "
                    "Add a column called trained_on_benchmark, with yes or no."
                )

    def _parse_scores(self, row: Row) -> dict[str, Decimal]:
        """Return the scores by column, after checking that they are plausible percentages."""
        cells = {column: row.cells[column] for column in self.score_columns if column in row.cells}
        scores = {column: _parse_number(cell, column, row.location) for column, cell in cells.items()}
        for column, score in scores.items():
            if score > 100:
                raise InputError(f"{row.location}: {column} is {cells[column]}. Give scores in percent, from 0 to 100.")
        metrics = {self.score_columns[column]: float(score) for column, score in scores.items()}
        small = [column for column, score in scores.items() if score <= 1 and "%" not in str(cells[column])]
        if self.benchmark.looks_like_fractions(metrics, {self.score_columns[column] for column in small}):
            raise InputError(
                f"{row.location}: {small[0]} is {scores[small[0]]}, which looks like a fraction. "
                f"Give scores in percent, or write {scores[small[0]]}% if the value is correct."
            )
        if contradiction := self.benchmark.find_contradiction(metrics):
            raise InputError(f"{row.location}: {contradiction}")
        return scores

    def _parse_settings(self, row: Row) -> tuple[dict[str, int | float], dict[str, str]]:
        """Return the settings that a run is checked against, and the others, which are only displayed."""
        declared = row.cells.get("settings", {})
        if not isinstance(declared, dict):  # Such as "steps 50, cfg 4.0".
            parts = [part.strip() for part in re.split(r";|,(?!\d)", str(declared))]
            pairs = [re.fullmatch(r"(rewriter|.+?(?=[\s:=]+\d))[\s:=]+(.+)", part) for part in parts]
            declared = dict((pair[1], pair[2]) if pair else (part, "") for pair, part in zip(pairs, parts, strict=True))
        declared = {name: value for name, value in declared.items() if value is not None}
        values = {self._resolve_column(name): value for name, value in declared.items()} | row.cells
        if "resolution" in values:
            sides = re.split("[x×]", str(values["resolution"]).lower().removesuffix("px"), maxsplit=1)
            values = {"width": sides[0], "height": sides[-1]} | values

        settings: dict[str, int | float] = {}
        for name in filter(values.__contains__, SETTING_COLUMNS):
            number = _parse_number(values[name], name, row.location)
            if name in INTEGER_SETTINGS and number != int(number):
                raise InputError(
                    f"{row.location}: {name} is {values[name]!r}. Give a whole number, without separators."
                )
            settings[name] = int(number) if name in INTEGER_SETTINGS else float(number)
        checked = (*SETTING_COLUMNS, "resolution")
        others = {name: str(value) for name, value in declared.items() if self._resolve_column(name) not in checked}
        return settings, others


def _parse_number(value: object, column: str, location: str) -> Decimal:
    number = _NUMBER.fullmatch(str(value).strip())
    if not number:
        raise InputError(f"{location}: {column} is {value!r}. Give one non-negative number, such as 22.8.")
    return Decimal(number[1].replace(",", "."))


def _parse_boolean(row: Row, column: str, default: bool) -> bool:
    text = str(row.cells.get(column, default)).strip().lower()
    if text not in BOOLEANS:
        raise InputError(f"{row.location}: {column} is {row.cells[column]!r}. Give yes or no.")
    return BOOLEANS[text]
