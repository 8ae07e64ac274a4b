"""Paired differences between runs on the same prompts: comparisons, twin gaps and sweep rankings."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import combinations

import numpy as np

from aurora.common.errors import InputError
from evals.records.experiments import Effect, Gap, Level, RankedPoint, Sweep, SweepProvenance, SweptModel
from evals.records.function_metrics import average_seeds, estimate_mean
from evals.records.run import Run
from evals.records.source import get_sweep_point
from evals.records.summary import FORMAT_VERSION, Conditions, TwinCheck, TwinGap, find_caveats
from geneval2.benchmarks.base import Benchmark, Topic, join_names
from geneval2.judges.spec import JudgeRecord
from geneval2.prompts.schema import Prompt
from geneval2.scores.metrics import Estimate, PromptScores, estimate_interval, split_metric_name
from geneval2.scores.significance import run_holm_tests

logger = logging.getLogger(__name__)

MIN_TOPIC_PROMPTS = 8  # Fewer differences can be nearly equal by chance, which gives a t-test a spurious p-value.


def validate_same_protocol(
    benchmark: Benchmark, first: JudgeRecord | None, second: JudgeRecord | None, names: str
) -> None:
    """Require the same judge and answer rule. None means supplied scores, which count as the official protocol."""
    judges = (first, second)
    if first and second:
        has_same_judge = first.has_same_weights(second)
    else:
        has_same_judge = all(map(benchmark.is_official_judge, filter(None, judges)))
    differences = [] if has_same_judge else ["judge"]
    if len({judge.answer_rule if judge else benchmark.answer_rule for judge in judges}) > 1:
        differences.append("answer rule")
    if differences:
        details = " against ".join(
            f"{judge.name} ({judge.identity[:8]}, {judge.answer_rule})"
            if judge
            else f"supplied scores (assumed official, {benchmark.answer_rule})"
            for judge in judges
        )
        raise InputError(f"{names} differ in their {' and '.join(differences)}: {details}. Score both identically.")


def validate_pairable(first: Run, second: Run) -> None:
    """Require the same benchmark, protocol and prompts."""
    names = f"{first.folder} and {second.folder}"
    benchmark = first.benchmark
    if benchmark != second.benchmark:
        raise InputError(f"{names} are runs of different benchmarks: {benchmark.name} and {second.benchmark.name}.")
    validate_same_protocol(benchmark, first.provenance.judge, second.provenance.judge, names)
    if first.record.hard_scores != second.record.hard_scores:
        raise InputError(f"{names} differ in their protocol. In one of them: {benchmark.hard_scores_caveat}")
    if first.provenance.data_sha256 != second.provenance.data_sha256:
        has_missing = first.provenance.missing_image_count or second.provenance.missing_image_count
        hint = ", and with images of the same prompts" if has_missing else ""
        raise InputError(
            f"{names} have different prompts. Rerun them with the same --benchmark-data and --limit{hint}."
        )


def select_prompt_scores(run: Run, prompts: Sequence[Prompt], metric: str) -> PromptScores:
    """Return a headline metric of `run` on a subset of its prompts, which must be in the run's order."""
    texts = {prompt.text for prompt in prompts}
    mask = np.array([prompt.text in texts for prompt in run.prompts])
    return run.prompt_scores[metric].select_prompts(mask)


def estimate_difference(difference: PromptScores) -> Estimate:
    return estimate_interval(difference, lower_limit=-100)


def estimate_gap(difference: PromptScores, passes_correction: bool = True) -> Gap:
    """Estimate a gap. It is significant if its interval excludes zero and it passes its family's correction."""
    interval = estimate_difference(difference)
    return Gap(interval.value, interval.low, interval.high, bool(passes_correction) and not interval.contains_value(0))


def compute_gap(first: Run, second: Run, metric: str, passes_correction: bool = True) -> Gap:
    """Return `second` minus `first` in `metric`. `compare` and the gate both use this, so that they agree."""
    is_lower_bound = metric in first.record.lower_bounds or metric in second.record.lower_bounds
    difference = second.prompt_scores[metric].subtract_paired(first.prompt_scores[metric])
    return replace(estimate_gap(difference, passes_correction and not is_lower_bound), of_lower_bound=is_lower_bound)


def compare_with_first(runs: Mapping[str, Run]) -> dict[str, dict[str, Gap]]:
    """Return each later run's gap from the first, as [run][metric]. Non-headline metrics are one family of tests."""
    (_, first), *others = runs.items()
    differences = {}
    for name, run in others:
        validate_pairable(first, run)
        for metric, scores in first.prompt_scores.items():
            if metric not in first.benchmark.headline_metrics:
                differences[name, metric] = run.prompt_scores[metric].subtract_paired(scores)
    passes = dict(zip(differences, run_holm_tests(list(differences.values())), strict=True))
    return {
        name: {
            metric: compute_gap(first, run, metric, passes.get((name, metric), True)) for metric in first.prompt_scores
        }
        for name, run in others
    }


def compare_function_metrics(first: Run, second: Run) -> dict[str, Gap]:
    """Return `second` minus `first` in each metric function that both have, on the function's own scale."""
    gaps = {}
    metrics = [run.record.function_metrics for run in (first, second)]
    for name in metrics[0] | metrics[1]:
        if absent := [run.folder for run in (first, second) if name not in run.function_values]:
            reason = f"{absent[0]} has no values of it. Rerun it with --metric-function"
        elif metrics[0][name].function_sha256 != metrics[1][name].function_sha256:
            reason = f"{first.folder} and {second.folder} used different versions of it. Rerun both with one version"
        else:
            before, after = (average_seeds(run.function_values[name]) for run in (first, second))
            if interval := estimate_mean(after - before):
                gaps[name] = Gap(interval.value, interval.low, interval.high, not interval.contains_value(0))
                continue
            reason = "fewer than two prompts have a value in both runs"
        logger.warning(f"The metric {name} is not compared, because {reason}.")
    return gaps


def compare_topics(first: Run, second: Run) -> dict[Topic, Gap]:
    """Return `second` minus `first` in each of the benchmark's topics, as one family of tests."""
    before, after = (run.benchmark.compute_topic_scores(run.prompts, run.scores) for run in (first, second))
    differences = [after[topic].subtract_paired(scores) for topic, scores in before.items()]
    return {
        topic: estimate_gap(difference, passes and len(difference.weights) >= MIN_TOPIC_PROMPTS)
        for topic, difference, passes in zip(before, differences, run_holm_tests(differences), strict=True)
    }


def describe_changes(benchmark: Benchmark, gaps: Mapping[Topic, Gap]) -> list[str]:
    """Describe the topics that got significantly worse and better, largest change first."""

    def format_change(topic: Topic) -> str:
        label = benchmark.topic_kinds[topic.kind].label_format.format(topic.name)
        return f"the {topic.kind} {label} ({gaps[topic].value:+.1f})"

    sentences = []
    for direction, sign in (("Worse", -1), ("Better", 1)):
        topics = [topic for topic, gap in gaps.items() if gap.is_significant and sign * gap.value > 0]
        topics.sort(key=lambda topic: -abs(gaps[topic].value))
        if topics:
            sentences.append(f"{direction}: {join_names(list(map(format_change, topics)))}.")
    if gaps and not sentences:
        return [f"No single {join_names(list(benchmark.topic_kinds), 'or')} changed significantly."]
    return sentences


def compare_with_twin(run: Run, twin: Run) -> TwinCheck:
    """Return `run` minus `twin` in each metric that has a twin gap, as one family of tests."""
    excluded = {name for name, group in run.benchmark.metric_groups.items() if not group.has_twin_gap}
    metrics = [metric for metric in run.prompt_scores if split_metric_name(metric)[0] not in excluded]
    differences = [run.prompt_scores[metric].subtract_paired(twin.prompt_scores[metric]) for metric in metrics]
    gaps = {
        metric: TwinGap(
            twin=twin.record.metrics[metric], gap=estimate_difference(difference), is_significant=is_significant
        )
        for metric, difference, is_significant in zip(metrics, differences, run_holm_tests(differences), strict=True)
    }
    return TwinCheck(data_sha256=twin.provenance.data_sha256, refused=twin.record.refused, metrics=gaps)


def rank_runs(runs: Sequence[Run], ranked_by: str, run_labels: Sequence[str] = ()) -> Sweep:
    """Rank a sweep's runs by the headline metric `ranked_by`, and estimate the effect of each varied factor.

    In a sweep over several training runs, `run_labels` names the training run of each of `runs`.
    """
    partial_points = [get_sweep_point(run.provenance.source) for run in runs]
    if run_labels:
        partial_points = [{"run": label} | point for label, point in zip(run_labels, partial_points, strict=True)]
    factors = dict.fromkeys(factor for point in partial_points for factor in point)  # Pipelines differ in settings.
    points = [{factor: point.get(factor) for factor in factors} for point in partial_points]
    scores = [run.prompt_scores[ranked_by] for run in runs]
    largest = max(runs, key=lambda run: len(run.prompts)).record

    def subtract_runs(lower: int, higher: int) -> PromptScores:
        """Pair two runs on the prompts of the lower-ranked one, which are a subset of the other's."""
        return scores[lower].subtract_paired(select_prompt_scores(runs[higher], runs[lower].prompts, ranked_by))

    ranking = []
    for index, gap, beats in _rank_scores(scores, subtract_runs):
        run = runs[index]
        ranking.append(
            RankedPoint(
                directory_name=run.folder.name,
                point=points[index],
                weights=run.provenance.source.sha256,
                metrics={metric: run.record.metrics[metric] for metric in run.benchmark.headline_metrics},
                gap=gap,
                beats=beats,
                refused=run.record.refused,
                stopped_at=len(run.prompts) if len(run.prompts) < largest.prompts else None,
            )
        )
    is_full_grid = not any(row.stopped_at for row in ranking)
    varied = [factor for factor in factors if is_full_grid and len({point[factor] for point in points}) > 1]
    varied = [factor for factor in varied if not _is_confounded_with_run(factor, points)]
    conditions = {field.name: getattr(largest.provenance, field.name) for field in fields(Conditions)}
    # A sweep has every qualifier and caveat of any of its points.
    for name in ("substitute_decoder", "trained_on_benchmark", "missing_image_count"):
        conditions[name] = next(filter(None, (getattr(run.provenance, name) for run in runs)), conditions[name])
    notice = next(filter(None, (run.record.notice for run in runs)), None)
    model_name = ", ".join(dict.fromkeys(run_labels)) or largest.provenance.source.name
    provenance = SweepProvenance(source=SweptModel(model_name), **conditions)
    caveats = find_caveats(largest.benchmark, provenance, largest.prompts, notice is not None, hard_scores=False)
    return Sweep(
        format_version=FORMAT_VERSION,
        benchmark=largest.benchmark,
        notice=notice,
        prompts=largest.prompts,
        comparable=not caveats,
        reasons=list(caveats.values()),
        rewritten=any(run.record.rewritten for run in runs),
        provenance=provenance,
        ranked_by=ranked_by,
        ranking=ranking,
        effects={factor: _estimate_effects([point[factor] for point in points], scores) for factor in varied},
    )


def _is_confounded_with_run(factor: str, points: Sequence[Mapping[str, Level]]) -> bool:
    """Return whether the training runs have different levels of `factor`, as with their last steps or their EMAs."""
    if factor == "run":  # Its levels would average over different weights.
        factor = "ckpt"
    pairs = {(point.get("run"), point[factor]) for point in points}
    return len(pairs) < len({run for run, _ in pairs}) * len({level for _, level in pairs})


def _estimate_effects(levels: Sequence[Level], scores: Sequence[PromptScores]) -> list[Effect]:
    """Pool the runs at each level of a factor as if they were seeds of one run, and rank the pools."""
    distinct = list(dict.fromkeys(levels))
    pools = []
    for level in distinct:
        totals = [run_scores.totals for run_scores, run_level in zip(scores, levels, strict=True) if run_level == level]
        pools.append(replace(scores[0], totals=np.concatenate(totals)))
    entries = _rank_scores(pools, lambda lower, higher: pools[lower].subtract_paired(pools[higher]))
    return [Effect(level=distinct[index], value=pools[index].value, gap=gap) for index, gap, _ in entries]


def _rank_scores(
    scores: Sequence[PromptScores], subtract: Callable[[int, int], PromptScores]
) -> list[tuple[int, Gap | None, list[int]]]:
    """Rank `scores` best first, with stopped points last. `subtract(lower, higher)` pairs two of them by index.

    Each entry is an index, its gap from the best, and the 1-based ranks that it is significantly better than. The best
    is selected after seeing the data, so the correction covers every pair.
    """
    order = sorted(range(len(scores)), key=lambda index: (-len(scores[index].weights), -scores[index].value))
    pairs = list(combinations(range(len(order)), 2))  # (higher rank, lower rank)
    differences = {(higher, lower): subtract(order[lower], order[higher]) for higher, lower in pairs}
    is_significant = dict(zip(pairs, run_holm_tests(list(differences.values())), strict=True))

    entries = []
    for rank, index in enumerate(order):
        gap = estimate_gap(differences[0, rank], is_significant[0, rank]) if rank else None
        worse_ranks = [lower for higher, lower in pairs if higher == rank and differences[higher, lower].value < 0]
        entries.append((index, gap, [lower + 1 for lower in worse_ranks if is_significant[rank, lower]]))
    return entries
