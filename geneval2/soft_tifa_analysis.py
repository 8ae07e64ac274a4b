"""A replacement for the official soft_tifa_analysis.py. It breaks a score file down by skill and by atomicity."""

import logging
import sys
from dataclasses import dataclass
from pathlib import Path

from aurora.common.cli import run_command
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.benchmarks.geneval2.metrics import compute_metrics
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.metrics import select_group
from geneval2.scores.score_lists import ZERO_CAUSES, has_rounded_zeros, read_score_lists

logger = logging.getLogger(__name__)

# For each official table: its title, the format of its row labels, and the prompt key that it requires.
TABLES = {
    "skills": ("Per Atom Type Analysis (Soft-TIFA AM)", "{}:", "skills"),
    "atomicity": ("Per Atomicity Analysis (Soft-TIFA GM)", "Results for Atomicity={}", "atom_count"),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    benchmark_data: Path | None = None
    """The prompt file. The default is $GENEVAL2_DATA if that is set, and otherwise the official download."""
    score_data: Path
    """The score file that geneval2.evaluation wrote with a soft_tifa method."""


def main(options: Options) -> None:
    prompts = load_prompts(options.benchmark_data)
    score_lists = read_score_lists(options.score_data, PromptSubset(prompts))
    metrics = compute_metrics(prompts, [score_lists])
    tables = []
    for group, (title, label, key) in TABLES.items():
        members = select_group(metrics, group)
        rows = [f"{label.format(name.capitalize())}\n{round(scores.value, 2)}" for name, scores in members.items()]
        if rows:
            tables.append("\n".join([title, *rows]))
        else:
            logger.warning("%s is omitted, because it needs %s for every prompt.", title, key)
    if tables:
        print("\n\n".join(tables))
    if has_rounded_zeros(score_lists):
        logger.warning(
            f"{options.score_data} has exact zeros among its soft scores, so each GM is only a lower bound. "
            f"AM is not affected. {ZERO_CAUSES}"
        )


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
