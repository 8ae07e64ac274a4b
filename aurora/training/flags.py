"""The flags that a run saves, so that a rerun without them continues as before and deletes no checkpoint.

The recipe is not among them: a rerun with a different recipe is an error.
"""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from aurora.checkpoints import SETTINGS_FILE, list_saved_steps
from aurora.common.distributed import get_rank
from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.records import parse_record, to_json

logger = logging.getLogger(__name__)

FLAGS_FILE = "training-flags.json"


@dataclass(frozen=True, kw_only=True)
class SavedFlags:
    """These are flags of aurora.train and keys of FLAGS_FILE. None means that the flag was never passed."""

    data: str | None = None
    """A directory of shards, or a data set on the Hub. By default, aurora-100m downloads Aurora's data: 385 GB."""
    data_fraction: float | None = None
    """Use this fraction of each subset's shards; by default all."""
    checkpoint_every: int | None = None
    """Steps between checkpoints, each with validation and a sample grid; 5000 for aurora-100m."""
    keep: int | None = None
    """The number of latest checkpoints to keep, besides the last before the decay; by default 3. 0 keeps all."""
    micro_batch: int | None = None
    """The maximum samples per forward pass. Gradients accumulate up to the batch size. Halved if it doesn't fit."""
    compile: bool | None = None
    """Whether to use torch.compile; by default only if the run is long enough to amortize it."""
    vae: str | None = None
    """The decoder of the sample grids, such as taef2, which is much faster. Defaults to the model's decoder."""

    def __post_init__(self) -> None:
        for name, minimum in {"checkpoint_every": 1, "micro_batch": 1, "keep": 0}.items():
            value = getattr(self, name)
            if value is not None and value < minimum:
                raise InputError(f"{_format_flag(name)} must be at least {minimum}, not {value}.")


def merge_saved_flags(explicit_flags: SavedFlags, run_directory: Path, extended: Path | None = None) -> SavedFlags:
    """Fill in unset flags from those that the run saved, or else from the run `extended`, and log them."""
    inherited = to_json(_read_flags(extended)) if extended and (extended / FLAGS_FILE).exists() else {}
    saved_values = inherited | to_json(_read_flags(run_directory))
    missing = {name: value for name, value in saved_values.items() if asdict(explicit_flags)[name] is None}
    if missing and get_rank() == 0:
        flags = " ".join(f"{_format_flag(name)} {value}" for name, value in missing.items())
        logger.info(f"{run_directory} continues with {flags}. Pass a flag to override it.")
    return replace(explicit_flags, **missing)


def save_flags(flags: SavedFlags, run_directory: Path) -> None:
    stored = to_json(flags)
    for name in stored.keys() & {"data", "vae"}:
        if Path(stored[name]).is_dir():  # The rerun may start in another working directory.
            stored[name] = str(Path(stored[name]).absolute())
    write_json(run_directory / FLAGS_FILE, stored)


def _read_flags(run_directory: Path) -> SavedFlags:
    path = run_directory / FLAGS_FILE
    if not path.exists():
        # The original --keep is unknown, so no checkpoint may be deleted.
        return SavedFlags(keep=0) if list_saved_steps(run_directory) else SavedFlags()
    try:
        flags = parse_record(SavedFlags, read_json(path), path)
    except InputError as error:
        raise InputError(f"{error} Delete {path}, and pass the run's flags again.") from error
    if not (run_directory / SETTINGS_FILE).exists():  # The data was never opened, so its name may be mistyped.
        return replace(flags, data=None, data_fraction=None, vae=None)
    return flags


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
