"""The audit's labelling page: one self-contained HTML file that asks each question and saves labels.csv."""

import logging
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Literal

from jinja2 import Environment, PackageLoader
from PIL import Image

from aurora.common.errors import InputError
from aurora.common.hashing import hash_each_file, hash_file, hash_json
from aurora.common.logs import create_progress_bar
from aurora.common.threads import create_worker_pool
from evals.records.run import Run
from evals.reports.gallery import DATA_URL_PREFIX, get_scored_images
from geneval2.images.inspection import PREVIEW_SIDE
from geneval2.images.loading import load_image
from geneval2.prompts.schema import NUMBER_WORDS

logger = logging.getLogger(__name__)

MAX_IMAGE_SIDE = 1024
MAX_LOSSLESS_SIDE = 256  # The page enlarges such images, which would also enlarge compression artifacts.
WEBP_QUALITY = 75


@dataclass(frozen=True)
class PageItem:
    """One question about one image.

    Attributes:
        image: The file that the judge scored.
        question: The only text of this item that the page displays.
        answer_kind: Selects the controls, which are the same for every question of that kind.
        cells: The item's row of labels.csv, without the label. The page saves them verbatim.
    """

    image: Path
    question: str
    answer_kind: Literal["yes_no", "count", "letter", "text"]
    cells: Sequence[str]


def find_scored_files(run: Run, indices: Sequence[tuple[int, int]]) -> list[Path] | None:
    """Return the largest intact copy of each (seed_index, prompt_index) image, or None if `run` has no images.

    That is the original, unless it was deleted or changed after scoring. A preview is named by its original's checksum.
    """
    if not (run.images or run.previews):
        return None
    copies = run.previews or get_scored_images(run)
    files = []
    preview_count = 0
    for seed_index, prompt_index in indices:
        copy = copies[seed_index][prompt_index] if copies else None
        original = run.images[seed_index][prompt_index] if run.images else None
        if run.previews and copy and original and original.is_file() and hash_file(original).startswith(copy.stem):
            files.append(original)
        elif copy and copy.is_file():
            files.append(copy)
            preview_count += bool(run.previews)
        else:
            raise InputError(
                f"Images of {run.folder} were deleted or changed after scoring, and {original or copy} has no preview. "
                "Restore them, or rerun the evaluation."
            )
    if preview_count:
        logger.warning(
            f"For {preview_count} of {len(indices)} questions, the image was deleted or changed after scoring. "
            f"The page shows the run's preview instead, which has at most {PREVIEW_SIDE} pixels a side."
        )
    return files


def render_labelling_page(items: Sequence[PageItem], columns: Sequence[str], draw_id: str) -> str:
    """Return the page's HTML. `columns` is the header of labels.csv, and ends with the label's column."""
    image_urls, image_indices = _encode_distinct_images([item.image for item in items])
    data = {
        # Labels are stored by row index, so the key also covers the rows and their order.
        "storageKey": f"geneval2-audit:{hash_json([draw_id, [list(item.cells) for item in items]])}",
        "columns": list(columns),
        "numberWords": NUMBER_WORDS,
        "items": [
            {"question": item.question, "kind": item.answer_kind, "cells": list(item.cells), "imageIndex": index}
            for item, index in zip(items, image_indices, strict=True)
        ],
        "imageUrls": image_urls,
    }
    jinja = Environment(loader=PackageLoader("evals.reports"), autoescape=True, trim_blocks=True)
    return jinja.get_template("labelling.html").render(data=data)


def _encode_distinct_images(paths: Sequence[Path]) -> tuple[list[str], list[int]]:
    """Return a data URL for each distinct file content, and each path's index in that list."""
    checksums = hash_each_file(paths)
    distinct = dict(zip(checksums, paths, strict=True))
    with create_worker_pool() as pool:
        results = pool.map(_encode_image, distinct.values())
        urls = list(create_progress_bar(results, "Embedding images", total=len(distinct), unit="image"))
    index_by_checksum = {checksum: index for index, checksum in enumerate(distinct)}
    return urls, [index_by_checksum[checksum] for checksum in checksums]


def _encode_image(path: Path) -> str:
    """Return a data URL of the pixels as the judge loads them. It has no metadata, which could hold the prompt."""
    try:
        image = load_image(path)
    except (InputError, OSError, ValueError) as error:
        raise InputError(f"Cannot embed {path} in the labelling page: {error}. Restore the file.") from error
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE), Image.Resampling.LANCZOS)
    is_lossless = max(image.size) <= MAX_LOSSLESS_SIDE
    image.save(buffer := BytesIO(), "WEBP", lossless=is_lossless, quality=WEBP_QUALITY, method=2)
    return f"{DATA_URL_PREFIX}{b64encode(buffer.getvalue()).decode()}"
