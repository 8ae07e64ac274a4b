"""A table of several benchmarks, with a row for each model and a column for each benchmark.

A column holds one judge, answer rule and set of prompts, so a benchmark that was run in two ways gets two columns.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from aurora.common.hashing import hash_json
from evals.checks.ranking import Protocol, Rank, get_official_protocol, get_protocol
from evals.records.output_directory import SUMMARY_FILE, get_unique_names
from evals.records.source import FunctionRecord, SuppliedRecord
from evals.records.summary import Summary
from evals.tables.rows import Row, build_published_row, build_run_row, list_function_columns
from geneval2.benchmarks import BENCHMARKS
from geneval2.benchmarks.base import Benchmark, PublishedResult

PublishedRows = Mapping[Benchmark, Sequence[PublishedResult]]


@dataclass(frozen=True)
class Column:
    header: str
    protocol: Protocol
    metric: str  # A key of `Row.values`.


@dataclass(frozen=True)
class ModelRow:
    name: str
    results: dict[Protocol, Row]

    @property
    def first_result(self) -> Row:
        return next(iter(self.results.values()))

    @property
    def qualifiers(self) -> str:
        """The qualifiers that all its results share. The others are in each cell's note."""
        return " (rewritten prompts)" if self.first_result.rewritten else ""

    def get_result(self, column: Column) -> Row | None:
        result = self.results.get(column.protocol)
        return result if result and column.metric in result.values else None


@dataclass(frozen=True)
class MultiBenchmarkTable:
    columns: Sequence[Column]
    rows: Sequence[ModelRow]
    with_intervals: bool


@dataclass
class ModelRuns:
    """One model's runs, by directory."""

    runs: dict[Path, Summary] = field(default_factory=dict)
    label: str = ""


@dataclass(frozen=True)
class _RunIdentity:
    """The fields of a run that determine its row."""

    name: str | None
    model_key: str  # A checksum of the weights and settings.
    has_known_weights: bool
    rewritten: bool
    protocol: Protocol


def expand_run_directories(paths: Sequence[Path]) -> list[Path]:
    """Replace the --out of a run of several benchmarks with its run directories, and drop duplicates."""
    directories = []
    for path in paths:
        children = [path / name for name in BENCHMARKS if (path / name).is_dir()]
        if (path / SUMMARY_FILE).exists() or not children:
            directories.append(path)
        else:
            directories += children
    return list({directory.resolve(): directory for directory in directories}.values())


def needs_several_columns(summaries: Sequence[Summary]) -> bool:
    """Return whether the runs differ in their benchmark, or in a judge that the benchmark's column is named for."""
    protocols = list(map(get_protocol, summaries))
    substitutes = {(each.judge, each.answer_rule) for each in protocols if each.benchmark.has_substitute_judge}
    return len({each.benchmark for each in protocols}) > 1 or len(substitutes) > 1


def group_runs_by_model(runs: Mapping[Path, Summary]) -> list[ModelRuns]:
    """Group the runs by their weights and settings, or by --name where the weights are unknown, in input order."""
    models: list[ModelRuns] = []
    identities = {directory: _get_identity(summary) for directory, summary in runs.items()}
    # A run with both a name and known weights comes first, since it links runs that have only one of them.
    for directory, summary in sorted(runs.items(), key=lambda run: not (run[1].name and _has_known_weights(run[1]))):
        identity = identities[directory]
        matches = [model for model in models if _belongs_to_model(identity, [identities[each] for each in model.runs])]
        if len(matches) > 1:
            parent = directory.resolve().parent
            matches = [model for model in matches if parent in (each.resolve().parent for each in model.runs)]
        if len(matches) != 1:
            matches = [ModelRuns()]
            models += matches
        matches[0].runs[directory] = summary
    models.sort(key=lambda model: min(map(list(runs).index, model.runs)))

    names = [next(filter(None, (summary.name for summary in model.runs.values())), None) for model in models]
    directories = [get_model_directory(*next(iter(model.runs.items()))) for model in models]
    if len(set(directories)) < len(directories):  # One --out holds the runs of several models.
        directories = [next(iter(model.runs)) for model in models]
    for model, name, directory_name in zip(models, names, get_unique_names(directories), strict=True):
        model.label = f"{name} ({directory_name})" if name and names.count(name) > 1 else name or directory_name
    return models


def get_model_directory(directory: Path, summary: Summary) -> Path:
    """Return the --out that a run directory is a part of, if it is named for its benchmark, or else the directory."""
    return directory.absolute().parent if directory.name == summary.benchmark.name else directory.absolute()


def _has_known_weights(summary: Summary) -> bool:
    source = summary.provenance.source
    return not (isinstance(source, SuppliedRecord) or (isinstance(source, FunctionRecord) and source.version is None))


def _get_identity(summary: Summary) -> _RunIdentity:
    source = summary.provenance.source
    settings = None if isinstance(source, SuppliedRecord) else source.settings
    model_key = hash_json([source.sha256, settings, summary.provenance.substitute_decoder])
    return _RunIdentity(summary.name, model_key, _has_known_weights(summary), summary.rewritten, get_protocol(summary))


def _belongs_to_model(run: _RunIdentity, others: Sequence[_RunIdentity]) -> bool:
    """Return whether `run` matches one of a model's runs, conflicts with none, and has a free column."""

    def has_conflict(other: _RunIdentity) -> bool:
        has_other_weights = run.has_known_weights and other.has_known_weights and run.model_key != other.model_key
        has_other_name = bool(run.name and other.name) and run.name != other.name
        return has_other_weights or has_other_name or run.protocol == other.protocol or run.rewritten != other.rewritten

    has_match = any(run.model_key == other.model_key or (run.name and run.name == other.name) for other in others)
    return has_match and not any(map(has_conflict, others))


def build_multi_benchmark_table(
    runs: Mapping[Path, Summary],
    published: PublishedRows,
    with_intervals: bool = True,
    ranks: Mapping[Path, Rank] | None = None,
) -> MultiBenchmarkTable:
    """Return the runs' rows, followed by the published ones. Those appear only in columns of the official protocol."""
    function_columns = list_function_columns(list(runs.values()))
    rows = []
    for model in group_runs_by_model(runs):
        results = {}
        for directory, summary in model.runs.items():
            result = build_run_row(model.label, summary, function_columns)
            results[get_protocol(summary)] = replace(result, rank=ranks.get(directory) if ranks else None)
        rows.append(ModelRow(model.label, results))
    summaries = {get_protocol(summary): summary for summary in runs.values()}
    columns = []
    for benchmark in BENCHMARKS.values():
        variants = {protocol: summary for protocol, summary in summaries.items() if protocol.benchmark == benchmark}
        for protocol, title in _format_titles(variants).items():
            label = f" {benchmark.get_label(benchmark.primary_metric)}" if len(benchmark.headline_metrics) > 1 else ""
            header = benchmark.title + label + title.removeprefix(benchmark.title)
            columns.append(Column(header, protocol, benchmark.primary_metric))
            for metric in function_columns.values():
                column = Column(f"{metric} on {title}", protocol, metric)
                columns += [column] if any(row.get_result(column) for row in rows) else []
    return MultiBenchmarkTable(columns, [*rows, *_build_published_rows(published, list(summaries))], with_intervals)


def _format_titles(variants: Mapping[Protocol, Summary]) -> dict[Protocol, str]:
    """Return a distinct title for each way in which one benchmark was run."""
    titles = {}
    for protocol, summary in variants.items():
        benchmark = protocol.benchmark
        judge = summary.provenance.judge
        details = []
        if protocol.judge or benchmark.has_substitute_judge:
            details.append(Path(judge.name).name or judge.name if judge else "unknown judge")
        if len({other.answer_rule for other in variants if other.judge == protocol.judge}) > 1:
            details.append(protocol.answer_rule)
        if protocol.data_sha256 != benchmark.prompts_sha256:
            details.append(f"{summary.prompts} {'custom ' if summary.custom_prompts else ''}prompts")
        titles[protocol] = f"{benchmark.title} ({', '.join(details)})" if details else benchmark.title
    return _number_duplicates(titles)


def _number_duplicates[K: Hashable](titles: Mapping[K, str]) -> dict[K, str]:
    totals = Counter(titles.values())
    counts: Counter[str] = Counter()
    numbered = {}
    for key, title in titles.items():
        counts[title] += 1
        numbered[key] = f"{title} #{counts[title]}" if totals[title] > 1 else title
    return numbered


def _build_published_rows(published: PublishedRows, protocols: Sequence[Protocol]) -> list[ModelRow]:
    """Merge the results that have one model's name. Each cell keeps its own source and settings."""
    rows: list[ModelRow] = []
    for benchmark, results in published.items():
        protocol = get_official_protocol(benchmark)
        for result in map(build_published_row, results if protocol in protocols else []):
            new_row = ModelRow(result.name, {protocol: result})
            matches = [row for row in rows if (row.name, row.qualifiers) == (new_row.name, new_row.qualifiers)]
            if free_row := next((row for row in matches if protocol not in row.results), None):
                free_row.results[protocol] = result
            else:
                rows.append(new_row)
    return rows
