"""Downloading from the Hugging Face Hub, and running the Python code that comes with a diffusers pipeline."""

import glob
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock

from aurora.common.distributed import get_world_size
from aurora.common.errors import InputError, RetryableError

# Several commands print this hint, so it gives a whole command line and not just a flag.
DEMO_HINT = "The demo runs on a laptop: geneval2 run --ckpt ema0.999 --preset demo"


@contextmanager
def translate_hub_errors(description: str, hint: str = DEMO_HINT) -> Iterator[None]:
    """Convert Hub errors to InputError or RetryableError. `description` is, for example, "the judge OWNER/NAME"."""
    try:
        yield
    except (InputError, RetryableError):
        raise
    except Exception as error:  # The Hub's errors and its HTTP client's have no narrower base class in common.
        from huggingface_hub.errors import GatedRepoError

        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            raise InputError(
                f"Can't fetch {description}, because the repository is gated. Request access on its Hub page, and then "
                "run `hf auth login` or set HF_TOKEN to a token of that account."
            ) from error
        cause = str(error).strip().partition("\n")[0][:160]
        error_type = RetryableError if is_transient_error(error) else InputError
        raise error_type(
            f"Can't fetch {description} ({type(error).__name__}: {cause}).\n"
            f"Check its name or path, the network and your access to it. {hint}"
        ) from error


def is_transient_error(error: BaseException | None) -> bool:
    """Return whether a timeout, a rate limit or a server error caused `error`."""
    from huggingface_hub.errors import HfHubHTTPError

    if isinstance(error, HfHubHTTPError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    return error is not None and (
        isinstance(error, TimeoutError) or is_transient_error(error.__cause__ or error.__context__)
    )


def download_snapshot(
    name: str, description: str, patterns: list[str], revision: str | None = None, hint: str = DEMO_HINT
) -> Path:
    """Download a model's files, and return their cache directory, which is named for the commit.

    Files in subdirectories are downloaded only if some pattern has a slash.
    """
    from huggingface_hub import snapshot_download

    ignored = None if any("/" in pattern for pattern in patterns) else ["*/*"]
    with translate_hub_errors(f"{description} {name}", hint):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=ignored))


def download_partial_snapshot(name: str, description: str, patterns: list[str], revision: str | None = None) -> Path:
    """Like `download_snapshot`, for `patterns` that also match files that the caller doesn't need.

    Offline, an incomplete snapshot is returned, so the caller must check that it has the files that it needs.
    """
    from huggingface_hub.errors import IncompleteSnapshotError

    try:
        return download_snapshot(name, description, patterns, revision)
    except (InputError, RetryableError) as error:
        if isinstance(error.__cause__, IncompleteSnapshotError):
            return Path(error.__cause__.snapshot_path)
        raise


def download_weights(name: str, snapshot: Path, paths: Collection[str]) -> None:
    """Add the files at `paths` to a snapshot, after checking that the disk has space for them."""
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(path) for path in paths if not (snapshot / path).is_file()]
    if not patterns:
        return
    repository = snapshot.parents[1]
    # Without the lock, a worker would count the space of another worker's partial download twice.
    with translate_hub_errors(f"the weights of {name}"), FileLock(repository / "geneval2.lock"):
        files = snapshot_download(name, revision=snapshot.name, allow_patterns=patterns, dry_run=True)
        require_disk_space(name, sum(file.file_size or 0 for file in files if file.will_download), repository.parent)
        download_snapshot(name, "the weights of", patterns, snapshot.name)


def require_disk_space(name: str, required_bytes: int, cache_directory: Path, hint: str = "Free some space") -> None:
    cache_directory.mkdir(parents=True, exist_ok=True)
    free_bytes = shutil.disk_usage(cache_directory).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{name} needs {required_bytes / 1e9:.1f} GB more, and {cache_directory} has {free_bytes / 1e9:.1f} GB "
            f"free. {hint}, or point HF_HUB_CACHE to a larger disk."
        )


def list_repository_files(name: str, snapshot: Path) -> dict[str, int]:
    """Return the size of each file of a Hub repository, from the list that was cached with its snapshot."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return {file.path: file.size for file in get_cached_repo_tree(name, revision=snapshot.name)}
    except CachedRepoTreeNotFoundError:  # Offline, an older cache has no list, so only its files are available.
        return list_local_files(snapshot)


def list_local_files(directory: Path) -> dict[str, int]:
    """Return the size of each file in `directory` and its immediate subdirectories."""
    paths = [*directory.glob("*"), *directory.glob("*/*")]
    return {path.relative_to(directory).as_posix(): path.stat().st_size for path in paths if path.is_file()}


@contextmanager
def isolate_pipeline_code(directory: Path, has_code: bool = True) -> Iterator[None]:
    """Load a pipeline's custom code inside this block, one process at a time.

    diffusers copies every directory's pipeline.py to the same path and imports it as the same module. So this takes a
    lock, and removes the modules of any earlier pipeline from `sys.modules`.
    """
    from diffusers.utils import HF_MODULES_CACHE

    lock = FileLock(Path(HF_MODULES_CACHE) / "geneval2.lock") if has_code else nullcontext()
    with lock:
        for name in [name for name in sys.modules if name.startswith("diffusers_modules.local.")]:
            del sys.modules[name]
        try:
            yield
        except (InputError, RetryableError):
            raise
        except Exception as error:  # Custom code can raise anything.
            raise InputError(f"Can't load the pipeline in {directory}: {error!r:.400}") from error


def require_consent(name: str, trusted: bool) -> None:
    """Raise InputError unless the pipeline `name` is `trusted`, or the user agrees at a terminal to run its code."""
    if trusted:
        return
    if sys.stdin and sys.stdin.isatty() and get_world_size() == 1:
        sys.stderr.write(f"{name} has its own Python code, which would run here. Run it? [y/N] ")
        sys.stderr.flush()
        if sys.stdin.readline().strip().lower() in ("y", "yes"):
            return
    raise InputError(f"{name} runs its own Python code. Read it, then agree with --trust-remote-code.\n{DEMO_HINT}")
