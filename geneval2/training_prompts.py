"""Write training prompts with their questions and GenEval 2's distribution of skills. None is among its 800 prompts."""

import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from aurora.common.cli import run_command
from aurora.common.errors import InputError
from geneval2.benchmarks.geneval2 import DATA_VARIABLE, GenEval2, load_prompts
from geneval2.benchmarks.geneval2.grammar import parse_scene
from geneval2.prompts.files import write_prompts
from geneval2.prompts.schema import SKILLS, Prompt
from geneval2.synthetic.grammar import generate_training_scenes

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options:
    count: int
    """The number of distinct prompts to write."""
    out: Path
    """The prompt file to write, as JSON Lines in the official schema."""
    seed: int = 0
    """The same seed gives the same prompts, and a shorter file is a prefix of a longer one."""
    hold_out: tuple[str, ...] = ()
    """Objects, attributes, relations or counts to exclude, such as: zebra pink "on top of" seven."""
    benchmark_data: Path | None = None
    """A copy of the official prompts. By default $GENEVAL2_DATA, or else the official download."""


def count_skills(prompts: Iterable[Prompt], skills: Counter[str | None]) -> Iterator[Prompt]:
    """Yield `prompts` and add their skills to `skills`. The prompts may not fit in memory."""
    for prompt in prompts:
        skills.update(atom.skill for atom in prompt.atoms)
        yield prompt


def format_skill_fractions(skills: Counter[str | None]) -> str:
    return ", ".join(f"{skill} {skills[skill] / skills.total():.1%}" for skill in SKILLS)


def main(options: Options) -> None:
    official = load_prompts(options.benchmark_data)
    if not GenEval2().is_official(official):
        raise InputError(
            f"The prompts in --benchmark-data or {DATA_VARIABLE} are not the official 800, which are needed to exclude "
            "them from the training prompts. Pass the official file, or omit both to download it."
        )
    official_scenes = [scene for prompt in official if (scene := parse_scene(prompt.text))]
    scenes = generate_training_scenes(official_scenes, options.count, options.seed, options.hold_out)

    skills: Counter[str | None] = Counter()
    write_prompts(options.out, count_skills((scene.to_prompt() for scene in scenes), skills))
    official_skills = Counter(atom.skill for prompt in official for atom in prompt.atoms)
    logger.info("Wrote %s prompts to %s.", f"{options.count:,}", options.out)
    logger.info("Their questions: %s", format_skill_fractions(skills))
    logger.info("The benchmark's: %s", format_skill_fractions(official_skills))


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
