"""Measure the error rates and costs of the intervals, checks, gate and sweep, by resampling real score lists."""

import logging
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed, InputError, format_list
from aurora.common.files import write_json
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.benchmarks.geneval2.metrics import GM
from geneval2.prompts.schema import Prompt
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.score_lists import ScoreLists, read_score_lists
from simulations import trials
from simulations.population import Population
from simulations.regressions import Scenario, simulate_cells

logger = logging.getLogger(__name__)

# Maps a substring of figure names, which are keys in results/simulations.json, to their allowed range.
Targets = dict[str, tuple[float, float]]
ERROR_RATES: Targets = {
    "interval covers": (93, 97),
    "false alarms": (0, 5),
    "drop passes": (0, 10),
    "point dropped": (0, 5),
}
SAVINGS: Targets = {
    "times sharper": (1.7, math.inf),
    "gate on AM: images for an equal model": (0, 160),
    "gate on GM and AM: images for an equal model": (0, 320),
}
MAX_DROP = 3
# For each level of GM, the margin in points. It must be below the score.
MARGIN_AT_GM = {3: 1, 25: MAX_DROP, 60: MAX_DROP, 85: MAX_DROP}


@dataclass(frozen=True, kw_only=True)
class Options:
    seeds: Path
    """A directory of real scores: benchmark.jsonl, and a score_lists.seedN.json for each of several seeds."""
    scores: tuple[Path, ...] = ()
    """More real score files, each with one image per official prompt."""
    benchmark_data: Path | None = None
    trials: int = 2000
    cell_trials: int = 100
    """The number of trials for each combination of score file, level of GM, pattern and seed noise."""
    out: Path = Path("results/simulations.json")


def read_population(directory: Path) -> Population:
    prompts = load_prompts(directory / "benchmark.jsonl")
    scores = [
        read_score_lists(path, PromptSubset(prompts)) for path in sorted(directory.glob("score_lists.seed*.json"))
    ]
    if len(scores) < 3:
        raise InputError(f"{directory} must have score lists for at least 3 seeds. Got {len(scores)}.")
    return Population(prompts, scores)


def simulate_population(model: Population, trial_count: int) -> trials.Figures:
    rng = np.random.default_rng(1)
    figures = trials.simulate_intervals(model, trial_count // 2, rng)  # The slower simulations get fewer trials.
    figures |= trials.simulate_findings(model, trial_count // 4, rng)
    figures |= trials.simulate_published_check(model, trial_count, rng)
    figures |= trials.simulate_plain_gate(model, trial_count, rng)
    figures |= trials.simulate_margin_gate(model, MAX_DROP, trial_count // 4, rng)
    figures |= trials.simulate_sweep(model, trial_count // 4, rng)
    return {name: round(value, 2) for name, value in figures.items()}


def simulate_regressions(prompts: Sequence[Prompt], scores: Sequence[ScoreLists], trial_count: int) -> trials.Figures:
    rng = np.random.default_rng(2)
    figures: dict[str, float] = {}
    for gm, margin in MARGIN_AT_GM.items():
        cells = simulate_cells(Scenario(prompts, scores, gm, rng), margin / 100, trial_count)
        figures |= {f"GM {gm}, {name}": value for name, value in cells.items()}
    return figures


def list_missed_targets(figures: trials.Figures, targets: Targets) -> list[str]:
    return [
        f"{name} is {value}, outside {low} to {high}"
        for name, value in figures.items()
        for substring, (low, high) in targets.items()
        if substring in name and not low <= value <= high
    ]


def main(options: Options) -> None:
    real = read_population(options.seeds)
    rng = np.random.default_rng(0)
    # The savings depend on the fraction of variance due to seeds, which is far higher in the last model.
    models = {
        "real": (real, ERROR_RATES | SAVINGS),
        "weak": (real.create_weakened(GM, 10, rng, every_seed=True), ERROR_RATES | SAVINGS),
        "weak and noisy": (real.create_weakened(GM, 10, rng), ERROR_RATES),
    }
    results = {}
    missed = []
    for name, (model, targets) in models.items():
        results[name] = {"GM": round(model.true_scores[GM].value, 2)} | simulate_population(model, options.trials)
        missed += [f"{name}: {miss}" for miss in list_missed_targets(results[name], targets)]
        print(name, results[name], flush=True)

    score_sets = {options.seeds.name: (real.prompts, real.scores)}
    for path in options.scores:
        subset = PromptSubset(load_prompts(options.benchmark_data))
        score_sets[path.stem] = (subset.prompts, [read_score_lists(path, subset, max_score=math.inf)])
    worst_rates: trials.Figures = {}  # For each cell, over the score files.
    for name, (prompts, scores) in score_sets.items():
        figures = simulate_regressions(prompts, scores, options.cell_trials)
        missed += [f"{name}: {miss}" for miss in list_missed_targets(figures, ERROR_RATES)]
        worst_rates = {cell: max(rate, worst_rates.get(cell, 0)) for cell, rate in figures.items()}
        logger.info("Simulated %s.", name)
    regressions = {"trials": options.cell_trials, "score_files": list(score_sets), "worst_rates": worst_rates}
    write_json(options.out, {"trials": options.trials, "models": results, "regressions": regressions})
    if missed:
        raise CheckFailed(f"Missed targets:{format_list(missed)}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
