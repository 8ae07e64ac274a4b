"""A replacement for the official evaluation.py that uses the fast judge.

It has the same flags, writes the same output file and prints the same result line.
"""

import logging
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Literal

import numpy as np

from aurora.common.cli import run_command
from aurora.common.errors import InputError
from aurora.common.files import is_stream, lock_directory, write_json
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.images.inspection import count_images, inspect_images, validate_distinct_images, validate_repeated_files
from geneval2.images.matching import ImageFlags, find_images
from geneval2.judges import Answer
from geneval2.judges.answer_rules import EXACT_RULE, OFFICIAL_JUDGE, build_vqascore_atom, is_correct_reply
from geneval2.judges.cache import CachedJudge
from geneval2.judges.flags import JudgeFlags
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.shift_check import check_for_shift
from geneval2.judges.spec import JudgeSpec
from geneval2.prompts.schema import Atom, apply_dependencies
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.metrics import geometric_mean

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options(ImageFlags, JudgeFlags):
    benchmark_data: Path | None = None
    """The prompt file. The default is $GENEVAL2_DATA if that is set, and otherwise the official download."""
    image_filepath_data: Path
    """A JSON map from each prompt to its image, or a directory of images."""
    method: Literal["vqascore", "tifa", "soft_tifa_am", "soft_tifa_gm"]
    """How to score: one question about the whole prompt, 0 or 1 for each atom, or Soft-TIFA's AM or GM."""
    output_file: Path
    """The JSON file to write. It holds one list of scores for each prompt."""


def _find_one_image_per_prompt(source: Path, subset: PromptSubset, pattern: str | None) -> list[Path]:
    images, *other_samples = find_images(source, subset, pattern)
    if other_samples:
        raise InputError(
            "--image_filepath_data has several images per prompt, but the official output format holds one. "
            "Use `geneval2 run`."
        )
    return images


def _validate_output_file(options: Options, images: Sequence[Path]) -> None:
    output_file = options.output_file
    inputs = [path for path in [options.benchmark_data, options.image_filepath_data, *images] if path]
    is_input = output_file.exists() and any(output_file.samefile(path) for path in inputs)
    if output_file.is_dir() or is_input:
        raise InputError(f"{output_file} is a directory or an input. Choose another --output_file.")


def _score_atoms(method: str, spec: JudgeSpec, atoms: Sequence[Atom], answers: Sequence[Answer]) -> list[float]:
    """Score one prompt's atoms: 0 or 1 for TIFA, and otherwise the expected answer's probability."""
    if method == "tifa":
        if spec.to_record().is_function or spec.answer_rule == EXACT_RULE:  # Their replies are already scored.
            return [int(answer.probability > 0.5) for answer in answers]
        return [int(is_correct_reply(answer.greedy, atom)) for atom, answer in zip(atoms, answers, strict=True)]
    return [answer.probability for answer in answers]


def main(options: Options) -> None:
    output_file = options.output_file
    method = options.method
    prompts = load_prompts(options.benchmark_data)
    images = _find_one_image_per_prompt(options.image_filepath_data, PromptSubset(prompts), options.image_pattern)
    _validate_output_file(options, images)
    questions = [[build_vqascore_atom(prompt)] if method == "vqascore" else prompt.atoms for prompt in prompts]

    judge = CachedJudge(options.resolve_standalone_judge(), options.batch_size)
    if not judge.spec.official:
        name = judge.spec.served.root if judge.spec.served else judge.spec.name
        logger.warning(f"The judge is {name}. Published scores are from the official {OFFICIAL_JUDGE}.")
    judge.validate_atoms({atom for atoms in questions for atom in atoms})

    # Answers are cached in this directory, so that the same command can resume after an interruption.
    parent = Path() if is_stream(output_file) else output_file.parent
    cache_directory = parent / f".{output_file.name}.unfinished"
    with lock_directory(cache_directory):
        preview_directory = cache_directory / "previews"
        validate_repeated_files([images], preview_directory)
        items = [ImageQuestions(path, atoms, preview_directory) for path, atoms in zip(images, questions, strict=True)]
        judge.log_run_plan([(cache_directory, items)])
        if not options.trust_order:
            check_for_shift(items, PromptSubset(prompts), judge, cache_directory)
        all_answers = judge.score(cache_directory, items)
        properties = inspect_images(images, preview_directory)
        validate_distinct_images([properties], [images])
        if warning := count_images(properties).format_warning():
            logger.warning(warning)
        scores = [
            _score_atoms(method, judge.spec, atoms, answers)
            for atoms, answers in zip(questions, all_answers, strict=True)
        ]
        write_json(output_file, scores, indent=None)
    shutil.rmtree(cache_directory)
    prompt_mean = geometric_mean if method == "soft_tifa_gm" else fmean
    counted = map(apply_dependencies, questions, scores)
    print(f"Score: {float(100 * np.mean([prompt_mean(atom_scores) for atom_scores in counted]))}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
