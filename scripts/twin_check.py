"""Verify that the twin gap detects a model that knows only the benchmark's vocabulary.

The model is the bundled demo. The control is synthetic images that are rendered exactly from each prompt.
"""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from aurora.checkpoints import DEMO_RUN, find_checkpoint
from aurora.common.cli import run_command
from aurora.common.files import write_json
from aurora.common.records import to_json
from aurora.sampling.settings import SamplerSettings
from evals.reports.blocks import to_terminal
from evals.reports.run_report import build_twin_section
from evals.run.flags import JudgeOptions
from evals.run.job import Job
from evals.run.pipeline import evaluate_jobs
from evals.sources.checkpoint import CheckpointSource
from evals.sources.function import FunctionSource
from geneval2.benchmarks.geneval2.grammar import AND, ATOMICITIES, MATERIALS, Scene, parse_scene
from geneval2.judges.cache import CachedJudge
from geneval2.prompts.schema import Prompt
from geneval2.synthetic.drawing import DIRECTIONS, draw_scene
from geneval2.synthetic.grammar import generate_prompts

CANDIDATE_COUNT = 4000  # The number of prompts that are generated before filtering for renderable ones.


@dataclass(frozen=True, kw_only=True)
class Options(JudgeOptions):
    per_atomicity: int = 4
    """The number of prompts for each atomicity."""
    runs: Path = Path("runs/twin-check")
    out: Path = Path("results/twin-check.json")


def parse_valid_scene(text: str) -> Scene:
    scene = parse_scene(text)
    assert scene, f"{text!r} is not in the grammar."
    return scene


def is_renderable(prompt: Prompt) -> bool:
    """Return whether flat sprites can show `prompt`. They can't show materials, verbs or depth."""
    scene = parse_valid_scene(prompt.text)
    has_material = any(attribute in MATERIALS for group in scene.groups for attribute in group.attributes)
    return not has_material and set(scene.links) <= {AND, *DIRECTIONS}


def select_renderable_prompts(per_atomicity: int) -> list[Prompt]:
    candidates = list(filter(is_renderable, generate_prompts(CANDIDATE_COUNT)))
    groups = [[prompt for prompt in candidates if prompt.atomicity == atomicity] for atomicity in ATOMICITIES]
    return [prompt for group in groups for prompt in group[:per_atomicity]]


def render_prompts(prompts: Sequence[str]) -> list[Image.Image]:
    return [draw_scene(parse_valid_scene(text)) for text in prompts]


def main(options: Options) -> None:
    judge = CachedJudge(options.resolve_judge(), options.batch_size)
    device = judge.spec.device
    prompts = select_renderable_prompts(options.per_atomicity)
    sources = {
        "demo": CheckpointSource(find_checkpoint(DEMO_RUN, "ema0.999"), SamplerSettings(), device),
        "drawn": FunctionSource(render_prompts, "drawn scenes", None, device),
    }
    jobs = [Job(source, prompts, options.runs / name, has_twin=True) for name, source in sources.items()]

    record = {"prompts": len(prompts), "judge": to_json(judge.spec.to_record())}
    for name, run in zip(sources, evaluate_jobs(jobs, judge), strict=True):
        recorded_keys = ("notice", "gm", "am", "skills", "twin")
        record[name] = {key: value for key, value in run.summary.items() if key in recorded_keys}
        print(f"{name}\n{to_terminal(build_twin_section(run.record))}\n")
    write_json(options.out, record)


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
