"""The smoke preset's data: colored squares on one side of a 4 × 4 grid."""

from pathlib import Path

import numpy as np
import torch

from aurora.checkpoints import CODEC_FILE
from aurora.common.files import write_atomically
from aurora.data.shards import format_shard_name, write_shard
from aurora.networks.codecs import CellCodec

COLORS = ("red", "green", "blue")
COUNTS = ("one", "two", "three", "four")
SIDES = {"left": 0, "right": 3}
CELL_SIZE = 16
SHARD_COUNT = 3
IMAGES_PER_SHARD = 64


def build_square_codec() -> CellCodec:
    basis = torch.eye(3)[:, :, None, None].expand(3, 3, CELL_SIZE, CELL_SIZE) / CELL_SIZE  # One channel per color.
    return CellCodec(basis, -torch.ones(3, CELL_SIZE, CELL_SIZE), torch.tensor(CELL_SIZE))


def draw_squares(image_count: int) -> tuple[np.ndarray, list[list[str]]]:
    """Return random latents, and a long and a short caption for each."""
    rng = np.random.default_rng(0)
    latents = np.zeros((image_count, 3, 4, 4))
    captions = []
    for latent in latents:
        color = rng.integers(3)
        count = rng.integers(4)
        side = rng.choice(list(SIDES))
        latent[color, : count + 1, SIDES[side]] = 2
        squares = f"{COLORS[color]} squares"
        captions.append([f"{COUNTS[count]} {squares} on the {side}", squares])
    return latents, captions


def write_smoke_data(directory: Path) -> None:
    if directory.exists():
        return
    latents, captions = draw_squares(SHARD_COUNT * IMAGES_PER_SHARD)
    with write_atomically(directory) as partial:
        for index in range(SHARD_COUNT):
            rows = slice(index * IMAGES_PER_SHARD, (index + 1) * IMAGES_PER_SHARD)
            write_shard(partial / format_shard_name("squares", index, SHARD_COUNT), latents[rows], captions[rows])
        build_square_codec().save_weights(partial / CODEC_FILE)
