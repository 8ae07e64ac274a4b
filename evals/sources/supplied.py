"""Sources of the user's own files: images generated elsewhere, and score lists, which need no judge."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import override

from platformdirs import user_cache_path

from aurora.checkpoints import DEMO_NOTICE
from aurora.common.distributed import DistributedContext
from aurora.common.errors import InputError
from aurora.common.files import read_json, write_file
from aurora.common.hashing import hash_files, hash_json
from aurora.common.image_io.headers import ImageHeader
from evals.records.output_directory import (
    IMAGE_MAP_PATTERNS,
    PREVIEWS_DIRECTORY,
    SCORE_LIST_PATTERNS,
    get_default_directory,
    glob_files,
)
from evals.records.reading import find_summary
from evals.records.source import SuppliedRecord
from evals.records.summary import JUDGE_CAVEATS, RunQualifiers, merge_qualifiers
from evals.sources import ImageSource
from evals.sources.generated import encode_refusal
from evals.sources.supplied_files import SuppliedFiles
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.base import Benchmark
from geneval2.images.grids import ImageLayout, infer_layout
from geneval2.images.identifiers import IdNaming
from geneval2.images.inspection import ImageProperties, validate_distinct_images, validate_repeated_files
from geneval2.images.matching import ImageSet, find_image_set
from geneval2.images.missing import MISSING_IMAGE
from geneval2.judges.cache import CachedJudge
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.shift_check import check_for_shift
from geneval2.prompts.subsets import PromptSubset
from geneval2.scores.score_lists import is_duplicate, is_hard, read_score_lists

logger = logging.getLogger(__name__)


def hash_images(images: Sequence[Sequence[Path]]) -> str:
    """Return the checksum of a run's supplied images, which are indexed [seed][prompt]."""
    return hash_json([hash_json(hash_files(paths)) for paths in images])


def _find_run_qualifiers(inputs: Sequence[Path], paths: Sequence[Path]) -> Iterator[RunQualifiers]:
    """Yield the qualifiers of each run that scored `paths`, if its directory contains them or their image map."""
    names = {path.parts[-2:] for path in paths}  # A run directory may have moved since it wrote its map.
    enclosing = {directory for parent in {path.parent for path in paths} for directory in parent.parents[1:2]}
    for directory in enclosing | {(path.parent if path.is_file() else path).absolute() for path in inputs}:
        summary = find_summary(directory)
        maps = glob_files(directory, *IMAGE_MAP_PATTERNS) if summary else []
        if summary and any(Path(name).parts[-2:] in names for path in maps for name in read_json(path).values()):
            yield RunQualifiers.from_provenance(summary.provenance)


def _get_placeholder(allows_refusals: bool, defers_missing: bool) -> Path | None:
    """Return the path that replaces a missing image, or None if `find_image_set` must reject it."""
    if not allows_refusals:
        return MISSING_IMAGE if defers_missing else None
    path = user_cache_path("geneval2") / "refusal.png"
    if not path.exists():
        write_file(path, encode_refusal())
    return path


def _infer_set_layout(image_sets: Sequence[ImageSet]) -> ImageLayout:
    """The official layout has one file per prompt, whose stem is its ID."""
    id_matches = image_sets[0].id_matches
    has_one_sample = sum(len(image_set.paths) for image_set in image_sets) == 1
    files = [path for image_set in image_sets for path in image_set.headers]
    return infer_layout(files, is_official_layout=bool(has_one_sample and id_matches and id_matches.has_official_names))


class _SuppliedSource(ImageSource):
    """A source of the user's files. Its constructor reads them, and sets `_record`."""

    _record: SuppliedRecord

    @property
    @override
    def record(self) -> SuppliedRecord:
        return self._record


class SuppliedImages(_SuppliedSource):
    def __init__(
        self,
        inputs: Sequence[Path],
        subset: PromptSubset,
        pattern: str | None = None,
        trust_order: bool = False,
        rewrites: Mapping[str, str] | None = None,
        allows_refusals: bool = False,
        *,
        benchmark: Benchmark | None = None,
        allows_missing: bool = False,
        layout: ImageLayout | None = None,
        model: str | None = None,
    ) -> None:
        """Each input has one or more images for each prompt. Each such set counts as a seed."""
        self.inputs = inputs
        self._benchmark = benchmark = benchmark or get_benchmark()
        self._model = model
        has_grids = benchmark.grid_path_format is not None
        if not has_grids and (layout == "grids" or model):
            flag = "--image-model" if model else "--image-layout grids"
            raise InputError(f"{flag} is for benchmarks that have official grids, and {benchmark.title} has none.")
        placeholder = _get_placeholder(allows_refusals, defers_missing=has_grids or allows_missing)
        naming = IdNaming(model, benchmark.unscored_ids) if has_grids else None
        image_sets = [find_image_set(path, subset, pattern, rewrites, placeholder, naming) for path in inputs]
        are_grids = has_grids and (layout or _infer_set_layout(image_sets)) == "grids"
        files = SuppliedFiles(subset.prompts, [paths for each in image_sets for paths in each.paths], are_grids)
        self._select_usable_prompts(files, allows_missing)
        self._subset = PromptSubset(self._files.prompts) if self.omitted_prompts else subset
        self._checks_order = not (trust_order or all(image_set.id_matches for image_set in image_sets))
        self._images: dict[Path, list[list[list[Path]]]] = {}  # By run directory, as [sample][prompt][tile].
        self._headers = {path: header for image_set in image_sets for path, header in image_set.headers.items()}
        self.qualifiers = merge_qualifiers(
            [
                *(RunQualifiers(rewritten=image_set.has_rewrites) for image_set in image_sets),
                *(RunQualifiers.from_json(header.qualifiers_json, path) for path, header in self._headers.items()),
                *_find_run_qualifiers(inputs, list(self._headers)),
            ]
        )
        if self.qualifiers.rewritten and not rewrites:
            logger.warning("The images' metadata shows rewritten prompts, so the run is marked as rewritten.")
        is_demo = any(header.comment == DEMO_NOTICE for header in self._headers.values())
        id_matches = image_sets[0].id_matches
        self._record = SuppliedRecord(
            kind="images",
            name=model or (id_matches and id_matches.model) or inputs[0].resolve().name,
            sha256=self._hash_files(),
            notice=DEMO_NOTICE if is_demo else None,
            rewrites_prompts=self.qualifiers.rewritten,
        )

    def _select_usable_prompts(self, files: SuppliedFiles, allows_missing: bool) -> None:
        """Keep the prompts that have every image or, if the benchmark drops single images, any."""
        drops_images = self._benchmark.drops_black_images
        omitted_counts = files.count_omitted_images(drops_images, allows_missing)
        max_omitted_count = len(files.paths) * files.tiles_per_file - 1 if drops_images else 0
        indices = [index for index, count in enumerate(omitted_counts) if count <= max_omitted_count]
        if not indices:
            raise InputError(f"None of the {len(files.prompts)} prompts has usable images in --images.")
        self._files = files.select_prompts(indices)
        self.omitted_prompts = set(files.prompts) - set(self._files.prompts)
        # The checks for repeated images skip the other prompts, whose black images are equal.
        self._complete_indices = [position for position, index in enumerate(indices) if not omitted_counts[index]]

    def _hash_files(self) -> str:
        checksum = hash_images(self._files.paths)
        return hash_json([checksum, "grids"]) if self._files.are_grids else checksum

    def _locate_images(self, run_directory: Path) -> list[list[list[Path]]]:
        if run_directory not in self._images:
            self._images[run_directory] = self._files.locate_tiles(run_directory)
        return self._images[run_directory]

    @override
    def start_run(
        self, run_directory: Path, texts: Sequence[str], distributed: DistributedContext, is_official: bool = False
    ) -> None:
        images = self._locate_images(run_directory)
        self._files.write_tiles(images, self._headers, distributed)
        for paths, tiles_by_prompt in zip(self._files.paths, images, strict=True):
            for path, tiles in zip(paths, tiles_by_prompt, strict=True):
                self._headers |= dict.fromkeys(tiles, self._headers.get(path, ImageHeader()))

    @override
    def get_default_directory(self) -> Path:
        key = hash_json([str(path.resolve()) for path in self.inputs])
        name = self.inputs[0].resolve().stem
        return get_default_directory(f"{name}-{self._model}" if self._model else name, key)

    @override
    def get_image_paths(self, run_directory: Path, texts: Sequence[str], seeds: Sequence[int]) -> dict[int, list[Path]]:
        samples = self._locate_images(run_directory)
        return dict(enumerate(list(paths) for tiles in samples for paths in zip(*tiles, strict=True)))

    @override
    def was_refused(self, path: Path) -> bool:
        return self._headers[path].is_refusal  # The images of an earlier run include its placeholders.

    @override
    def check_images_before_judging(
        self, items: Sequence[Sequence[ImageQuestions]], judge: CachedJudge, run_directory: Path
    ) -> None:
        complete_files = self._files.select_prompts(self._complete_indices)
        validate_repeated_files(complete_files.paths, run_directory / PREVIEWS_DIRECTORY)
        if self._checks_order:
            for seed_items in items:
                check_for_shift(seed_items, self._subset, judge, run_directory, self._benchmark.build_questions)

    @override
    def validate_images(self, properties: Sequence[Sequence[ImageProperties]]) -> None:
        if not self._files.are_grids:  # Equal tiles are only counted, because a grid can't hold a seed given twice.
            complete = [[images[index] for index in self._complete_indices] for images in properties]
            validate_distinct_images(complete, self._files.select_prompts(self._complete_indices).paths)

    @override
    def validate_unchanged(self) -> None:
        if self._hash_files() != self.record.sha256:
            raise InputError("Some of the --images changed during the run. Rerun to score them as they are now.")


class SuppliedScores(_SuppliedSource):
    def __init__(self, inputs: Sequence[Path], subset: PromptSubset, benchmark: Benchmark) -> None:
        """Each input is the score file of one seed."""
        self.inputs = inputs
        self.scores = [read_score_lists(path, subset) for path in inputs]
        for (first_path, first), (second_path, second) in combinations(zip(inputs, self.scores, strict=True), 2):
            names = f"{first_path} and {second_path}"
            if is_hard(first) != is_hard(second):
                raise InputError(f"{names} were scored by different methods. In only one, every score is 0 or 1.")
            if is_duplicate(first, second):  # A copy would look like a second seed with no noise.
                raise InputError(f"{names} have the same contents, apart from rounding. Give each seed once.")

        # A score file from a run directory inherits that run's qualifiers, notice, judge and refusals.
        run_files = [path for path in inputs if any(map(path.match, SCORE_LIST_PATTERNS))]
        summaries = list(filter(None, map(find_summary, dict.fromkeys(path.resolve().parent for path in run_files))))
        if others := {summary.benchmark.name for summary in summaries} - {benchmark.name}:
            raise InputError(f"--scores is from a run of the benchmark {min(others)}. Add --benchmark {min(others)}.")
        self.qualifiers = merge_qualifiers(RunQualifiers.from_provenance(summary.provenance) for summary in summaries)
        self.judge = next((each.provenance.judge for each in summaries if each.caveats.keys() & JUDGE_CAVEATS), None)
        if any(summary.refused for summary in summaries):
            self.refused_count = sum(not any(atoms) for lists in self.scores for atoms in lists)
        self._record = SuppliedRecord(
            kind="scores",
            name=inputs[0].resolve().name,
            sha256=hash_json([hash_json(lists) for lists in self.scores]),
            notice=next(filter(None, (summary.notice for summary in summaries)), None),
            rewrites_prompts=self.qualifiers.rewritten,
        )

    @override
    def get_default_directory(self) -> Path:
        return get_default_directory(self.inputs[0].stem, self.record.sha256)

    @override
    def get_image_paths(self, run_directory: Path, texts: Sequence[str], seeds: Sequence[int]) -> dict[int, list[Path]]:
        return {}
