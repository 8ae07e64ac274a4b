"""Finding the complete set of supplied images for a run's prompts, and the flags that control it."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aurora.common.errors import InputError, format_list
from aurora.common.image_io.formats import REFUSAL_COMMENT
from aurora.common.image_io.headers import ImageHeader
from geneval2.images import validation
from geneval2.images.grids import TILE_COUNT, ImageLayout
from geneval2.images.identifiers import IdMatches, IdNaming
from geneval2.images.matcher import ImageMatcher
from geneval2.images.missing import MISSING_IMAGE
from geneval2.prompts.subsets import PromptSubset


@dataclass(frozen=True, kw_only=True)
class ImageFlags:
    image_pattern: str | None = None
    """How the images are named, such as 'p{index}_s{sample}.png'. The index is the prompt's line in its file."""
    trust_order: bool = False
    """Skip the judge's check for images that are shifted by one against their prompts."""


@dataclass(frozen=True, kw_only=True)
class GridImageFlags(ImageFlags):
    image_pattern: str | None = None
    """How the images are named, such as 'p{index}_s{sample}.png' or '{id}.png'. The index is the prompt's line in its
    file, and the ID is the benchmark's."""
    image_layout: ImageLayout | None = None
    """Whether each file of --images is a 2×2 grid. By default, only a prompt's one file that is named for its ID is."""
    image_model: str | None = None
    """The model's directory, if --images has several, as in OneIG-Bench's CATEGORY/MODEL/ID.webp."""


class ImageSet(NamedTuple):
    paths: list[list[Path]]  # [sample][prompt]
    has_rewrites: bool  # Whether the set's metadata shows rewritten prompts.
    headers: dict[Path, ImageHeader]  # For each file in `paths`.
    id_matches: IdMatches | None = None  # Set if the files were matched by the benchmark's IDs.


def find_images(source: Path, subset: PromptSubset, pattern: str | None = None) -> list[list[Path]]:
    return find_image_set(source, subset, pattern).paths


def find_image_set(
    source: Path,
    subset: PromptSubset,
    pattern: str | None = None,
    rewrites: Mapping[str, str] | None = None,
    placeholder: Path | None = None,
    naming: IdNaming | None = None,
) -> ImageSet:
    """Match images to prompts. Every selected prompt must have the same number of readable images.

    `pattern` is --image-pattern. A prompt's text in `rewrites` also identifies that prompt. A prompt without an image
    counts as refused and gets `placeholder`, or is an error if there is none. If `placeholder` is MISSING_IMAGE, it
    also completes a prompt that has fewer images than the others.
    """
    matcher = ImageMatcher(source, subset, pattern, rewrites, naming)
    paths_by_text = defaultdict(list)
    for path, index in matcher.match_images():
        paths_by_text[subset.all_prompts[index].text].append(path)
    images = {prompt.text: paths_by_text[prompt.text] for prompt in subset.prompts}
    allows_gaps = placeholder == MISSING_IMAGE
    if allows_gaps:
        images = _fill_gaps(images, TILE_COUNT if naming else 1)
    present = {text: paths for text, paths in images.items() if any(path.exists() for path in paths)}
    missing = [text for text in images if text not in present]
    if placeholder and missing and matcher.refusal_ambiguity:
        raise InputError(
            f"{len(missing)} prompts have no image in {source}, and can't be counted as "
            f"{'missing' if allows_gaps else 'refused'}: {matcher.refusal_ambiguity}"
            f"{format_list(list(map(repr, missing)), 5)}"
        )
    refusals = {path for path, header in matcher.headers.items() if header.is_refusal}
    validation.validate_completeness(present if placeholder and present else images, source, refusals)
    files = [path for paths in present.values() for path in paths if path != MISSING_IMAGE]
    headers = {path.absolute(): matcher.headers[path] for path in files}
    if placeholder and missing:
        sample_count = len(next(iter(present.values())))
        images |= dict.fromkeys(missing, [placeholder] * sample_count)
        if not allows_gaps:
            headers[placeholder.absolute()] = ImageHeader(comment=REFUSAL_COMMENT)
    samples = [[path.absolute() for path in sample] for sample in zip(*images.values(), strict=True)]
    return ImageSet(samples, matcher.has_rewrites, headers, matcher.id_matches)


def _fill_gaps(images: Mapping[str, list[Path]], official_count: int) -> dict[str, list[Path]]:
    """Give MISSING_IMAGE to the prompts that have some files, but fewer than `official_count` or than most have."""
    counts = Counter(len(paths) for paths in images.values() if paths)
    most_common = max(counts, key=lambda count: (counts[count], count), default=0)
    sample_count = max(most_common, official_count if official_count in counts else 0)
    filled = {}
    for text, paths in images.items():
        existing = [path if path.exists() else MISSING_IMAGE for path in paths]
        has_files = any(path != MISSING_IMAGE for path in existing)
        filled[text] = existing + [MISSING_IMAGE] * (sample_count - len(paths)) if has_files else []
    return filled
