"""Time the main command from a new process, by stage: with empty caches, and again with a new --out."""

import tempfile
from pathlib import Path

from aurora.common.errors import CheckFailed
from aurora.common.files import write_file
from aurora.common.memory import release_memory
from benchmarks.hub import serve_hub
from benchmarks.models import write_random_judge, write_random_release
from benchmarks.monitor import (
    COMMAND,
    RELEASE_COMMIT,
    SMALL_FLAGS,
    MonitoredProcess,
    make_clean_environment,
    start_command,
)
from benchmarks.timing import PartConfig, PartResult, Timing
from evals.sources.diffusers.source import RELEASE
from geneval2.prompts.files import to_jsonl


def time_stages(command: MonitoredProcess, image_count: int) -> dict[str, float]:
    """Return the seconds of each stage. Work that overlaps generation is counted in generation's stages."""
    end_conditions = {
        "Imports and checks": lambda: bool(command.plan_lines),
        "Loading the generator": lambda: any(line.startswith("Generating") for line in command.plan_lines),
        "First batch, with compilation": lambda: command.get_progress("Generating") > 0,
        "Remaining generation": lambda: command.get_progress("Generating") >= image_count,
        "Remaining judging": lambda: command.get_progress("Judging") >= image_count,
    }
    for name, has_ended in end_conditions.items():
        command.wait_until(has_ended)
        command.end_stage(name)
    if status := command.wait_for_exit():
        raise CheckFailed(f"The main command exited with status {status}.")
    command.end_stage("Report and exit")
    return {stage.name: stage.seconds for stage in command.stages}


def benchmark_job(config: PartConfig) -> PartResult:
    """A loopback stub of the Hub serves the release. The judge is a local directory, to avoid a 17 GB download."""
    prompts = config.select_prompts(config.select_size(4, 8, 800))
    judge_directory = write_random_judge(config).absolute()
    release_memory()
    arguments = [*COMMAND, "--judge", str(judge_directory), "--device", config.device]
    if config.small:
        arguments += SMALL_FLAGS
    stages = {}
    details = {}
    with tempfile.TemporaryDirectory(prefix="job-", dir=config.work_directory.absolute()) as temporary_directory:
        directory = Path(temporary_directory)
        write_file(directory / "prompts.jsonl", to_jsonl(prompts))
        write_random_release(config, directory / "release")
        with serve_hub({RELEASE: (RELEASE_COMMIT, directory / "release")}) as url:
            environment = make_clean_environment(directory / "caches", url, directory / "prompts.jsonl")
            for cache_state in ("cold", "warm"):
                with start_command([*arguments, "--out", cache_state], directory, environment) as command:
                    stages[cache_state] = time_stages(command, len(prompts))
                # If the second run exceeds a timeout, the log still has the first run's times.
                print(f"Seconds by stage, {cache_state}: {stages[cache_state]}", flush=True)
                details[cache_state] = [line.replace(str(judge_directory), "judge") for line in command.plan_lines]
    figures = {cache_state: sum(seconds.values()) for cache_state, seconds in stages.items()}
    timing = Timing(f"{len(prompts)} prompts", "The main command", figures["warm"], figures["cold"])
    return PartResult(figures, [timing], {"stages": stages, "plan_lines": details})
