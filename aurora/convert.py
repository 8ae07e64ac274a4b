"""Convert a released Aurora into a training run, to sample, score, fine-tune or export it with this package."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from aurora.common.cli import run_command
from aurora.common.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Options:
    release: tyro.conf.Positional[str]
    """A Hub name, such as AuroraAI-Research/AuroraIMG2-50M-Preview, or a directory in that layout."""
    out: Path
    """A new or empty directory for the training run."""
    vae: str | None = None
    """The run's decoder: taef2, flux2, or a Hub name or directory. By default, the release's own."""
    revision: str | None = None
    """The release's Hub commit, tag or branch."""
    trust_remote_code: bool = False
    """Allow running the release's pipeline, to verify the conversion. The 50M's architecture doesn't need it."""


def main(options: Options) -> None:
    if options.out.exists() and (not options.out.is_dir() or any(options.out.iterdir())):
        raise InputError(f"{options.out} is not empty. Choose another --out.")

    from aurora.conversion.converter import convert_release
    from aurora.conversion.release import find_release

    release = find_release(options.release, options.revision)
    origin = convert_release(release, options.out, options.vae, options.trust_remote_code)
    run_argument = shlex.quote(str(options.out))
    print(f"Wrote {origin.model or origin.release} to {options.out}")
    print(f'To sample it: geneval2 sample "a red kettle" --run {run_argument}')
    print(f"To score it: geneval2 run --run {run_argument}")


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
