"""The files of --images as the judge's images. Grids are cut into tiles, and missing or black images are found."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from aurora.common.distributed import DistributedContext
from aurora.common.hashing import hash_each_file, hash_json
from aurora.common.image_io.headers import ImageHeader
from aurora.common.logs import create_progress_bar
from aurora.common.threads import create_worker_pool, map_shard
from geneval2.images import grids
from geneval2.images.loading import load_image
from geneval2.images.missing import MISSING_IMAGE, get_prompt_label, validate_nothing_omitted
from geneval2.prompts.schema import Prompt

MISSING_IMAGE_SIZE = (64, 64)
TILE_DIRECTORY = hash_json("supplied tiles")[:12]  # In a run's images/.


@dataclass(frozen=True)
class SuppliedFiles:
    prompts: Sequence[Prompt]
    paths: Sequence[Sequence[Path]]  # [sample][prompt]. An absent file is MISSING_IMAGE.
    are_grids: bool

    @property
    def tiles_per_file(self) -> int:
        return grids.TILE_COUNT if self.are_grids else 1

    def select_prompts(self, indices: Sequence[int]) -> "SuppliedFiles":
        paths = [[sample[index] for index in indices] for sample in self.paths]
        return SuppliedFiles([self.prompts[index] for index in indices], paths, self.are_grids)

    def count_omitted_images(self, drops_black_images: bool, allows_missing: bool) -> list[int]:
        """Count each prompt's missing images, and its black ones if `drops_black_images`.

        Raises:
            InputError: If there are any, unless `allows_missing`.
        """
        files = sorted({path for sample in self.paths for path in sample} - {MISSING_IMAGE})
        black_tiles = self._find_black_tiles(files) if drops_black_images else {}
        counts = []
        missing = []
        black = []
        for prompt, paths in zip(self.prompts, zip(*self.paths, strict=True), strict=True):
            label = get_prompt_label(prompt)
            descriptions = [
                f"{label}: {path}, tile {index + 1} of {grids.TILE_COUNT}" if self.are_grids else f"{label}: {path}"
                for path in paths
                for index in black_tiles.get(path, [])
            ]
            black += descriptions
            if MISSING_IMAGE in paths:
                missing.append(label)
            counts.append(len(descriptions) + paths.count(MISSING_IMAGE) * self.tiles_per_file)
        if not allows_missing:
            validate_nothing_omitted(missing, black)
        return counts

    def _find_black_tiles(self, files: Sequence[Path]) -> dict[Path, list[int]]:
        def find_indices(path: Path) -> list[int]:
            tiles = grids.cut_grid(grids.load_grid(path)) if self.are_grids else [load_image(path)]
            return [index for index, tile in enumerate(tiles) if grids.is_black(tile)]

        with create_worker_pool() as pool:
            results = create_progress_bar(pool.map(find_indices, files), "Finding black images", total=len(files))
            return dict(zip(files, results, strict=True))

    def locate_tiles(self, run_directory: Path) -> list[list[list[Path]]]:
        """Return the images that each file yields, as [sample][prompt][tile]. A separate image yields itself.

        The others are named for their file's content, so that an archived run's tiles are never replaced.
        """
        directory = run_directory.absolute() / "images" / TILE_DIRECTORY
        derived = sorted({path for paths in self.paths for path in paths if self.are_grids or path == MISSING_IMAGE})
        checksums = dict(zip(derived, hash_each_file(derived), strict=True))

        def locate_file_tiles(sample_index: int, prompt: Prompt, path: Path) -> list[Path]:
            if path not in checksums:
                return [path]
            stem = hash_json([prompt.text, sample_index, checksums[path]])[:16]
            return [directory / f"{stem}-tile{index}.png" for index in range(self.tiles_per_file)]

        return [
            [locate_file_tiles(sample_index, prompt, path) for prompt, path in zip(self.prompts, paths, strict=True)]
            for sample_index, paths in enumerate(self.paths)
        ]

    def write_tiles(
        self,
        tiles: Sequence[Sequence[Sequence[Path]]],
        headers: Mapping[Path, ImageHeader],
        distributed: DistributedContext,
    ) -> None:
        """Write this rank's share of `tiles`, from `locate_tiles`, unless they are cached. A missing image is black."""
        tasks = [
            (path, tile_paths)
            for paths, sample_tiles in zip(self.paths, tiles, strict=True)
            for path, tile_paths in zip(paths, sample_tiles, strict=True)
            if path not in tile_paths
        ]

        def write_file_tiles(task: tuple[Path, Sequence[Path]]) -> None:
            path, tile_paths = task
            content = path.read_bytes()
            cache_key = hashlib.sha256(content).hexdigest()
            if grids.has_cached_tiles(tile_paths, cache_key):
                return
            if path == MISSING_IMAGE:
                images = [Image.new("RGB", MISSING_IMAGE_SIZE)] * len(tile_paths)
            else:
                images = grids.cut_grid(grids.load_grid(content))
            pngs = [grids.encode_with_header(image, headers.get(path, ImageHeader())) for image in images]
            grids.write_tiles(tile_paths, pngs, cache_key)

        map_shard(write_file_tiles, tasks, "Cutting grids", distributed)
