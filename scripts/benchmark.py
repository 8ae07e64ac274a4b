"""Measure speed on this CPU or GPU, and write results/benchmarks/ and docs/performance.md.

The machine must be otherwise idle.
"""

import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal, get_args

from aurora.common.cli import run_command
from aurora.common.devices import choose_device, get_device_name
from aurora.common.errors import CheckFailed
from aurora.common.files import write_json
from aurora.common.hashing import get_provenance_versions
from aurora.common.hub import download_snapshot
from benchmarks import page
from evals.reports.blocks import to_terminal
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.judges.answer_rules import OFFICIAL_JUDGE, OFFICIAL_REVISION
from geneval2.judges.spec import CONFIG_FILE_PATTERNS

Part = Literal[
    "full",
    "full-1024",
    "judge",
    "judge-1024",
    "oneig",
    "vllm",
    "serve",
    "sampling",
    "training",
    "job",
    "commands",
    "tools",
    "scale",
    "host",
    "utilization",
    "shift-check",
]


@dataclass(frozen=True)
class Options:
    parts: tuple[Part, ...] = ()
    """The parts to run. By default those with a target on this device, or all with --small; vllm only with vLLM."""
    judge_files: Path | None = None
    """Qwen3-VL-8B's config, tokenizer and processor files, without weights. By default they are downloaded."""
    benchmark_data: Path | None = None
    oneig_judge_files: Path | None = None
    """Qwen2.5-VL-7B's config and processor files, for the oneig part. By default they are downloaded."""
    oneig_data: Path | None = None
    """A directory with OneIG-Bench's prompts and questions. By default they are downloaded."""
    vllm_python: str | None = None
    """A Python interpreter that has vLLM, if this one doesn't."""
    images: Path | None = None
    """A directory of real 1024² PNGs, named by prompt index, for the parts with stubbed forward passes."""
    device: str | None = None
    small: bool = False
    """Use tiny models, write the records to --work instead of results/, and check no targets."""
    work: Path = Path("runs/benchmark")
    """The directory for the random judges: 17 GB, and on a CPU 14 GB more."""


def find_vllm_python(options: Options) -> str | None:
    return options.vllm_python or (sys.executable if find_spec("vllm") else None)


def list_default_parts(options: Options, device: str) -> list[Part]:
    targeted_parts = {target.part for target in page.list_targets(device)}
    parts = [part for part in get_args(Part) if options.small or part in targeted_parts]
    return [part for part in parts if part != "vllm" or find_vllm_python(options)]


def run_part(part: Part, options: Options, device: str) -> dict[str, Any]:
    """Measure one part, and return its record for results/benchmarks/."""
    import torch

    from benchmarks import commands, full_depth, job, judge, oneig, pipeline, sampling, serving, training
    from benchmarks.timing import PartConfig, measure_peak_flops

    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    judge_files = options.judge_files or download_snapshot(
        OFFICIAL_JUDGE, "the judge's config files", CONFIG_FILE_PATTERNS, OFFICIAL_REVISION
    )
    prompts = load_prompts(options.benchmark_data)
    config = PartConfig(
        device,
        options.small,
        prompts,
        judge_files,
        options.work,
        find_vllm_python(options),
        options.images,
        options.oneig_judge_files,
        options.oneig_data,
    )
    parts = {
        "full": full_depth.benchmark_small_images,
        "full-1024": full_depth.benchmark_large_images,
        "judge": judge.benchmark_small_images,
        "judge-1024": judge.benchmark_large_images,
        "oneig": oneig.benchmark_oneig,
        "vllm": judge.benchmark_vllm,
        "serve": serving.benchmark_serving,
        "sampling": sampling.benchmark_sampling,
        "training": training.benchmark_training,
        "job": job.benchmark_job,
        "commands": commands.benchmark_commands,
        "tools": commands.benchmark_tools,
        "scale": commands.benchmark_scaling,
        "host": pipeline.benchmark_host,
        "utilization": pipeline.benchmark_utilization,
        "shift-check": pipeline.benchmark_shift_check,
    }
    initial_peak_flops = measure_peak_flops(config)
    result = parts[part](config)
    peak_flops = max(initial_peak_flops, measure_peak_flops(config))
    if result.timings and (optimized := result.timings[0]).flops:
        result.figures["share"] = optimized.flops / optimized.seconds / peak_flops  # MFU
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']} using {torch.backends.cpu.get_cpu_capability()}"
    machine = get_device_name(device) if config.is_gpu else cpu
    environment = {"device": device, "machine": machine, "threads": torch.get_num_threads(), "matrix_rate": peak_flops}
    return (
        result.to_record() | environment | {"versions": get_provenance_versions("torch", "transformers", "diffusers")}
    )


def main(options: Options) -> None:
    device = choose_device(options.device)
    missed_targets = []
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The parts' subprocesses inherit this.
    output_directory = options.work / "small" if options.small else page.get_records_directory(device)
    for part in options.parts or list_default_parts(options, device):
        # A new process and an empty compiler cache, so that cold starts are really cold.
        with (
            tempfile.TemporaryDirectory() as cache_directory,
            ProcessPoolExecutor(1, get_context("spawn")) as executor,
        ):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache_directory
            record = executor.submit(run_part, part, options, device).result()
        write_json(output_directory / f"{part}.json", record)
        print(to_terminal(page.build_results({part: record})), end="\n\n", flush=True)
        if not options.small:
            page.refresh_page()
            missed_targets += [
                target for target in page.list_targets(device) if target.part == part and target.is_missed(record)
            ]
    if missed_targets:
        names = [f"{target.part}: {target.label}" for target in missed_targets]
        raise CheckFailed(f"Missed targets: {'; '.join(names)}.")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
