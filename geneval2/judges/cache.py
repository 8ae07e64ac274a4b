"""Scoring image files with an answer cache. The cache key covers the judge, the image's bytes and the questions."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

from PIL import Image
from pydantic import Field, TypeAdapter, ValidationError

from aurora.common.errors import InputError
from aurora.common.files import append_log_lines, read_json, read_log_lines, write_json
from aurora.common.hashing import hash_each_file, hash_json, record_cache_key
from aurora.common.logs import ImageProgress
from geneval2.images.loading import read_image_size
from geneval2.judges import Answer, CachedImage, Judge, JudgeRequest, ScoredAtom, validate_finite
from geneval2.judges.answer_rules import EXACT_RULE, format_question, starts_with_answer
from geneval2.judges.backend_base import PlannedImage
from geneval2.judges.backends import create_backend
from geneval2.judges.image_queue import ImageBuffer, ImageQuestions, load_ahead
from geneval2.judges.loader import JudgeLoader
from geneval2.judges.spec import JudgeSpec
from geneval2.prompts.schema import Atom

logger = logging.getLogger(__name__)

ANSWER_CACHE_FILE = "answers.jsonl"
ANSWER_KEYS_FILE = "answer_keys.json"
SPOT_CHECK_FILE = "spot_check.json"
TEMPLATE_CHARACTERS = 40  # The approximate length of the instruction and chat template around a question.

_CACHE_LINES = TypeAdapter(list[tuple[Annotated[str, Field(pattern="^[0-9a-f]{64}$")], list[Answer]]])


def list_cache_files(directory: Path) -> list[Path]:
    return sorted([*directory.glob(ANSWER_CACHE_FILE), *directory.glob("answers.worker*.jsonl")])


class AnswerCache:
    """The answers in one directory, by item key. Each rank appends to its own file, and reads every rank's."""

    def __init__(self, directory: Path, rank: int = 0) -> None:
        self.path = directory / (f"answers.worker{rank}.jsonl" if rank else ANSWER_CACHE_FILE)
        self.answers = {key: answers for path in list_cache_files(directory) for key, answers in _read_cache_file(path)}

    @contextmanager
    def open_for_appending(self) -> Iterator[None]:
        with self.path.open("a") as self._file:
            yield

    def add_answers(self, answers_by_key: Mapping[str, list[Answer]]) -> None:
        append_log_lines(self._file, answers_by_key.items())
        self.answers.update(answers_by_key)


def _read_cache_file(path: Path) -> list[tuple[str, list[Answer]]]:
    """Read a cache file. Reject an unrelated file of the same name, so that nothing is appended to it."""
    message = f"{path} holds something other than a judge's cached answers. Move it, or use another --out."
    try:
        lines = _CACHE_LINES.validate_python(list(read_log_lines(path)))
    except ValidationError as error:
        raise InputError(message) from error
    if not lines and path.read_bytes()[:1].strip():  # A cache file starts with a newline, even if it is truncated.
        raise InputError(message)
    return lines


class _Pass(NamedTuple):
    """One image's pass through the judge, which answers one or more items."""

    item: ImageQuestions  # With the distinct atoms of all those items.
    checksum: str
    atoms_by_key: dict[str, Sequence[Atom]]  # The atoms of each item, by its cache key.


class CachedJudge:
    """Wraps a backend with the answer cache. The judge is loaded only if some answers are missing."""

    def __init__(self, spec: JudgeSpec, batch_size: int | None = None, rank: int = 0) -> None:
        self.spec = spec
        self.batch_size = batch_size
        self.rank = rank
        self.backend = create_backend(spec)
        self.loader = JudgeLoader(self.backend, batch_size)
        self.buffer = ImageBuffer()
        self.cache_key_fields = self.backend.get_cache_key_fields()
        self.cache_key = hash_json(self.cache_key_fields)
        self._has_logged_plan = False
        self._has_run_spot_check = False
        self._has_checked_replies = spec.answer_rule != EXACT_RULE
        self._validated_keys: set[tuple[Path, str]] = set()  # The cached answers that are known to be this function's.

    def validate_atoms(self, atoms: Iterable[Atom]) -> None:
        """Raise InputError for any atom that the judge can't score. The weights aren't loaded."""
        self.backend.validate_atoms(atoms)

    def has_unscored_items(self, directory: Path, items: Sequence[ImageQuestions]) -> bool:
        return bool(self._list_unscored_items(directory, items))

    def log_run_plan(self, items_by_directory: Sequence[tuple[Path, Sequence[ImageQuestions]]]) -> None:
        """Log once where the judge will run, and for how long. The images need not exist yet."""
        if self._has_logged_plan or self.loader.is_loading_or_loaded or self.rank:
            return
        images = [
            PlannedImage(read_image_size(item.path), item.atoms)
            for directory, items in items_by_directory
            for item in self._list_unscored_items(directory, items)
        ]
        if images:
            self.validate_atoms([])  # Run the preflight checks first.
            logger.info(self.backend.describe_run(images))
            self._has_logged_plan = all(image.size for image in images)  # If not, log again once the sizes are known.

    def score(self, directory: Path, items: Sequence[ImageQuestions], label: str = "Judging") -> list[list[Answer]]:
        """Return each item's answers. Items that `directory` doesn't cache are judged, and cached as they complete."""
        return [answers for [answers] in self.score_groups(directory, [[item] for item in items], label)]

    def score_groups(
        self, directory: Path, groups: Sequence[Sequence[ImageQuestions]], label: str
    ) -> list[list[list[Answer]]]:
        """Like `score`. A group's items differ only in their atoms, and share one pass, but are cached separately."""
        checksums = self.buffer.hash_files([group[0].path for group in groups])
        keys = [
            [self._hash_item(item, checksum) for item in group]
            for group, checksum in zip(groups, checksums, strict=True)
        ]
        cache = AnswerCache(directory, self.rank)
        if self.spec.function:
            self._validate_cached_answers(groups, checksums, keys, cache)
        passes = {}
        for group, checksum, group_keys in zip(groups, checksums, keys, strict=True):
            pairs = zip(group_keys, group, strict=True)
            if unscored := {key: item.atoms for key, item in pairs if key not in cache.answers}:
                atoms = list(dict.fromkeys(atom for atoms in unscored.values() for atom in atoms))
                passes[tuple(unscored)] = _Pass(group[0]._replace(atoms=atoms), checksum, unscored)
        if passes:
            if self.rank == 0:
                record_cache_key(directory / ANSWER_KEYS_FILE, self.cache_key_fields, "answers", bool(cache.answers))
            self.log_run_plan([(directory, [each.item for each in passes.values()])])
            with self.loader.use_judge() as judge, cache.open_for_appending():
                with ImageProgress(label, len(groups), len(groups) - len(passes), quiet=self.rank > 0) as progress:
                    self._score_into_cache(judge, passes.values(), cache, progress)
                self._record_spot_check(judge, directory, passes.values(), cache)
        answers = [[cache.answers[key] for key in group_keys] for group_keys in keys]
        if not self._has_checked_replies:
            self._warn_of_inexact_replies([group[0] for group in groups], [first for first, *_ in answers])
        return answers

    def _validate_cached_answers(
        self,
        groups: Sequence[Sequence[ImageQuestions]],
        checksums: Sequence[str],
        keys: Sequence[Sequence[str]],
        cache: AnswerCache,
    ) -> None:
        images = [
            CachedImage(item.path, partial(self.buffer.load_request, item, checksum), cache.answers[key])
            for group, checksum, group_keys in zip(groups, checksums, keys, strict=True)
            for item, key in zip(group, group_keys, strict=True)
            if key in cache.answers and (cache.path, key) not in self._validated_keys
        ]
        if images:
            with self.loader.use_judge() as judge:
                judge.validate_cached_answers(images)
        self._validated_keys.update((cache.path, key) for group_keys in keys for key in group_keys)

    def _warn_of_inexact_replies(self, items: Sequence[ImageQuestions], answers: Sequence[Sequence[Answer]]) -> None:
        """Warn if most correct replies score 0 for their spelling, as when a judge always replies "Yes."."""
        pairs = [pair for item, each in zip(items, answers, strict=True) for pair in zip(item.atoms, each, strict=True)]
        wrong = Counter((answer.greedy, atom.answer) for atom, answer in pairs if not answer.probability)
        inexact = [(reply, expected) for reply, expected in wrong if starts_with_answer(reply, Atom("", expected))]
        if (count := sum(wrong[pair] for pair in inexact)) > len(pairs) - wrong.total():
            self._has_checked_replies = True
            reply, expected = inexact[0]
            logger.warning(
                f"Judge: {count:,} replies such as {reply!r} score 0, because the {EXACT_RULE} rule accepts only "
                f"{expected!r}. To count them, use --answer-rule whole-answer."
            )

    def read_spot_check(self, directory: Path) -> list[float]:
        """Return the log differences between this judge and its reference, on the atoms that both scored."""
        return _read_spot_checks(directory).get(self.cache_key, [])

    def _score_into_cache(
        self, judge: Judge, unordered: Iterable[_Pass], cache: AnswerCache, progress: ImageProgress
    ) -> None:
        def estimate_length(each: _Pass) -> int:
            return sum(len(atom.question) + TEMPLATE_CHARACTERS for atom in each.item.atoms)

        # Longest first: similar lengths need the least padding, and a batch that won't fit fails at the start.
        passes = sorted(unordered, key=estimate_length, reverse=True)
        first_passes = {each.checksum: each for each in reversed(passes)}

        def load_request(each: _Pass) -> JudgeRequest:
            is_first = each is first_passes[each.checksum]  # Two threads must not write one preview.
            item = each.item if is_first else each.item._replace(preview_directory=None)
            return self.buffer.load_request(item, each.checksum)

        judge.on_progress = progress.set_batch_progress
        requests = load_ahead(load_request, passes) if judge.allows_worker_threads else map(load_request, passes)
        for completed in judge.score_as_completed(requests):
            answers_by_key: dict[str, list[Answer]] = {}
            for index, answers in completed.items():
                item, _, atoms_by_key = passes[index]
                by_atom = dict(zip(item.atoms, validate_finite(answers, item.path), strict=True))
                answers_by_key |= {key: [by_atom[atom] for atom in atoms] for key, atoms in atoms_by_key.items()}
            cache.add_answers(answers_by_key)  # One write per batch: each one yields the GIL to the worker threads.
            progress.add_completed(len(completed))

    def _hash_item(self, item: ImageQuestions, checksum: str) -> str:
        questions = [(format_question(atom), atom.answer) for atom in item.atoms]
        return hash_json([self.cache_key, checksum, questions, *([item.transform.name] if item.transform else [])])

    def _list_unscored_items(self, directory: Path, items: Sequence[ImageQuestions]) -> list[ImageQuestions]:
        if not list_cache_files(directory):  # This avoids hashing every image.
            return list(items)
        cached = AnswerCache(directory).answers
        paths = [item.path for item in items if item.path.exists()]
        checksums = dict(zip(paths, hash_each_file(paths), strict=True))
        return [item for item in items if self._hash_item(item, checksums.get(item.path, "")) not in cached]

    def _record_spot_check(self, judge: Judge, directory: Path, passes: Iterable[_Pass], cache: AnswerCache) -> None:
        """Store the judge's spot check, once per process. Its result never stops a run."""

        def load_image(each: _Pass) -> Image.Image:
            return self.buffer.load_request(each.item, each.checksum).image

        spot_checks = _read_spot_checks(directory)
        if self._has_run_spot_check or self.cache_key in spot_checks or self.rank:
            return
        self._has_run_spot_check = True
        scored_atoms = []
        for each in passes:
            key, atoms = next(iter(each.atoms_by_key.items()))
            scored_atoms.append(ScoredAtom(partial(load_image, each), atoms[-1], cache.answers[key][-1]))
        if differences := judge.run_spot_check(scored_atoms):
            write_json(directory / SPOT_CHECK_FILE, spot_checks | {self.cache_key: differences})


def _read_spot_checks(directory: Path) -> dict[str, list[float]]:
    path = directory / SPOT_CHECK_FILE
    return read_json(path) if path.exists() else {}
