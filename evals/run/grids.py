"""A run's official 2×2 grids: the lossy encoding that OneIG-Bench scores, --write-grids, and dropping black images."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from glob import escape
from itertools import chain
from pathlib import Path, PurePath

from PIL import Image

from aurora.common.distributed import DistributedContext
from aurora.common.errors import InputError, format_list
from aurora.common.files import write_file
from aurora.common.hashing import hash_file, hash_json
from aurora.common.image_io.file_discovery import has_image_suffix
from aurora.common.image_io.headers import ImageHeader, read_header
from aurora.common.records import to_json
from aurora.common.threads import map_shard
from evals.records.output_directory import PREVIEWS_DIRECTORY
from evals.run.job import Job
from evals.sources.generated import encode_refusal
from geneval2.images import grids
from geneval2.images.inspection import inspect_images
from geneval2.images.loading import load_image, read_image_size
from geneval2.images.missing import get_prompt_label, validate_nothing_omitted
from geneval2.prompts.schema import Prompt

logger = logging.getLogger(__name__)


def validate_grid_output(job: Job) -> None:
    """Reject a --write-grids that the job can't fulfill. This needs no images."""
    if not job.grid_directory:
        return
    path_format = job.benchmark.grid_path_format
    if not path_format:
        raise InputError(f"--write-grids has no effect with {job.benchmark.title}, which has no official grids.")
    keys = [key for key in ("id", "category") if f"{{{key}}}" in path_format]
    if not all(getattr(prompt, key) for prompt in job.prompts for key in keys):
        raise InputError(f"--write-grids writes {path_format}, so each prompt needs the keys {' and '.join(keys)}.")
    if len(job.image_paths) != grids.TILE_COUNT:
        raise InputError(f"--write-grids needs {grids.TILE_COUNT} images per prompt. Got {len(job.image_paths)}.")
    if job.grid_directory.is_file():
        raise InputError(f"--write-grids must be a directory, but {job.grid_directory} is a file.")


def prepare_grids(job: Job, distributed: DistributedContext) -> None:
    """Derive the judged images from the generated ones if the protocol requires it, and write any --write-grids."""
    if job.judges_decoded_grids:
        tasks = list(zip(_group_by_prompt(job.source_paths), _group_by_prompt(job.image_paths), strict=True))
        are_grids = map_shard(lambda task: _encode_and_cut(*task), tasks, "Encoding grids", distributed)
        if not all(are_grids) and distributed.is_rank_zero:
            logger.warning(
                f"The images of {are_grids.count(False)} prompts differ in size, so they can't form the official grid. "
                "They are judged without its WebP compression."
            )
    if job.grid_directory:
        _write_grids(job, job.grid_directory, distributed)


def _group_by_prompt(paths_by_seed: dict[int, list[Path]]) -> list[tuple[Path, ...]]:
    return list(zip(*paths_by_seed.values(), strict=True))


def _get_cached_grid_path(tile_paths: Sequence[Path]) -> Path:
    return tile_paths[0].with_suffix(".webp")


def _encode_and_cut(source_paths: Sequence[Path], tile_paths: Sequence[Path]) -> bool:
    """Save one prompt's images as a WebP grid, and its decoded tiles. Return False if their sizes prevent a grid."""
    grid_path = _get_cached_grid_path(tile_paths)

    def compute_cache_key() -> str:
        return hash_json([hash_file(path) for path in (*source_paths, grid_path) if path.exists()])

    if grids.has_cached_tiles(tile_paths, compute_cache_key()):
        return grid_path.exists()
    headers = list(map(read_header, source_paths))
    images = [
        None if header.is_refusal else load_image(path) for path, header in zip(source_paths, headers, strict=True)
    ]
    grid_path.unlink(missing_ok=True)
    decoded: Sequence[Image.Image | None] = images
    if grid := grids.paste_grid(images):
        # Lossy compression would make a black image nonzero, and then neither we nor the official script would drop it.
        has_black_image = any(map(grids.is_black, filter(None, images)))
        header = next((header for header in headers if not header.is_refusal), ImageHeader())
        write_file(grid_path, grids.encode_webp(grid, header, lossless=has_black_image))
        decoded = grids.cut_grid(grids.load_grid(grid_path))
    pngs = [
        grids.encode_with_header(tile, header) if tile and not header.is_refusal else encode_refusal()
        for tile, header in zip(decoded, headers, strict=True)
    ]
    grids.write_tiles(tile_paths, pngs, compute_cache_key())
    return grid is not None


def _get_grid_path(job: Job, directory: Path, prompt: Prompt) -> Path:
    # The official script reads the model's name as part of a glob pattern.
    model = re.sub(r"[^\w.+-]+", "-", job.name or PurePath(job.source.record.name).name).strip(".-") or "model"
    return directory / str(job.benchmark.grid_path_format).format(category=prompt.category, id=prompt.id, model=model)


def _encode_grid(job: Job, grid_path: Path, image_paths: Sequence[Path]) -> bytes:
    """Return the content of `grid_path`, whose tiles decode to exactly the pixels of `image_paths`."""
    if job.judges_decoded_grids and (cached_path := _get_cached_grid_path(image_paths)).exists():
        return cached_path.read_bytes()
    images = [None if job.source.was_refused(path) else load_image(path) for path in image_paths]
    # A black placeholder for a missing image doesn't have the size of the others.
    grid = grids.paste_grid(images) or grids.paste_grid(
        [image if image and not grids.is_black(image) else None for image in images]
    )
    if not grid:
        raise InputError(
            f"--write-grids needs images of one size, but these differ:{format_list(list(map(str, image_paths)))}"
        )
    qualifiers = {name: value for name, value in to_json(job.qualifiers).items() if value}
    header = ImageHeader(job.source.record.notice, json.dumps(qualifiers) if qualifiers else None)
    if grid_path.suffix == ".webp":
        return grids.encode_webp(grid, header, lossless=True)
    return grids.encode_with_header(grid, header)


def _write_grids(job: Job, directory: Path, distributed: DistributedContext) -> None:
    """Write the grids that don't exist yet. Nothing is written if any prompt already has another image there."""
    grid_paths = [_get_grid_path(job, directory, prompt) for prompt in job.prompts]
    image_paths = dict(zip(grid_paths, _group_by_prompt(job.image_paths), strict=True))

    def find_conflicts(path: Path) -> list[str]:
        existing = [each for each in path.parent.glob(f"{escape(path.stem)}.*") if has_image_suffix(each.name)]
        if path in existing and _has_same_pixels(path, _encode_grid(job, path, image_paths[path])):
            existing.remove(path)
        return list(map(str, existing))

    def write_grid(path: Path) -> None:
        if not path.exists():
            write_file(path, _encode_grid(job, path, image_paths[path]))

    if conflicts := sorted(chain(*map_shard(find_conflicts, grid_paths, "Comparing grids", distributed))):
        raise InputError(
            f"{directory} already has {len(conflicts)} other images for these prompts. They are unchanged, and this "
            f"run's images are cached. Rerun with another directory for --write-grids:{format_list(conflicts, 5)}"
        )
    map_shard(write_grid, grid_paths, "Writing grids", distributed)
    distributed.run_on_rank_zero(partial(_log_written_grids, job, grid_paths))


def _has_same_pixels(path: Path, content: bytes) -> bool:
    with suppress(InputError, OSError, SyntaxError):  # A damaged file is the user's too.
        return path.read_bytes() == content or (
            [tile.tobytes() for tile in grids.cut_grid(grids.load_grid(path))]
            == [tile.tobytes() for tile in grids.cut_grid(grids.load_grid(content))]
        )
    return False


def _log_written_grids(job: Job, grid_paths: Sequence[Path]) -> None:
    sizes = sorted({(width // 2, height // 2) for width, height in filter(None, map(read_image_size, grid_paths))})
    size_list = ", ".join(f"{width}×{height}" for width, height in sizes[:5])
    logger.info(f"Wrote {len(grid_paths)} grids, such as {grid_paths[0]}. Their tiles have {size_list} pixels.")
    if grid_paths[0].suffix == ".png" and (len(sizes) > 1 or any(width != height for width, height in sizes)):
        logger.warning("The official script would cut these grids wrongly, because it takes one square --resolution.")
    if job.benchmark.drops_black_images and (black_count := len(_find_black_images(job))):
        logger.warning(f"{black_count} tiles of the grids are entirely black. The official script omits them silently.")
    if any(job.refused):
        logger.warning(f"{sum(job.refused)} refused images are black in the grids. Only this run scores them as 0.")


def exclude_black_images(job: Job, distributed: DistributedContext) -> Job:
    """Mark the black images of a benchmark that drops them, and remove the prompts that have no other.

    Raises:
        InputError: If there are any, unless `job.allow_missing` is set.
    """
    if not (job.benchmark.drops_black_images and job.images):
        return job
    black_paths = distributed.run_on_rank_zero(partial(_find_black_images, job))
    if not job.allow_missing:
        black = [image for image in job.images if image.path in black_paths]
        validate_nothing_omitted(
            [], [f"{get_prompt_label(prompt)}, seed {seed}: {path}" for path, prompt, seed in black]
        )
    pairs = zip(job.prompts, _group_by_prompt(job.image_paths), strict=True)
    black_prompts = {prompt for prompt, paths in pairs if black_paths.issuperset(paths)}
    if len(black_prompts) == len(job.prompts):
        raise InputError(f"All {len(black_paths)} images are entirely black, so there is nothing to score.")
    return replace(job.omit_prompts(black_prompts), black_paths=black_paths)


def _find_black_images(job: Job) -> frozenset[Path]:
    """Only blank images can be black, and the previews cache which those are."""
    paths = [image.path for image in job.images]
    properties = inspect_images(paths, job.output_directory / PREVIEWS_DIRECTORY)
    blank_paths = [path for path, each in zip(paths, properties, strict=True) if each.blank]
    return frozenset(path for path in blank_paths if grids.is_black(load_image(path)))
