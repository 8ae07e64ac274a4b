"""Locating a run's images on this machine, and the claims that they are the files that it scored."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from aurora.checkpoints import DEMO_NOTICE
from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.hashing import hash_each_file, hash_json
from aurora.common.image_io.file_discovery import is_image_file
from aurora.common.image_io.formats import has_png_checksum, has_valid_png_checksum
from aurora.common.image_io.headers import read_header
from aurora.common.records import parse_record, to_json
from evals.records.run import Run
from evals.records.source import ModelRecord, SuppliedRecord
from evals.records.summary import RunQualifiers, merge_qualifiers
from evals.sources import ImageRequest
from evals.sources.generated import KEYS_FILE, get_image_key
from evals.sources.supplied import hash_images
from evals.sources.supplied_files import TILE_DIRECTORY
from evals.verification.claims import Claim, Status, decide_claim, list_differences
from geneval2.images.grids import is_black
from geneval2.images.inspection import ImageProperties, count_images, get_preview_name, inspect_images
from geneval2.images.loading import load_image
from geneval2.prompts.schema import Prompt
from geneval2.synthetic.counting import tally_drawn_counts


class StoredImage(NamedTuple):
    path: Path  # It may not exist.
    prompt: Prompt
    seed: int
    scores: list[float]  # Empty if --allow-missing omitted the image.
    preview_name: str | None = None  # It is derived from the file's checksum. Release 0.1.0 stored none.

    @property
    def label(self) -> str:
        return f"{self.prompt.text[:60]!r}, seed {self.seed}"

    @property
    def is_refusal(self) -> bool:
        return bool(self.scores) and not any(self.scores) and self.path.is_file() and read_header(self.path).is_refusal


def relocate_images(run: Run, directory: Path) -> Run:
    """Point the run at the files in `directory`. Each is matched by its checksum, or else by the end of its path."""
    files = sorted(filter(is_image_file, directory.rglob("*")))
    if not files:
        raise InputError(f"--images must be a directory with the run's images, but {directory} has none.")
    by_preview = dict(zip(map(get_preview_name, hash_each_file(files)), files, strict=True))
    by_suffix = {file.relative_to(directory).parts: file for file in files}

    def find_file(image: StoredImage) -> Path:
        suffixes = (image.path.parts[start:] for start in range(len(image.path.parts)))
        by_path = next((by_suffix[suffix] for suffix in suffixes if suffix in by_suffix), image.path)
        return by_preview.get(image.preview_name or "", by_path)

    return replace(run, images=_group_by_seed(run, list(map(find_file, list_stored_images(run)))))


def list_stored_images(run: Run) -> list[StoredImage]:
    """Return the images behind the metrics, seed by seed."""
    shape = [len(run.prompts)] * len(run.seeds)
    previews = run.previews if run.previews and list(map(len, run.previews)) == shape else None
    return [
        StoredImage(
            run.images[seed_index][index] if run.images else Path(),
            prompt,
            seed,
            run.scores[seed_index][index],
            previews[seed_index][index].name if previews else None,
        )
        for seed_index, seed in enumerate(run.seeds)
        for index, prompt in enumerate(run.prompts)
    ]


def list_replicate_images(run: Run) -> list[StoredImage]:
    """Return the second images of the published check. They are beside the first, with another seed in their names."""
    if not run.replicates:
        return []
    seed = run.replicates.seed
    scores = dict(zip(run.replicates.indices, run.replicates.scores, strict=False))
    return [
        StoredImage(
            image.path.parent / f"{image.path.name.partition('-')[0]}-seed{seed}.png", image.prompt, seed, scores[index]
        )
        for index, image in enumerate(list_stored_images(run))
        if index in scores
    ]


def _group_by_seed[T](run: Run, values: Sequence[T]) -> list[Sequence[T]]:
    count = len(run.prompts)
    return [values[start : start + count] for start in range(0, len(values), count)]


def describe_missing_images(missing_count: int, total_count: int) -> str:
    return f"{missing_count} of the {total_count} images are missing. If they are elsewhere, pass --images DIR."


def check_images(run: Run, preview_directory: Path) -> Iterator[Claim]:
    """Check the files that are present. `preview_directory` must be new, since its previews act as a cache."""
    images = list_stored_images(run)
    present = [image for image in images if image.path.is_file()]
    try:
        properties = inspect_images([image.path for image in present], preview_directory)
        problems, checked = _compare_checksums(run, present, properties)
        problems += _compare_metadata(run, present)
    except InputError as error:
        yield Claim("image checksums", Status.FAILS, str(error).partition(" Replace it")[0])
        return
    if not problems and len(present) < len(images):
        yield Claim("images", Status.NOT_CHECKED, describe_missing_images(len(images) - len(present), len(images)))
        return
    if problems or checked:
        yield decide_claim("image checksums", problems, f"All {len(images)} images match {', and '.join(checked)}.")
    else:
        yield Claim("image checksums", Status.NOT_CHECKED, "The run records none. Release 0.1.0 didn't.")
    if len(present) == len(images):
        yield _check_image_counts(run, images, properties, preview_directory)


def _compare_checksums(
    run: Run, images: Sequence[StoredImage], properties: Sequence[ImageProperties]
) -> tuple[list[str], list[str]]:
    """Return the mismatches, and a description of each kind of checksum that covers all of `images`."""
    source = run.provenance.source
    problems = [
        f"The image of {image.label} doesn't have its recorded checksum"
        for image, each in zip(images, properties, strict=True)
        if image.preview_name not in (None, each.preview_name)
    ]
    checked = ["their recorded checksums"] if all(image.preview_name for image in images) else []
    if isinstance(source, SuppliedRecord):
        # The source's checksum covers the supplied grids, and the run has only their tiles.
        has_originals = all(image.path.parent.name != TILE_DIRECTORY for image in images)
        if run.images and has_originals and len(images) == len(run.prompts) * len(run.seeds):
            checked.append("the source's checksum")
            if hash_images(run.images) != source.sha256:
                problems.append("The images don't have the source's checksum")
        return problems, checked

    keys = _read_cache_keys(run)
    bound_count = 0
    for image in images:
        source_key = image.path.parent.name
        if source_key in keys and has_png_checksum(content := image.path.read_bytes()):
            bound_count += 1
            text = (run.rewrites or {}).get(image.prompt.text, image.prompt.text)
            is_valid = has_valid_png_checksum(content, get_image_key(source_key, ImageRequest(text, image.seed)))
            if not (is_valid or (run.provenance.rewrites and not run.rewrites)):
                problems.append(f"The image of {image.label} was edited, or generated for another prompt or seed")
    for key in filter(None, map(keys.get, {image.path.parent.name for image in images})):
        settings = source.settings if isinstance(source, ModelRecord) else {}
        problems += [] if source.sha256 in key.values() else ["The images' cache key has other weights"]
        problems += [
            f"The images' cache key has {name} {key.get(name)}, not {value}"
            for name, value in settings.items()
            if key.get(name) != value
        ]
    if bound_count == len(images) and (run.rewrites or not run.provenance.rewrites):
        checked.append("the embedded checksums of their weights, settings, prompts and seeds")
    return problems, checked


def _read_cache_keys(run: Run) -> dict[str, dict[str, Any]]:
    """Return the fields of each image cache key, by the name of its directory."""
    path = run.folder / "images" / KEYS_FILE
    keys = parse_record(list[dict[str, Any]], read_json(path), path) if path.exists() else []
    return {hash_json(key)[:12]: key for key in keys}


def _compare_metadata(run: Run, images: Sequence[StoredImage]) -> list[str]:
    """Describe the qualifiers that the images' metadata has, and the summary omits."""
    headers = {image.path: read_header(image.path) for image in images}
    embedded = merge_qualifiers(RunQualifiers.from_json(each.qualifiers_json, path) for path, each in headers.items())
    is_demo = any(header.comment == DEMO_NOTICE for header in headers.values())
    return [f"The images are marked as {name}" for name in list_omitted_qualifiers(run, embedded, is_demo)]


def list_omitted_qualifiers(run: Run, qualifiers: RunQualifiers, is_demo: bool) -> list[str]:
    """Name those of `qualifiers`, and the demo notice, that apply but that the run doesn't record."""
    recorded = to_json(RunQualifiers.from_provenance(run.provenance)) | {"demo": run.record.notice}
    names = [name for name, value in (to_json(qualifiers) | {"demo": is_demo}).items() if value]
    return [f"{name}, which the summary omits" for name in names if not recorded.get(name)]


def _check_image_counts(
    run: Run, images: Sequence[StoredImage], properties: Sequence[ImageProperties], preview_directory: Path
) -> Claim:
    summary = run.record
    omitted = [image for image in images if not image.scores]
    problems = [
        f"The image of {image.label} is omitted, but not black"
        for image in omitted
        if not is_black(load_image(image.path))
    ]
    judged = [each for image, each in zip(images, properties, strict=True) if image.scores and not image.is_refusal]
    expected: dict[str, Any] = {"refused": len(images) - len(omitted) - len(judged)}
    if summary.images:
        expected["images"] = to_json(count_images(judged))
    if summary.drawn_counts:
        previews = _group_by_seed(run, [preview_directory / each.preview_name for each in properties])
        tallies = tally_drawn_counts(run.prompts, run.scores, previews)
        expected["drawn_counts"] = {count: to_json(tally) for count, tally in tallies.items()}
    stored = {"refused": 0} | to_json(summary)
    problems += list_differences({key: stored.get(key) for key in expected}, expected)
    return decide_claim("image counts", problems, f"The images give the summary's {', '.join(expected)}.")
