"""Extend a run: a new run continues from its last checkpoint before the learning rate's decay.

Only the decay moves. The other schedules keep their steps, and a step's batch doesn't depend on the run's length.
So the result is identical to a run of the same recipe that had the new length from the start.
"""

import logging
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aurora.checkpoints import (
    RESUME_STATE,
    SETTINGS_FILE,
    get_step_directory,
    list_saved_steps,
    read_settings,
)
from aurora.common.errors import InputError
from aurora.common.files import copy_file, write_atomically
from aurora.common.hashing import hash_json
from aurora.common.records import parse_record
from aurora.training.config import TrainConfig

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Fork:
    """The "extends" entry of training.json: the step and settings of the original run."""

    step: int
    settings_sha256: str


@dataclass(frozen=True)
class Extension:
    run_directory: Path  # The original run. It is never modified.
    step: int
    config: TrainConfig  # The original recipe, with the new length.
    checksums: dict[str, str]  # The checksums of the original run's shards.
    lineage: dict[str, Any]  # The "init" and "extends" entries of the new training.json.


def _find_last_step_before_decay(run_directory: Path, config: TrainConfig) -> int:
    state_file = f"{RESUME_STATE}.safetensors"
    for step in reversed(list_saved_steps(run_directory)):
        if step <= config.decay_start and (get_step_directory(run_directory, step) / state_file).is_file():
            return step
    raise InputError(
        f"Cannot extend {run_directory}: it has no checkpoint with {state_file} at or before step {config.decay_start},"
        " where its learning rate starts to decay. Use --init to start a new run from its weights."
    )


def find_extension(original: Path, output_directory: Path, steps: int) -> Extension:
    """Choose the checkpoint of the run `original` from which `output_directory` continues to `steps` steps."""
    if output_directory.resolve().is_relative_to(original.resolve()):
        raise InputError(f"--extend never modifies {original}. Choose an --out outside it.")
    # Once the new run has a checkpoint, its fork is fixed, whichever checkpoints the original run now has.
    stored_fork = read_settings(output_directory).get("extends") if list_saved_steps(output_directory) else None
    fork = parse_record(_Fork, stored_fork, output_directory / SETTINGS_FILE) if stored_fork else None
    is_original_deleted = fork is not None and not (original / SETTINGS_FILE).exists()
    if is_original_deleted:
        original = output_directory  # It has a copy of everything that it needs to resume.
    settings = read_settings(original)
    if not settings:
        raise InputError(f"{original} has no {SETTINGS_FILE}. --extend needs a complete run directory of aurora.train.")
    config = parse_record(TrainConfig, settings, original / SETTINGS_FILE)
    if not (fork and is_original_deleted):
        if steps <= config.steps:
            raise InputError(f"--steps is the new total, so it must exceed {config.steps} ({original}), not {steps}.")
        fork = _Fork(fork.step if fork else _find_last_step_before_decay(original, config), hash_json(settings))
    lineage = {"init": settings.get("init"), "extends": vars(fork)}
    checksums = parse_record(dict[str, str], settings.get("data"), original / SETTINGS_FILE)
    return Extension(original, fork.step, replace(config, steps=steps), checksums, lineage)


def copy_progress(extension: Extension, output_directory: Path, log_names: list[str]) -> None:
    """Copy the logs and then the checkpoint, after which the new run resumes like any other."""
    for name in log_names:
        if (extension.run_directory / name).exists():
            copy_file(extension.run_directory / name, output_directory / name)
    with write_atomically(get_step_directory(output_directory, extension.step)) as partial_directory:
        shutil.copytree(get_step_directory(extension.run_directory, extension.step), partial_directory)
    logger.info(f"{output_directory} continues from step {extension.step:,} of {extension.run_directory}.")
