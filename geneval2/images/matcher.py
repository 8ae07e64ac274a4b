"""Deciding which prompt each supplied file shows. Captions, tables, embedded prompts and IDs precede file numbers."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path, PurePath

from aurora.common.errors import InputError, format_list
from aurora.common.image_io.archives import unpack_rows
from aurora.common.image_io.collection import open_image_collection
from aurora.common.image_io.directories import ImageDirectory
from aurora.common.image_io.entries import Columns, ImageEntry, get_image_path, has_captions
from aurora.common.image_io.file_discovery import log_unused_files
from aurora.common.image_io.headers import ImageHeader, read_entry_headers
from geneval2.images import validation
from geneval2.images.identifiers import ID_FIELD, IdMatcher, IdMatches, IdNaming, has_id, select_model_images
from geneval2.images.numbering import infer_prompt_indices, mask_numbers, match_pattern, validate_sample_names
from geneval2.images.validation import Matches
from geneval2.prompts.matching import PromptMatcher
from geneval2.prompts.subsets import PromptSubset

logger = logging.getLogger(__name__)

_SHARD_HASH = re.compile("[0-9a-f]{16,}")  # As in train-00000-of-00002-5f3a9c0e1b7d4a26.parquet.


class ImageMatcher:
    def __init__(
        self,
        source: Path,
        subset: PromptSubset,
        pattern: str | None,
        rewrites: Mapping[str, str] | None,
        naming: IdNaming | None,
    ) -> None:
        self.source = source
        self.subset = subset
        self.pattern = pattern
        self.naming = naming
        self.id_matches: IdMatches | None = None
        self.prompts = PromptMatcher([prompt.text for prompt in subset.all_prompts], rewrites)
        self.columns = Columns(is_expected=lambda text: self.prompts.find_by_text(text) is not None)
        self.has_rewrites = False
        self.headers: dict[Path, ImageHeader] = {}
        self.refusal_ambiguity: str | None = None  # Why a prompt without an image may not have been refused.

    def match_images(self) -> Matches:
        prompt_count = len(self.subset.indices)
        collection = open_image_collection(self.source, self.columns, lambda _, loose: len(loose) >= prompt_count)
        entries = collection.entries + unpack_rows(collection.shards, self.columns)
        if self.naming:
            entries = self._exclude_unselected(
                entries, None if collection.shards else collection.directory, self.naming
            )
        self.headers = read_entry_headers(entries)
        entries = [
            validation.add_embedded_record(entry, self.headers[entry.path], self.prompts, self.columns)
            if entry.path
            else entry
            for entry in entries
        ]
        if collection.directory and not collection.shards:
            matches = self._match_directory(collection.directory, entries)
            self._report_unmatched(collection.directory, matches)
        else:
            self._validate_data_files(entries, collection.root)
            matches = self._match_rows(entries)
        validation.validate_embedded_prompts(matches, self.headers, self.prompts)
        self.has_rewrites |= validation.has_embedded_rewrites(matches, self.headers, self.prompts)
        if not self.pattern:
            validation.validate_path_settings(self._group_by_prompt(matches), self.source)
        entries_by_path = {entry.path: entry for entry in entries}
        samples = self._group_by_prompt((entries_by_path[path], index) for path, index in matches)
        validation.validate_field_settings(samples, self.source, compares_paths=not self.pattern)
        return matches

    def _exclude_unselected(
        self, entries: list[ImageEntry], directory: ImageDirectory | None, naming: IdNaming
    ) -> list[ImageEntry]:
        """Remove other models' images, and those of unscored IDs, from `directory.images` and from `entries`."""
        excluded = {entry.path for entry in entries if entry.path and has_id(entry.path, naming.ignored_ids)}
        if naming.model:
            if not directory:
                raise InputError(f"--image-model has no effect with {self.source}, which lists its images.")
            excluded |= set(directory.images) - set(select_model_images(directory.images, directory.root, naming.model))
        if directory:
            directory.images = [path for path in directory.images if path not in excluded]
        return [entry for entry in entries if entry.path not in excluded]

    def _report_unmatched(self, directory: ImageDirectory, matches: Matches) -> None:
        matched = {path for path, _ in matches}
        unmatched = [path for path in directory.images if path not in matched]
        log_unused_files(unmatched, "they match no prompt")
        templates = {mask_numbers(path.stem) for path in matched}
        is_inferred = not (self.pattern or self.id_matches)
        if is_inferred and (similar := [path for path in unmatched if mask_numbers(path.stem) in templates]):
            self.refusal_ambiguity = f"{similar[0]} is named like the other images, but is matched to no prompt."

    def _match_rows(self, entries: Sequence[ImageEntry]) -> Matches:
        if not has_captions(entries):
            raise InputError(f"{self.source} gives no image a prompt. A table needs rows, and a column called prompt.")
        if self.pattern:
            logger.warning("--image-pattern is not used for %s, which gives each image's prompt.", self.source)
        matches = self._match_captions(entries)
        self._validate_unmatched_captions(entries, matches)
        return matches

    def _match_directory(self, directory: ImageDirectory, entries: Sequence[ImageEntry]) -> Matches:
        names: dict[Path, PurePath] = {path: path.relative_to(directory.root) for path in directory.images}
        by_caption = self._match_captions(entries)
        captioned = {get_image_path(entry) for entry in entries if entry.captions}
        by_name = [
            (path, index)
            for path, name in names.items()
            if path not in captioned and (index := self.prompts.find_by_file_name(name)) is not None
        ]
        by_text = by_caption + by_name
        if self.naming and (matches := self._match_ids(directory.root, names, by_caption, by_name)):
            return matches
        if not captioned and self._find_missing(by_name):
            validation.validate_promptless_metadata(directory, self.columns)
            validation.validate_single_prompt_files(directory, self.prompts, len(self.subset.indices))
        if self.pattern:
            indices = match_pattern(list(names.values()), self.pattern, self.source, len(self.prompts.texts))
            by_number = {path: indices[name] for path, name in names.items() if name in indices}
            if conflicts := self._find_conflicts(by_number, by_caption, by_name):
                raise InputError(
                    f"--image-pattern disagrees with the captions, metadata or file names in {self.source}. Omit the "
                    f"flag, or correct them. According to them:{format_list(conflicts, 5)}"
                )
            if len(captioned) > len(by_caption):
                logger.warning("%s has captions that are not prompts. --image-pattern overrides them.", self.source)
            if self._find_missing(by_text):
                self._validate_other_files(directory)
            return list(by_number.items())
        self._validate_unmatched_captions(entries, by_text)
        if self._find_missing(by_text) and (numbered := self._match_numbers(directory, names, by_caption, by_name)):
            return numbered
        self._validate_single_set(directory, names, by_text)
        return by_text

    def _match_ids(self, root: Path, names: dict[Path, PurePath], by_caption: Matches, by_name: Matches) -> Matches:
        """Match by the benchmark's IDs in `names`. Return no matches if they hold none."""
        matcher = IdMatcher(root, list(names.values()), self.subset)
        if not self.pattern:
            self.id_matches = matcher.match_names(has_captions=bool(by_caption or by_name))
        elif ID_FIELD in self.pattern:
            self.id_matches = matcher.match_pattern(self.pattern)
        if not self.id_matches:
            return []
        indices = self.id_matches.indices
        by_id = {path: indices[name] for path, name in names.items() if name in indices}
        if conflicts := self._find_conflicts(by_id, by_caption, by_name):
            raise InputError(
                f"The IDs in the names in {self.source} disagree with the captions or metadata. Correct them, or give "
                f"the table itself to --images. According to the captions:{format_list(conflicts, 5)}"
            )
        return list(by_id.items())

    def _match_numbers(
        self, directory: ImageDirectory, names: dict[Path, PurePath], by_caption: Matches, by_name: Matches
    ) -> Matches | None:
        """Match by the numbers in `names`. Return None if they contradict the images that are matched by text."""
        by_text = by_caption + by_name
        try:
            indices = infer_prompt_indices(list(names.values()), self.source, self.subset)
        except InputError:
            if by_text:
                return None
            validation.validate_unread_tables(directory, self.prompts)
            raise
        by_number = {path: indices[name] for path, name in names.items() if name in indices}
        if self._find_conflicts(by_number, by_caption, by_name) or any(path not in by_number for path, _ in by_text):
            return None
        self._validate_other_files(directory)
        if not by_text and max(indices.values()) == len(set(indices.values())) - 1:
            self.refusal_ambiguity = (
                "the numbers in the file names have no gap, so they may be a counter that skipped refused prompts, or "
                "the generation may be unfinished. If each number is its prompt's line, give --image-pattern."
            )
        return list(by_number.items())

    def _find_conflicts(self, by_number: dict[Path, int], by_caption: Matches, by_name: Matches) -> list[str]:
        """List the images whose number and whose caption or name identify different prompts."""
        conflicts = [(path, index) for path, index in by_caption if by_number.get(path, index) != index]
        conflicts += [
            (path, index) for path, index in by_name if not self.prompts.is_prefix_of(index, by_number.get(path, index))
        ]
        texts = self.prompts.texts
        return [f"{path} is for {texts[index]!r}, not {texts[by_number[path]]!r}" for path, index in conflicts]

    def _match_captions(self, entries: Sequence[ImageEntry]) -> Matches:
        if errors := list(dict.fromkeys(entry.error for entry in entries if entry.error)):
            raise InputError(f"Can't read the captions in {self.source}:{format_list(errors)}")
        matches: Matches = []
        for entry in entries:
            for index in dict.fromkeys(map(self.prompts.find_by_text, entry.captions)):
                if index is not None:
                    matches.append((get_image_path(entry), index))
                    self.has_rewrites |= entry.is_rewritten
        return matches

    def _group_by_prompt[T](self, items: Iterable[tuple[T, int]]) -> list[list[T]]:
        """Group items by prompt index, for each selected prompt that has any."""
        groups = defaultdict(list)
        for item, index in items:
            groups[index].append(item)
        return [groups[index] for index in self.subset.indices if index in groups]

    def _find_missing(self, matches: Matches) -> list[str]:
        """Return the selected prompts that have no image in `matches`."""
        matched = {index for _, index in matches}
        return [self.prompts.texts[index] for index in self.subset.indices if index not in matched]

    def _validate_unmatched_captions(self, entries: Sequence[ImageEntry], matches: Matches) -> None:
        """Reject captions that are not prompts, but only if some selected prompt has no image."""
        matched = {path for path, _ in matches}
        unmatched = [entry for entry in entries if entry.captions and get_image_path(entry) not in matched]
        missing = self._find_missing(matches)
        if not (unmatched and missing):
            log_unused_files([entry.image for entry in unmatched], "their texts are not prompts")
            return
        text = unmatched[0].captions[0]
        [nearest] = get_close_matches(text, missing, n=1, cutoff=0)
        hint = " To match by the numbers in the names instead, give --image-pattern." if self.source.is_dir() else ""
        raise InputError(
            f"{len(unmatched)} texts in {self.source} are not prompts, such as {text!r} ({unmatched[0].location}). The "
            f"nearest prompt without an image is {nearest!r}. They must be the benchmark's exact text, or rewrites "
            f"that you declare with --rewrites.{hint}"
        )

    def _validate_single_set(self, directory: ImageDirectory, names: dict[Path, PurePath], matches: Matches) -> None:
        """Reject images of several models, or non-samples, because a prompt's images are averaged as seeds."""
        if any(path.parent == directory.root for path in directory.metadata_tables):
            return  # A top-level table declares them to be one set.
        matched = {path for path, _ in matches}
        top_level = [path for path in names if path.parent == directory.root]
        if len(top_level) >= max(2, len(self.subset.indices)) and matched.isdisjoint(top_level):
            raise InputError(f"{self.source} has both top-level images and a set in its subdirectories. Keep one kind.")
        samples = defaultdict(list)
        indices_by_subdirectory = defaultdict(set)
        for path, index in matches:
            if path in names and len(names[path].parts) > 1:
                samples[index].append(names[path])
                indices_by_subdirectory[names[path].parts[0]].add(index)
        for prompt_names in samples.values():
            self._validate_parents({name.parent.as_posix() for name in prompt_names})
        validate_sample_names(
            name for group in samples.values() for name in group if len(indices_by_subdirectory[name.parts[0]]) == 1
        )

    def _validate_data_files(self, entries: Sequence[ImageEntry], root: Path) -> None:
        """Require that Parquet files with the same prompt are seeds or shards of one set."""
        samples = self._group_by_prompt(
            (entry.data_file.relative_to(root), index)
            for entry in entries
            for index in map(self.prompts.find_by_text, entry.captions)
            if entry.data_file and index is not None
        )
        validation.validate_path_settings(samples, self.source)
        for names in samples:
            self._validate_parents({_SHARD_HASH.sub("", name.as_posix()) for name in names})

    def _validate_parents(self, parents: Collection[str]) -> None:
        """Require that the directories or data files with one prompt's images differ only in their numbers."""
        if len(set(map(mask_numbers, parents))) > 1:
            raise InputError(
                f"{self.source} has several sets of images, which don't look like seeds of one model. Give one of "
                f"them or, to average them, give each to --images:{format_list(sorted(parents))}"
            )

    def _validate_other_files(self, directory: ImageDirectory) -> None:
        validation.validate_unread_tables(directory, self.prompts)
        validation.validate_prompt_lists(directory, self.prompts, len(self.subset.indices))
