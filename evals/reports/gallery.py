"""The data behind a page's gallery, including the thumbnails that make the page self-contained.

A card is one prompt with its images: one per seed in a run's gallery, and a before-and-after pair in a comparison's.
"""

import math
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import quote

from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.hashing import hash_each_file, hash_json
from aurora.common.logs import create_progress_bar
from aurora.common.records import parse_record
from evals.records.run import Run, get_relative_link
from evals.sources.supplied import hash_images
from geneval2.benchmarks.base import BINARY_THRESHOLD, Benchmark, Topic
from geneval2.images.inspection import PREVIEW_SIDE
from geneval2.images.loading import load_image
from geneval2.judges.answer_rules import is_correct_reply
from geneval2.prompts.schema import NUMBER_WORDS, Prompt
from geneval2.scores.metrics import select_group

THUMBNAIL_BUDGET_BYTES = 8_500_000  # Per page. Base64 adds a third, and the page must stay under 15 MB.
THUMBNAIL_CACHE_FILE = ".thumbnails.json"
BYTES_PER_PIXEL = 0.1  # The initial estimate of a photograph's size as WebP.
MIN_THUMBNAIL_SIDE = 32
DATA_URL_PREFIX = "data:image/webp;base64,"

Json = dict[str, Any]
ImagePaths = Sequence[Sequence[Path]]  # [seed][prompt]


def get_counted_scores(run: Run, seed_index: int, prompt_index: int) -> list[float]:
    """Return what each of an image's scores counts as in the headline metrics. An omitted image has none."""
    scores = run.scores[seed_index][prompt_index]
    return run.benchmark.apply_dependencies(run.prompts[prompt_index], scores) if scores else []


def format_topic_filter(topic: Topic) -> str:
    """Return the value that selects `topic` in the page's URL fragment."""
    return f"{topic.kind}:{topic.name}"


def list_group_filters(benchmark: Benchmark) -> dict[str, str]:
    """Map each metric group that the gallery can filter by to its key in the page's URL fragment."""
    groups = benchmark.metric_groups.items()
    return {name: group.column.lower() for name, group in groups if group.get_prompt_member or group.get_atom_member}


def build_run_gallery(run: Run) -> Json:
    paths = get_scored_images(run)
    cards: list[Json] = []
    for index in range(len(run.prompts)):
        images = [serialize_image(run, paths, seed_index, index, run.folder) for seed_index in range(len(run.seeds))]
        cards.append({"promptIndex": index, "images": images})
    all_images = [image for card in cards for image in card["images"]]
    return assemble_gallery(run, cards, all_images, run.folder) | {"view": "run"}


def assemble_gallery(run: Run, cards: Sequence[Json], images: Sequence[Json], output_directory: Path) -> Json:
    """Return the gallery's data, and replace the path of each of the cards' `images` with a thumbnail's index."""
    benchmark = run.benchmark
    thumbnails, indices = create_thumbnails((image["path"] for image in images if image["path"]), output_directory)
    for image in images:
        image["thumbnail"] = indices.get(image.pop("path"))
    groups = {key: list(select_group(run.record.metrics, name)) for name, key in list_group_filters(benchmark).items()}
    topics: dict[str, list[tuple[str, str]]] = {kind: [] for kind in benchmark.topic_kinds}
    for topic in benchmark.compute_topic_scores(run.prompts, run.scores):
        topics[topic.kind].append((format_topic_filter(topic), topic.name))
    return {
        "prompts": [_serialize_prompt(prompt, benchmark) for prompt in run.prompts],
        "cards": cards,
        "thumbnails": thumbnails,
        "metricLabels": list(benchmark.headline_metrics.values()),
        "groups": {key: members for key, members in groups.items() if members},
        "topics": topics if any(topics.values()) else {},
        "numberWords": NUMBER_WORDS,
        "hasImages": any(thumbnails),
        "hasBlankAnswers": any("" in image.get("answers", ()) for image in images),
        "isBinary": benchmark.has_binary_scores,
        "hasDependencies": any(prompt.has_dependencies for prompt in run.prompts),
    }


def _serialize_prompt(prompt: Prompt, benchmark: Benchmark) -> Json:
    """Return the prompt's JSON. `tags` maps each filter's key to the value that the prompt or the atom has."""
    groups = {key: benchmark.metric_groups[name] for name, key in list_group_filters(benchmark).items()}
    atoms = []
    for index, atom in enumerate(prompt.atoms):
        topic = benchmark.get_topic(atom)
        tags = {key: group.get_atom_member(atom) or "" for key, group in groups.items() if group.get_atom_member}
        tags["topic"] = format_topic_filter(topic) if topic else ""
        parents = [parent for parent in atom.parents if parent != index]
        optional_fields = {"parents": parents} if parents else {}
        atoms.append({"question": atom.question, "answer": atom.answer, "tags": tags, **optional_fields})
    tags = {key: group.get_prompt_member(prompt) or "" for key, group in groups.items() if group.get_prompt_member}
    return {"text": prompt.text, "tags": tags | ({"id": prompt.id} if prompt.id else {}), "atoms": atoms}


def serialize_image(run: Run, paths: ImagePaths | None, seed_index: int, prompt_index: int, directory: Path) -> Json:
    """Return one image's JSON. Previews are named by checksum, so a link to one can't show a different image."""
    is_refused = run.was_refused(seed_index, prompt_index)
    metrics = [run.prompt_scores[metric].totals[seed_index, prompt_index] for metric in run.benchmark.headline_metrics]
    scores = run.scores[seed_index][prompt_index]
    counted = get_counted_scores(run, seed_index, prompt_index)
    answers = None if is_refused else format_judge_answers(run, seed_index, prompt_index)
    optional_fields = {
        "counted": counted != list(scores) and _round_scores(counted),
        "omitted": run.was_omitted(seed_index, prompt_index),
        "preview": run.previews and quote(get_relative_link(run.previews[seed_index][prompt_index], directory)),
        "answers": answers,
        "lowProbabilityIndices": answers and _find_low_probability_matches(run.prompts[prompt_index], answers, scores),
        "refused": is_refused,
        "rewrite": run.rewrites and run.rewrites[run.prompts[prompt_index].text],
    }
    return {
        "seed": run.seeds[seed_index],
        "path": paths[seed_index][prompt_index] if paths else None,
        "scores": _round_scores(scores),
        "metrics": _round_scores(metrics),
        **{key: value for key, value in optional_fields.items() if value},
    }


def _find_low_probability_matches(prompt: Prompt, answers: Sequence[str], scores: Sequence[float]) -> list[int]:
    """Return the indices of the questions that fail although the judge's most likely answer is the expected one."""
    return [
        index
        for index, score in enumerate(scores)
        if score < BINARY_THRESHOLD and is_correct_reply(answers[index], prompt.atoms[index])
    ]


def _round_scores(scores: Iterable[float]) -> list[float]:
    return [float(f"{score:.6g}") for score in scores]


def format_judge_answers(run: Run, seed_index: int, prompt_index: int) -> list[str] | None:
    """Return the judge's count for each atom, or else its argmax token, which is a bare space before a digit."""
    tokens = run.greedy[seed_index][prompt_index] if run.greedy else []
    if not any(tokens):  # A judge function may give only probabilities.
        return None
    counts = run.seen[seed_index][prompt_index] if run.seen else [None] * len(tokens)
    words = dict(enumerate(NUMBER_WORDS))
    return [
        token.strip() if count is None else words.get(count, str(count))
        for token, count in zip(tokens, counts, strict=True)
    ]


def get_scored_images(run: Run) -> ImagePaths | None:
    """Return files that match what was scored. Runs from 0.1.0 have no previews, and supplied files may change."""
    if run.previews and all(path.is_file() for paths in run.previews for path in paths):
        return run.previews
    if run.images and run.provenance.source.kind == "images":
        all_exist = all(path.is_file() for paths in run.images for path in paths)
        if not (all_exist and hash_images(run.images) == run.provenance.source.sha256):
            return run.previews
    return run.images or run.previews


def validate_no_thumbnail_lost(directory: Path, gallery: Mapping[str, Any]) -> None:
    """Raise InputError if rewriting the page from `gallery` would drop thumbnails, which may be the only copies."""
    page = directory / "report.html"
    stored_count = page.read_bytes().count(DATA_URL_PREFIX.encode()) if page.exists() else 0
    new_count = sum(map(bool, gallery["thumbnails"]))
    if new_count < stored_count:
        raise InputError(
            f"{page} holds {stored_count} thumbnails, but a new page would have {new_count}, because images are "
            "missing. Restore the images, or move the page elsewhere."
        )


def create_thumbnails(paths: Iterable[Path], cache_directory: Path) -> tuple[list[str | None], dict[Path, int]]:
    """Return a data URL for each distinct image, and each existing file's index in that list."""
    files = [path for path in dict.fromkeys(paths) if path.is_file()]
    if not files:
        return [], {}
    checksums = hash_each_file(files)
    distinct = dict(zip(checksums, files, strict=True))
    index_by_checksum = {checksum: index for index, checksum in enumerate(distinct)}
    indices = {path: index_by_checksum[checksum] for path, checksum in zip(files, checksums, strict=True)}

    cache_path = cache_directory / THUMBNAIL_CACHE_FILE
    cache_key = hash_json([list(distinct), THUMBNAIL_BUDGET_BYTES])
    with suppress(InputError, KeyError):
        return parse_record(dict[str, list[str | None]], read_json(cache_path), cache_path)[cache_key], indices
    with ThreadPoolExecutor(8) as pool:
        encode = partial(_encode_thumbnail, max_bytes=THUMBNAIL_BUDGET_BYTES // len(distinct))
        results = pool.map(encode, distinct.values())
        urls = list(create_progress_bar(results, "Creating thumbnails", total=len(distinct), unit="image"))
    write_json(cache_path, {cache_key: urls}, indent=None)
    return urls, indices


def _encode_thumbnail(path: Path, max_bytes: int) -> str | None:
    """Downscale the image until it fits in `max_bytes`. Return its data URL, or None if it can't be decoded."""
    try:
        image = load_image(path)
    except (InputError, OSError, ValueError):
        return None
    side = min(max(image.size), PREVIEW_SIDE, math.sqrt(max_bytes / BYTES_PER_PIXEL))
    quality = 90 if max_bytes > 5 * BYTES_PER_PIXEL * side**2 else 60
    while True:
        thumbnail = image.copy()
        thumbnail.thumbnail((round(side), round(side)))
        thumbnail.save(buffer := BytesIO(), "WEBP", quality=quality, method=2)
        content = buffer.getvalue()
        if len(content) <= max_bytes or side <= MIN_THUMBNAIL_SIDE:
            return f"{DATA_URL_PREFIX}{b64encode(content).decode()}"
        side = max(MIN_THUMBNAIL_SIDE, 0.95 * side * math.sqrt(max_bytes / len(content)))
