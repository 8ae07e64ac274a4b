"""Finding a benchmark's data under --benchmark-data, and downloading its pinned version."""

from collections.abc import Sequence
from pathlib import Path

from aurora.common.errors import InputError, format_list

MAX_SEARCH_DEPTH = 3  # As in DIRECTORY/benchmarks/NAME/data/FILE.
LOCAL_COPY_HINT = "Pass a local copy with --benchmark-data."


class DataNotFoundError(InputError):
    """A directory has no data of this benchmark. It may have another's."""


def find_data_file(path: Path, names: Sequence[str], title: str) -> Path:
    """Return `path`, or if it is a directory, the least nested file in it that has one of `names`, in any case."""
    if not path.is_dir():
        return path
    for depth in range(MAX_SEARCH_DEPTH + 1):
        files = [file for name in names for file in sorted(path.glob("*/" * depth + name, case_sensitive=False))]
        if len({file.parent.resolve() for file in files}) > 1:
            raise InputError(
                f"{path} has several copies of {title}'s data. Pass one as --benchmark-data:"
                f"{format_list(list(map(str, files)))}"
            )
        if files:
            return files[0]
    raise DataNotFoundError(
        f"{path} has no {names[0]}, so it lacks {title}'s data. Check --benchmark-data, or omit it to download that."
    )


def download_data_file(url: str, sha256: str, path: Path, title: str, hint: str = LOCAL_COPY_HINT) -> Path:
    """Download `url` to `path` and verify it, unless `path` already has that checksum."""
    import pooch

    try:
        return Path(pooch.retrieve(url, sha256, path.name, path.parent))
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if "SHA256" in str(error) else type(error).__name__
        raise InputError(f"Can't download the {title} prompts from {url} ({cause}).\n{hint}") from error
