"""Shards: uncompressed .npz files with `lat` (images, channels, rows, columns) and `caps` (each image's captions)."""

import json
import math
import pickle
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, override
from zipfile import ZIP_STORED, ZipFile

import numpy as np
from numpy.lib import format as npy

from aurora.common.errors import InputError
from aurora.common.files import write_atomically
from aurora.common.image_io.entries import parse_captions, to_python

LATENTS_MEMBER = "lat.npy"
CAPTIONS_MEMBER = "caps.npy"
VERIFY_CHUNK_BYTES = 1 << 22
_ALLOWED_PICKLE_GLOBALS = {
    "ndarray": np.ndarray,
    "dtype": np.dtype,
    "_reconstruct": np.empty(0).__reduce__()[0],
    "scalar": np.str_().__reduce__()[0],
}


@dataclass(frozen=True)
class Shard:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int  # The byte at which the latents start in the file.
    checksum: str

    def __len__(self) -> int:
        return self.shape[0]

    def map_latents(self) -> np.ndarray:
        """Memory-map the latents. Drop the map after use, because it holds an open file and the pages read so far."""
        with self.path.open("rb") as file:
            return np.memmap(file, self.dtype, "r", self.offset, self.shape)

    def read_captions(self) -> list[list[str]]:
        with _open_archive(self.path) as archive, archive.open(CAPTIONS_MEMBER) as file:
            captions = _read_caption_array(file)
            if len(captions) != len(self):
                raise ValueError(f"it has {len(self)} latents, but captions for {len(captions)}")
            if not any(captions):
                raise ValueError("none of its images has a caption")
        return captions

    def verify_contents(self) -> None:
        """Read the whole shard, and check that the zip's checksums match and that every latent is finite."""
        self.read_captions()
        with _open_archive(self.path) as archive, archive.open(LATENTS_MEMBER) as file:
            _read_npy_header(file)
            while chunk := file.read(VERIFY_CHUNK_BYTES):
                if not np.isfinite(np.frombuffer(chunk, self.dtype)).all():
                    raise ValueError("its latents hold NaN or infinite values")


def open_shard(path: Path) -> Shard:
    """Open a shard, reading only its headers."""
    with _open_archive(path) as archive:
        member = archive.getinfo(LATENTS_MEMBER)
        if member.compress_type != ZIP_STORED:
            raise ValueError("it is compressed, so it can't be memory-mapped; write it with numpy.savez")
        with archive.open(member) as file:
            shape, is_fortran_order, dtype = _read_npy_header(file)
            header_bytes = file.tell()
        if len(shape) != 4 or 0 in shape or dtype.kind != "f" or is_fortran_order:
            raise ValueError(f"lat is {dtype} {shape}, not floats (images, channels, rows, columns) in C order")
        if header_bytes + math.prod(shape) * dtype.itemsize != member.file_size:
            raise ValueError(f"lat has the wrong size for its shape {shape}")
        # A zip member's data follows a 30-byte header, its name and its extra field. The header ends with their sizes.
        with path.open("rb") as raw:
            raw.seek(member.header_offset + 26)
            name_size, extra_size = struct.unpack("<HH", raw.read(4))
        member_start = member.header_offset + 30 + name_size + extra_size
        checksum = f"{member.CRC:08x}{archive.getinfo(CAPTIONS_MEMBER).CRC:08x}"
        return Shard(path, shape, dtype, member_start + header_bytes, checksum)


def format_shard_name(subset: str, index: int, count: int) -> str:
    return f"{subset}-{index:05}-of-{count:05}.npz"


def write_shard(path: Path, latents: np.ndarray, captions: Sequence[Sequence[str]]) -> None:
    """Write a shard. Each image's captions are stored as a JSON list, so the file holds no pickle."""
    caption_array = np.array([json.dumps(texts, ensure_ascii=False) for texts in captions])
    with write_atomically(path) as partial, partial.open("wb") as file:
        np.savez(file, lat=np.ascontiguousarray(latents, np.float16), caps=caption_array)


@contextmanager
def _open_archive(path: Path) -> Iterator[ZipFile]:
    try:
        with ZipFile(path) as archive:
            yield archive
    except Exception as error:  # A corrupt zip, header or pickle can raise nearly anything.
        raise InputError(f"The shard {path} is unusable: {error}. Replace or remove it.") from error


class _ArrayUnpickler(pickle.Unpickler):
    """Loads NumPy object arrays, and rejects any other global, so that a pickle can't run code."""

    @override
    def find_class(self, module: str, name: str) -> Any:
        if module in ("numpy", "numpy.core.multiarray", "numpy._core.multiarray") and name in _ALLOWED_PICKLE_GLOBALS:
            return _ALLOWED_PICKLE_GLOBALS[name]
        raise ValueError(f"its captions are a pickle that would run {module}.{name}")


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read the shape, Fortran order and dtype of a .npy stream, and leave the stream at the start of its data."""
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    return npy.read_array_header_2_0(file)


def _read_caption_array(file: IO[bytes]) -> list[list[str]]:
    _, _, dtype = _read_npy_header(file)
    if dtype.hasobject:
        array = _ArrayUnpickler(file).load()
    else:
        file.seek(0)
        array = npy.read_array(file, allow_pickle=False)
    file.read()  # A zip member checks its CRC only when it is read to the end.
    try:
        entries = to_python(array)
    except RecursionError:
        raise ValueError("its captions are nested too deeply") from None
    if not isinstance(entries, list):
        raise ValueError("caps is not a list with an entry for each image")
    return [parse_captions(entry) for entry in entries]
