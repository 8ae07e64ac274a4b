"""The sections of one benchmark's table. Runs that aren't comparable get one for each set of prompts and judge."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from evals.checks.ranking import Rank, RankingKey, get_official_protocol, group_by_ranking
from evals.records.reading import get_run_labels
from evals.records.summary import Summary
from evals.tables.rows import (
    Group,
    Row,
    build_published_row,
    build_run_row,
    get_common_benchmark,
    group_rows,
    list_function_columns,
)
from geneval2.benchmarks.base import PublishedResult


def build_sections(
    runs: Mapping[Path, Summary], ranks: Mapping[Path, Rank], published: Iterable[PublishedResult]
) -> dict[str, list[Row]]:
    """Return each section's rows by its heading, best first."""
    summaries = list(runs.values())
    metric = get_common_benchmark(summaries).primary_metric
    function_columns = list_function_columns(summaries)
    labels = dict(zip(runs, get_run_labels(list(runs), summaries), strict=True))
    rows = []
    rankings = sorted(group_by_ranking(runs).items(), key=lambda ranking: -runs[ranking[1][0]].prompts)
    for key, directories in rankings:
        title = _describe_ranking(key, [runs[directory] for directory in directories])
        for directory in sorted(directories, key=lambda each: (each not in ranks, -runs[each].metrics[metric].value)):
            row = build_run_row(labels[directory], runs[directory], function_columns)
            rows.append(replace(row, directory=directory, ranking=title, rank=ranks.get(directory)))

    groups = group_rows([*rows, *map(build_published_row, published)], metric)
    sections = {str(group): list(members) for group, members in groups.items() if group != Group.NOT_COMPARABLE}
    comparable_rankings = {row.ranking for row in rows if row.group != Group.NOT_COMPARABLE}
    for row in groups.get(Group.NOT_COMPARABLE, []):
        suffix = ", ranked with the comparable runs" if row.rank and row.ranking in comparable_rankings else ""
        sections.setdefault(f"Not comparable with published scores: {row.ranking}{suffix}", []).append(row)
    return sections


def _describe_ranking(key: RankingKey, summaries: Sequence[Summary]) -> str:
    """Return a title that differs for each `key`, such as "32 prompts (1a2b3c4d), official judge"."""
    protocol = key.protocol
    official = get_official_protocol(protocol.benchmark)
    prompts = f"{summaries[0].prompts} prompts ({protocol.data_sha256!s:.8})"
    judges = [summary.provenance.judge for summary in summaries]
    if protocol.judge and judges[0]:
        judge = f"judge {Path(judges[0].name).name or judges[0].name} ({protocol.judge:.8})"
    else:
        judge = " or ".join(sorted({"official judge" if each else "supplied scores" for each in judges}))
    rule = f"{protocol.answer_rule} rule v{protocol.rule_version}"
    details = {
        "quantized": protocol.quantized,
        rule: (protocol.answer_rule, protocol.rule_version) != (official.answer_rule, official.rule_version),
        "scores of 0 or 1": protocol.hard_scores,
        "rewritten": key.rewritten,
        "trained on the benchmark": key.trained_on_benchmark,
    }
    parts = ["official prompts" if protocol.data_sha256 == official.data_sha256 else prompts, judge]
    return ", ".join([*parts, *(text for text, applies in details.items() if applies)])
