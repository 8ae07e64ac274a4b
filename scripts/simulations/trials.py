"""Monte Carlo trials of each statistical decision, through the production code.

Each `simulate_*` function returns error rates and costs by name. The names are keys in results/simulations.json.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product

import numpy as np

from evals.checks.pairing import estimate_gap
from evals.checks.published import check_metrics
from evals.records.summary import Verdict
from geneval2.benchmarks.base import PublishedResult
from geneval2.benchmarks.geneval2.diagnosis import AtomTable, find_weak_topics
from geneval2.benchmarks.geneval2.metrics import AM, GM
from geneval2.scores.metrics import PromptScores, estimate_interval
from geneval2.scores.sequential import SequentialTestResult, get_bounded_scores
from geneval2.scores.significance import SIGNIFICANCE_LEVEL, compute_p_value
from simulations.population import PROMPT_COUNT, Population
from simulations.regressions import run_gate, run_sweep

Figures = dict[str, float]
# A grid of three guidance scales, two step counts and two checkpoints, as fractions of the best point's GM. Without
# guidance, SD3.5-Medium's published GM falls to 0.70 of its best. The other fractions are arbitrary.
GRID = [guidance * steps * age for guidance, steps, age in product((1, 0.93, 0.7), (1, 0.9), (1, 0.55))]
VARIANT_COUNT = 4  # Weakened models per setting, so that no rate depends on a single sample of failed atoms.


def _average_trials(run_trial: Callable[[], Mapping[str, float]], trial_count: int) -> Figures:
    results = [run_trial() for _ in range(trial_count)]
    return {name: float(np.mean([result[name] for result in results])) for name in results[0]}


def _take_first_prompts(scores: PromptScores, size: int) -> PromptScores:
    return PromptScores(scores.totals[:, :size], scores.weights[:size], scores.strata[:size])


def simulate_intervals(model: Population, trial_count: int, rng: np.random.Generator) -> Figures:
    def run_trial() -> Figures:
        rows, seeds = model.draw_prompts(rng), model.draw_seeds(rng)
        figures: Figures = {}
        for metric in (GM, AM):
            interval = estimate_interval(model.get_metric_scores(metric, rows, seeds[:1]))
            is_covered = interval.low <= model.true_scores[metric].value <= interval.high
            figures[f"interval covers {metric.upper()}, %"] = 100 * is_covered
        return figures

    return _average_trials(run_trial, trial_count)


def simulate_published_check(model: Population, trial_count: int, rng: np.random.Generator) -> Figures:
    def run_trial() -> Figures:
        rows, seeds = model.draw_prompts(rng), model.draw_seeds(rng)
        published_scores = model.get_all_scores(rows, seeds[-1:])
        published_values = {metric: round(scores.value, 2) for metric, scores in published_scores.items()}
        published = PublishedResult(name="", source="", metrics=published_values, decimals=2)
        measured = model.get_all_scores(rows, seeds[:1])
        replicates = model.get_all_scores(rows[: PROMPT_COUNT // 4], seeds[:2, : PROMPT_COUNT // 4])
        four_seeds = model.get_all_scores(rows, seeds[:-1])
        checks = {
            "one image": check_metrics(measured, published, GM, measured),
            "second images": check_metrics(measured, published, GM, measured, replicates),
            "four seeds": check_metrics(four_seeds, published, GM, four_seeds),
        }
        figures = {}
        for name, metric_checks in checks.items():
            is_inconsistent = any(check.verdict == Verdict.INCONSISTENT for check in metric_checks.values())
            figures[f"published check, {name}: false alarms, %"] = 100.0 * is_inconsistent
            figures[f"published check, {name}: detectable GM"] = metric_checks[GM].detectable or 0
        gm = checks["second images"][GM]
        assert gm.detectable is not None and gm.tolerance is not None
        shifted = gm.difference + rng.choice([-1, 1]) * gm.detectable
        figures["published check, second images: detectable GM caught, %"] = 100 * (abs(shifted) > gm.tolerance)
        return figures

    figures = _average_trials(run_trial, trial_count)
    single_image_effect, replicate_effect = (
        figures[f"published check, {name}: detectable GM"] for name in ("one image", "second images")
    )
    return figures | {"published check: times sharper": single_image_effect / replicate_effect}


def _is_significant_drop(difference: PromptScores) -> bool:
    """Run the t-test before the slow bootstrap, whose interval can exclude zero only if the t-test is significant."""
    return (
        difference.value < 0
        and compute_p_value(difference) < SIGNIFICANCE_LEVEL
        and estimate_gap(difference).is_significant
    )


def simulate_plain_gate(model: Population, trial_count: int, rng: np.random.Generator) -> Figures:
    def run_trial() -> Figures:
        rows, seeds = model.draw_prompts(rng), model.draw_seeds(rng)
        differences = [
            model.get_metric_scores(metric, rows, seeds[:1]).subtract_paired(
                model.get_metric_scores(metric, rows, seeds[1:2])
            )
            for metric in (GM, AM)
        ]
        figures = {}
        for size in (16, 64):
            is_failed = any(_is_significant_drop(_take_first_prompts(difference, size)) for difference in differences)
            figures[f"plain gate, {size} prompts: false alarms, %"] = 100.0 * is_failed
        return figures

    return _average_trials(run_trial, trial_count)


def simulate_margin_gate(model: Population, max_drop: float, trial_count: int, rng: np.random.Generator) -> Figures:
    """Simulate --max-drop on candidates with new seed noise. Their drops are expectations over seeds."""

    def measure_outcomes(candidates: Sequence[Population], metrics: Sequence[str]) -> Figures:
        def run_trial() -> Figures:
            rows, seeds = rng.permutation(model.draw_prompts(rng)), model.draw_seeds(rng)
            candidate = candidates[int(rng.integers(len(candidates)))]
            before = {
                metric: get_bounded_scores(model.get_metric_scores(metric, rows, seeds[:1])) for metric in metrics
            }
            after = {
                metric: get_bounded_scores(candidate.get_metric_scores(metric, rows, seeds[1:2])) for metric in metrics
            }
            outcome, image_count = run_gate(before, after, max_drop / 100)
            return {"images": image_count} | {each.value: 100.0 * (outcome == each) for each in SequentialTestResult}

        return _average_trials(run_trial, trial_count)

    def create_weakened_variants(metric: str, drop: float) -> list[Population]:
        return [
            model.create_weakened(metric, model.true_scores[metric].value - drop, rng) for _ in range(VARIANT_COUNT)
        ]

    figures: Figures = {}
    for name, metrics, weakened_metric in (("AM", [AM], AM), ("GM and AM", (GM, AM), GM)):
        equal = measure_outcomes([model], metrics)
        at_margin, at_twice = (
            measure_outcomes(create_weakened_variants(weakened_metric, times * max_drop), metrics) for times in (1, 2)
        )
        figures |= {
            f"gate on {name}: false alarms, %": equal["failed"],
            f"gate on {name}: equal model undecided, %": equal["undecided"],
            f"gate on {name}: images for an equal model": equal["images"],
            f"gate on {name}: expected drop of the margin is let through, %": at_margin["passed"],
            f"gate on {name}: twice the margin fails, %": at_twice["failed"],
            f"gate on {name}: images at twice the margin": at_twice["images"],
        }
    return figures


def simulate_sweep(model: Population, trial_count: int, rng: np.random.Generator) -> Figures:
    best = model.true_scores[GM].value
    spread = [model, *(model.create_weakened(GM, fraction * best, rng) for fraction in GRID[1:])]
    tied = [model] * len(GRID)

    def run_sweep_trial(points: list[Population]) -> Figures:
        """Sweep `points`, of which the first is the true best. Their images are sampled independently."""
        rows = rng.permutation(model.draw_prompts(rng))
        scores = [point.get_metric_scores(GM, rows, model.draw_seeds(rng)[:1]) for point in points]
        sizes = run_sweep(np.array(list(map(get_bounded_scores, scores))))
        return {"images": 100 * sizes.mean() / PROMPT_COUNT, "lost": 100.0 * (sizes[0] < PROMPT_COUNT)}

    on_grid = _average_trials(lambda: run_sweep_trial(spread), trial_count)
    on_ties = _average_trials(lambda: run_sweep_trial(tied), trial_count)
    return {
        "sweep: share of the images, %": on_grid["images"],
        "sweep: best point dropped, %": on_grid["lost"],
        "sweep of equal points: best point dropped, %": on_ties["lost"],
    }


def simulate_findings(model: Population, trial_count: int, rng: np.random.Generator) -> Figures:
    """Measure how often an object is reported as weak when the scores of all object questions are shuffled."""
    rows = [index % len(model.prompts) for index in range(PROMPT_COUNT)]
    prompts = [model.prompts[row] for row in rows]
    is_object = np.array([atom.skill == "object" for prompt in prompts for atom in prompt.atoms])
    ends = np.cumsum([len(prompt.atoms) for prompt in prompts])[:-1]

    def run_trial() -> Figures:
        seeds = model.draw_seeds(rng)[0]
        atoms = np.concatenate([model.scores[seed][row] for seed, row in zip(seeds, rows, strict=True)])
        atoms[is_object] = rng.permutation(atoms[is_object])
        table = AtomTable(prompts, [[part.tolist() for part in np.split(atoms, ends)]])
        return {"findings: false alarms, %": 100.0 * any(topic.kind == "object" for topic in find_weak_topics(table))}

    return _average_trials(run_trial, trial_count)
