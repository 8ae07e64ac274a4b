"""The rows of a results table, in groups. Rows are ranked only against others in the same group."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from aurora.common.errors import InputError
from evals.checks.ranking import Rank
from evals.records.source import ModelRecord, PipelineRecord, SuppliedRecord
from evals.records.summary import UNVERIFIED_CAVEATS, Summary
from evals.reports.labels import add_qualifiers, format_function_metric, format_metric
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.base import Benchmark, PublishedResult
from geneval2.scores.metrics import select_group

MISSING = "–"


class Group(StrEnum):
    """In display order. On GenEval 2, rewriting adds up to 22 points, and training on the benchmark over 60."""

    ORIGINAL = "Original prompts"
    REWRITTEN = "Rewritten prompts"
    TRAINED = "Trained on the benchmark"
    NOT_COMPARABLE = "Not comparable, so not ranked"


class Origin(StrEnum):
    MEASURED = "measured"
    SUPPLIED = "as supplied"  # By the official script or a server, whose judge can't be verified.
    PUBLISHED = "published"


@dataclass(frozen=True, kw_only=True)
class Row:
    """One run or one published result. The dictionaries are keyed by metric name."""

    name: str
    qualifiers: str  # Must follow the name wherever it is shown, such as " (rewritten prompts)".
    group: Group
    origin: Origin
    source: str  # The publication, or a run's caveats.
    settings: str
    parameters: str | None = None
    rewritten: bool
    refused: int = 0
    decimals: int = 2
    values: dict[str, float]
    texts: dict[str, str]  # The formatted values, with their intervals.
    intervals: dict[str, tuple[float, float]] = field(default_factory=dict)
    lower_bounds: Sequence[str] = ()
    function_decimals: dict[str, int] = field(default_factory=dict)  # For each metric function, whose scale is its own.
    date: str | None = None
    weights_sha256: str | None = None  # None for a function or supplied files, whose weights are unknown.
    directory: Path | None = None
    ranking: str | None = None  # Describes the prompts and judge that it shares with the runs it is ranked against.
    rank: Rank | None = None

    @property
    def published(self) -> bool:
        return self.origin == Origin.PUBLISHED

    @property
    def label(self) -> str:
        return f"{self.name} ({self.origin}){self.qualifiers}"

    def format_value(self, metric: str) -> str:
        return f"{self.values[metric]:.{self.function_decimals.get(metric, self.decimals)}f}"

    def round_for_csv(self, metric: str) -> list[float | None]:
        """Return the value and the ends of its interval, with two more decimals than the other formats show."""
        numbers = [self.values.get(metric), *self.intervals.get(metric, (None, None))]
        return [number and round(number, self.function_decimals.get(metric, 2) + 2) for number in numbers]

    def format_cell(self, metric: str, with_interval: bool = True) -> str:
        if metric in self.intervals and not with_interval:
            return self.format_value(metric)
        return self.texts.get(metric, MISSING)

    def format_rank_cells(self, with_interval: bool) -> list[str]:
        """Return the rank and the significance group."""
        if self.rank is None:
            return [MISSING, MISSING]
        interval = f" {list(self.rank.interval)}" if with_interval and self.rank.interval else ""
        return [f"{self.rank.value}{interval}", str(self.rank.significance_group or MISSING)]


Groups = Mapping[Group, Sequence[Row]]
FunctionColumns = Mapping[tuple[str, str], str]  # From a metric function's name and checksum to its column.


def get_rank_columns(rank: Rank | None, with_interval: bool) -> dict[str, int | None]:
    """Return the CSV cells of `rank`, by column."""
    low, high = rank.interval if rank and rank.interval else (None, None)
    return {
        "rank": rank.value if rank else None,
        **({"rank_low": low, "rank_high": high} if with_interval else {}),
        "significance_group": rank.significance_group if rank else None,
    }


def get_common_benchmark(summaries: Iterable[Summary]) -> Benchmark:
    """Return the runs' benchmark, or the default if there are no runs. Raise InputError if they differ."""
    benchmarks = {summary.benchmark.name: summary.benchmark for summary in summaries}
    if len(benchmarks) > 1:
        raise InputError(f"The runs are on different benchmarks: {', '.join(benchmarks)}. Pass runs of only one.")
    return next(iter(benchmarks.values()), get_benchmark())


def can_be_ranked(summary: Summary) -> bool:
    """Whether the run is comparable, or would be if its supplied or served judge were verified."""
    is_only_unverified = bool(summary.caveats) and summary.caveats.keys() <= UNVERIFIED_CAVEATS
    return (summary.comparable or is_only_unverified) and not summary.lower_bounds


def build_row_groups(summaries: Mapping[str, Summary], published: Iterable[PublishedResult]) -> Groups:
    """Return the rows of the runs, which are keyed by label, and of the published results, in their groups."""
    metric = get_common_benchmark(summaries.values()).primary_metric
    function_columns = list_function_columns(list(summaries.values()))
    rows = [build_run_row(name, summary, function_columns) for name, summary in summaries.items()]
    return group_rows([*rows, *map(build_published_row, published)], metric)


def group_rows(rows: Sequence[Row], metric: str) -> Groups:
    """Return the nonempty groups, sorted by `metric`. Runs that aren't comparable keep their input order."""
    ranked = sorted(rows, key=lambda row: -row.values[metric])
    groups = {}
    for group in Group:
        ordered = rows if group == Group.NOT_COMPARABLE else ranked
        if members := [row for row in ordered if row.group == group]:
            groups[group] = members
    return groups


def list_breakdown_metrics(benchmark: Benchmark, rows: Iterable[Row], metric_group: str) -> list[str]:
    """Return the metrics in `metric_group` that any of the rows has, in display order."""
    members = list(dict.fromkeys(member for row in rows for member in select_group(row.values, metric_group)))
    if benchmark.metric_groups[metric_group].is_ordinal:
        members.sort(key=int)
    return [f"{metric_group}/{member}" for member in members]


def list_function_columns(summaries: Sequence[Summary]) -> FunctionColumns:
    """Name a column for each metric function. Different versions of one function get different columns."""
    keys = [(name, metric.function_sha256) for each in summaries for name, metric in each.function_metrics.items()]
    version_counts = Counter(name for name, _ in set(keys))
    return {(name, sha256): name if version_counts[name] == 1 else f"{name} ({sha256[:8]})" for name, sha256 in keys}


def _format_settings(settings: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {value}" for name, value in settings.items() if value is not None)


def _choose_group(rewritten: bool, trained_on_benchmark: bool) -> Group:
    if trained_on_benchmark:
        return Group.TRAINED
    return Group.REWRITTEN if rewritten else Group.ORIGINAL


def build_run_row(name: str, summary: Summary, function_columns: FunctionColumns) -> Row:
    source = summary.provenance.source
    seeds = summary.provenance.seeds
    if isinstance(source, SuppliedRecord):  # The actual seeds are unknown.
        settings = "1 image a prompt" if len(seeds) == 1 else f"{len(seeds)} images a prompt"
    else:
        lora = source.lora if isinstance(source, PipelineRecord) else None
        adapter = {"LoRA": Path(lora.name).name, "LoRA scale": lora.scale} if lora else {}
        settings = _format_settings(source.settings | adapter | {"seeds": seeds})
    group = _choose_group(summary.rewritten, summary.provenance.trained_on_benchmark)
    bound_warnings = [
        f"Some scores are exactly 0, so {label} is only a lower bound."
        for metric, label in summary.benchmark.headline_metrics.items()
        if metric in summary.lower_bounds
    ]
    exact_estimates = {metric: each for metric, each in summary.metrics.items() if metric not in summary.lower_bounds}
    functions = {function_columns[key, each.function_sha256]: each for key, each in summary.function_metrics.items()}
    texts = {metric: format_metric(summary, metric) for metric in summary.metrics}
    intervals = {metric: (estimate.low, estimate.high) for metric, estimate in exact_estimates.items()}
    return Row(
        name=name,
        qualifiers=add_qualifiers("", summary),
        group=group if can_be_ranked(summary) else Group.NOT_COMPARABLE,
        origin=Origin.SUPPLIED if summary.caveats.keys() & UNVERIFIED_CAVEATS else Origin.MEASURED,
        source=" ".join([*summary.reasons, *bound_warnings]),
        settings=settings,
        rewritten=summary.rewritten,
        refused=summary.refused,
        values={metric: estimate.value for metric, estimate in (summary.metrics | functions).items()},
        texts=texts | {column: format_function_metric(each) for column, each in functions.items()},
        intervals=intervals | {column: each.interval for column, each in functions.items() if each.interval},
        function_decimals={column: each.decimals for column, each in functions.items()},
        lower_bounds=summary.lower_bounds,
        date=summary.date,
        weights_sha256=source.sha256 if isinstance(source, ModelRecord) else None,
    )


def build_published_row(result: PublishedResult) -> Row:
    settings = _format_settings({**result.settings, "rewriter": result.rewriter})
    return Row(
        name=result.name,
        qualifiers=result.label.removeprefix(result.name),
        group=_choose_group(result.rewritten, result.trained_on_benchmark),
        origin=Origin.PUBLISHED,
        source=result.source,
        settings=", ".join(filter(None, [settings, result.notes])),
        parameters=result.parameters,
        rewritten=result.rewritten,
        decimals=result.decimals,
        values=result.metrics,
        texts={metric: result.format_value(metric) for metric in result.metrics},
    )
