"""Finding a dataset's shards in a directory or on the Hub, and holding out one shard of each subset."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path, PurePath
from typing import Any

from aurora.checkpoints import CODEC_FILE
from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.hub import require_disk_space, translate_hub_errors
from aurora.common.image_io.file_discovery import list_files
from aurora.common.logs import create_progress_bar
from aurora.common.records import parse_record
from aurora.data.shards import Shard, open_shard
from aurora.migrations import are_demo_shards
from aurora.networks.config import CELL_CODEC

DATASET = "QLNI/FLUX-Reason-6M-flux2-latents"
DATASET_REVISION = "d5646a9ab02485008bbf6183a68f7dbb0c13732f"
CODEC_RECORD = "codec.json"
ORIGIN_RECORD = "origin.json"


@dataclass(frozen=True)
class _CodecRecord:
    codec: str


@dataclass(frozen=True)
class _OriginRecord:
    drawn_scenes: bool = False  # Whether the images are synthetic.


def mark_synthetic(directory: Path) -> None:
    """Record that the shards hold synthetic images, so that every model trained on them gets the demo notice."""
    write_json(directory / ORIGIN_RECORD, asdict(_OriginRecord(drawn_scenes=True)))


@dataclass(frozen=True)
class ShardDataset:
    directory: Path
    training: Sequence[Shard]
    held_out: Sequence[Shard]

    @property
    def shards(self) -> list[Shard]:
        return [*self.training, *self.held_out]

    @property
    def latent_shape(self) -> tuple[int, ...]:
        return self.training[0].shape[1:]

    @property
    def codec(self) -> str | None:
        """The name of the codec that encoded the latents, if the directory records it."""
        if (self.directory / CODEC_FILE).exists():
            return CELL_CODEC
        path = self.directory / CODEC_RECORD
        return parse_record(_CodecRecord, read_json(path), path).codec if path.exists() else None

    @property
    def is_synthetic(self) -> bool:
        path = self.directory / ORIGIN_RECORD
        if path.exists():
            return parse_record(_OriginRecord, read_json(path), path).drawn_scenes
        return self.codec == CELL_CODEC and are_demo_shards(self.get_checksums())

    def get_checksums(self) -> dict[str, str]:
        return {shard.path.relative_to(self.directory).as_posix(): shard.checksum for shard in self.shards}

    def verify_shards(self, record_path: Path) -> None:
        """Read each shard in full, unless `record_path` shows that it was verified and hasn't changed since."""
        shards_by_state = {
            f"{shard.path.resolve()} {shard.path.stat().st_ctime_ns} {shard.checksum}": shard for shard in self.shards
        }
        verified = set(read_json(record_path)) if record_path.exists() else set()
        if unverified := [shard for state, shard in shards_by_state.items() if state not in verified]:
            _map_shards(Shard.verify_contents, unverified, "Checking shards")
            write_json(record_path, list(shards_by_state))


def _map_shards(work: Callable[[Any], Any], items: Sequence[Any], label: str) -> list[Any]:
    """Map `work` over shards on threads. The error names every corrupt shard, not just the first."""
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(work, item) for item in items]
        try:
            exceptions = [future.exception() for future in create_progress_bar(futures, label, unit="shard")]
        finally:
            pool.shutdown(cancel_futures=True)
    errors = [str(error) for error in exceptions if error]
    if errors:
        raise InputError("\n".join(errors))
    return [future.result() for future in futures]


def split_shards(names: Iterable[str], fraction: float) -> tuple[list[str], list[str]]:
    """Return the training and held-out files.

    A subset with several shards has its first one held out, whatever the fraction.
    """
    subsets = defaultdict(list)
    for name in sorted(names):
        path = PurePath(name)
        if path.suffix.lower() == ".npz" and not any(part.startswith(".") for part in path.parts):
            numbered = re.fullmatch(r"(.*?)\d+(-of-\d+)?", path.stem)
            subsets[path.parent, numbered[1] if numbered else ""].append(name)
    training = []
    held_out = []
    for files in subsets.values():
        if len(files) > 1:
            held_out.append(files.pop(0))
        training += files[: math.ceil(fraction * len(files))]
    return training, held_out


def _list_hub_files(name: str) -> tuple[str, dict[str, int]]:
    """Return a dataset's commit and each file's size. The default dataset's are cached, so runs resume offline."""
    import huggingface_hub as hub

    cache_path = hub.cached_assets_path("aurora-geneval2") / f"{DATASET_REVISION}.json"
    if name == DATASET and cache_path.exists():
        return DATASET_REVISION, read_json(cache_path)
    info = hub.dataset_info(name, revision=DATASET_REVISION if name == DATASET else None, files_metadata=True)
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    if name == DATASET:
        write_json(cache_path, sizes)
    return str(info.sha), sizes


def _download_shards(name: str, fraction: float) -> tuple[Path, list[str]]:
    """Download the selected shards. Return their directory in the Hub cache, and the names of all the files."""
    import huggingface_hub as hub

    hint = "Or give a directory of shards with --data. --preset smoke needs no data."
    with translate_hub_errors(f"the dataset {name}", hint):
        revision, sizes = _list_hub_files(name)
        training, held_out = split_shards(sizes, fraction)
        records = sizes.keys() & {CODEC_FILE, CODEC_RECORD, ORIGIN_RECORD}
        selected = [*training, *held_out, *records]
        repository: dict[str, Any] = {"repo_type": "dataset", "revision": revision}
        cached = {file: hub.try_to_load_from_cache(name, file, **repository) for file in selected}
        if selected and all(cached.values()):
            return Path(str(cached[selected[0]]).removesuffix(selected[0])), list(sizes)
        required_bytes = sum(sizes[file] for file in selected if not cached[file])
        require_disk_space(name, required_bytes, Path(hub.constants.HF_HUB_CACHE), "Use --data-fraction")
        return Path(hub.snapshot_download(name, allow_patterns=selected, **repository)), list(sizes)


def open_dataset(name: str, fraction: float = 1.0) -> ShardDataset:
    """Open a directory or a Hub dataset of shards, with the first `fraction` of each subset's training shards."""
    if not 0 < fraction <= 1:
        raise InputError(f"--data-fraction must be above 0 and at most 1, not {fraction}.")
    directory = Path(name)
    if directory.is_dir():
        names = [path.relative_to(directory).as_posix() for path in list_files(directory)]
    else:
        directory, names = _download_shards(name, fraction)
    training, held_out = split_shards(names, fraction)
    if not training:
        raise InputError(f"{name} has no .npz shards. `geneval2 prepare` makes them from images.")
    shards = _map_shards(open_shard, [directory / file for file in training + held_out], "Opening shards")
    [(expected_shape, _)] = Counter(shard.shape[1:] for shard in shards).most_common(1)
    for shard in shards:
        if shard.shape[1:] != expected_shape:
            raise InputError(
                f"The shard {shard.path} has latents of shape {shard.shape[1:]}; others have {expected_shape}."
            )
    return ShardDataset(directory, shards[: len(training)], shards[len(training) :])
