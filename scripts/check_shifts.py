"""Verify that the shift check rejects off-by-one image sets and accepts aligned ones."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from aurora.checkpoints import DEMO_RUN, find_checkpoint
from aurora.common.cli import run_command
from aurora.common.errors import CheckFailed, InputError
from aurora.common.files import write_json
from aurora.common.records import to_json
from aurora.sampling.settings import SamplerSettings
from evals.run.flags import JudgeOptions
from evals.sources import ImageRequest
from evals.sources.checkpoint import CheckpointSource
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.shift_check import check_for_shift
from geneval2.prompts.subsets import PromptSubset

IMAGE_COUNT = 64


@dataclass(frozen=True, kw_only=True)
class Options(JudgeOptions):
    untrained: Path
    """A training run of only a few steps, as from scripts/train_demo.py --steps 10 --keep-bundled."""
    benchmark_data: Path | None = None
    out: Path = Path("results/shift-check.json")


def generate_images(run: Path, subset: PromptSubset, directory: Path, device: str) -> list[Path]:
    source = CheckpointSource(find_checkpoint(run, "ema0.999"), SamplerSettings(), device)
    texts = [prompt.text for prompt in subset.prompts]
    [paths] = source.get_image_paths(directory, texts, [0]).values()
    source.generate_images({path: ImageRequest(text, 0) for path, text in zip(paths, texts, strict=True)})
    return paths


def list_items(images: Sequence[Path], subset: PromptSubset) -> list[ImageQuestions]:
    return [ImageQuestions(path, prompt.atoms) for path, prompt in zip(images, subset.prompts, strict=True)]


def run_shift_check(images: Sequence[Path], subset: PromptSubset, judge: CachedJudge, directory: Path) -> str:
    """Return "passes", or the first line of the error with which the check rejects `images`."""
    try:
        check_for_shift(list_items(images, subset), subset, judge, directory)
    except InputError as error:
        return str(error).partition("\n")[0]
    return "passes"


def main(options: Options) -> None:
    all_prompts = load_prompts(options.benchmark_data)
    subset = PromptSubset(PromptSubset(all_prompts, IMAGE_COUNT).prompts)
    judge = CachedJudge(options.resolve_judge(), options.batch_size)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        images = generate_images(DEMO_RUN, subset, directory, judge.spec.device)
        untrained = generate_images(options.untrained, subset, directory, judge.spec.device)
        half = IMAGE_COUNT // 2
        shifted_cases = {
            "shifted forwards": images[1:] + images[:1],
            "shifted backwards": images[-1:] + images[:-1],
            "shifted from halfway": images[:half] + images[half + 1 :] + [images[half]],
        }
        outcomes = {case: run_shift_check(paths, subset, judge, directory) for case, paths in shifted_cases.items()}
        outcomes["nearly untrained"] = run_shift_check(untrained, subset, judge, directory)
        outcomes["in order"] = run_shift_check(images, subset, judge, directory)

    write_json(options.out, {"judge": to_json(judge.spec.to_record()), "images": IMAGE_COUNT, "outcomes": outcomes})
    print(options.out.read_text())
    if wrong_cases := [case for case, text in outcomes.items() if (text == "passes") == (case in shifted_cases)]:
        raise CheckFailed(f"The shift check gave the wrong result for: {', '.join(wrong_cases)}.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
