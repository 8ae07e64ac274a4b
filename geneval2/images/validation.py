"""Validating matched images: they are complete, come from one model and setting, and no other file contradicts them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path, PurePath

from aurora.common.errors import InputError, format_list
from aurora.common.image_io.directories import ImageDirectory, read_ascii_prefix
from aurora.common.image_io.entries import Columns, ImageEntry, is_setting_name, normalize_fields
from aurora.common.image_io.headers import ImageHeader
from aurora.common.image_io.manifests import read_rows
from aurora.common.tables import TABLE_SUFFIXES, Row
from geneval2.images.loading import find_unreadable_images
from geneval2.images.missing import MISSING_IMAGE
from geneval2.images.numbering import SETTING_PATTERN, mask_numbers, parse_numbers, strip_suffix
from geneval2.prompts.matching import PromptMatcher, strip_to_alphanumeric

Matches = list[tuple[Path, int]]  # Images, each with its prompt's index in the whole prompt file.
Records = Sequence[Sequence[Mapping[str, str]]]  # The fields of each image, indexed as [prompt][sample].

PATH_FIELD = "file path"  # No column has this name, because `normalize_column_name` replaces spaces.
TEXT_SUFFIXES = (".txt", ".yaml", ".yml", ".toml")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
# These may differ between prompts, as an aspect ratio does, but not between the images of one prompt.
_PER_PROMPT_SETTINGS = ("size", "resolution", "width", "height", "temperature", "eta", "strength", "scale", "version")
_SAMPLE_FIELD = re.compile(r"(seed|sample|sample_id|sample_name|date|time|timestamp|_at)$|^date")
_PROMPT_FILE_NAME = re.compile("meta|prompt|caption|map", re.IGNORECASE)
_METADATA_HINT = "Convert it to a metadata.csv with the columns file_name and prompt, or move it elsewhere."


def validate_completeness(images: Mapping[str, list[Path]], source: Path, placeholders: Collection[Path]) -> None:
    """Reject images that are missing, unreadable, used twice, or not as many as most prompts have.

    `images` is keyed by prompt text. One of `placeholders` may be used for several refused prompts.
    """
    counts = Counter(len(paths) for paths in images.values() if paths)
    expected_count = counts.most_common(1)[0][0] if counts else 1
    use_counts = Counter(path for paths in images.values() for path in paths if path != MISSING_IMAGE)
    read_errors = find_unreadable_images(list(use_counts))
    errors = []
    for text, paths in images.items():
        lines = [f"{path}: {read_errors[path]}" for path in paths if path in read_errors]
        if not paths:
            lines.append(f"no image for {text!r}")
        elif len(paths) != expected_count:
            lines.append(f"{len(paths)} images, not {expected_count}, for {text!r}")
        repeated = [path for path in paths if use_counts[path] > 1 and path not in placeholders]
        lines += [f"{path} is given {use_counts[path]} times, here for {text!r}" for path in repeated]
        if lines:
            errors.append("\n  ".join(lines))
    if errors:
        details = format_list(errors, max_item_count=len(errors))
        raise InputError(f"{source} lacks usable images for {len(errors)} of {len(images)} prompts:{details}")
    # A few links to one file are normal, because the Hub's cache stores identical files once.
    [(target, link_count)] = Counter(path.resolve() for path in use_counts).most_common(1)
    if link_count > max(1, len(use_counts) / 2):
        raise InputError(
            f"{link_count} of the {len(use_counts)} images in {source} are links to one file, {target}. "
            "Each prompt needs a separate image."
        )


def _find_embedded_indices(header: ImageHeader, prompts: PromptMatcher) -> set[int]:
    """Return the indices of the prompts whose text or declared rewrite equals a header field of any name."""
    return {index for _, value in header.fields if (index := prompts.find_by_text(value)) is not None}


def add_embedded_record(entry: ImageEntry, header: ImageHeader, prompts: PromptMatcher, columns: Columns) -> ImageEntry:
    """Add the header's fields, and its prompt if it has exactly one and no caption gives one."""
    indices = _find_embedded_indices(header, prompts)
    has_prompt = any(prompts.find_by_text(caption) is not None for caption in entry.captions)
    captions = [prompts.texts[index] for index in indices] if len(indices) == 1 and not has_prompt else []
    record = Row(entry.location, dict(header.fields))
    return entry._replace(
        captions=entry.captions + captions,
        is_rewritten=entry.is_rewritten or (bool(indices) and columns.has_rewrite(record)),
        fields=normalize_fields(header.fields) | dict(entry.fields),
    )


def validate_embedded_prompts(matches: Matches, headers: Mapping[Path, ImageHeader], prompts: PromptMatcher) -> None:
    """Reject an image whose file embeds another prompt than the matched one, alone or within a longer text."""
    conflicts = []
    for path, index in matches:
        expected = prompts.texts[index]
        embedded = _find_embedded_indices(headers[path], prompts)
        if not embedded:
            for quoted in chain(*map(prompts.find_all_in_text, headers[path].prompts)):
                # A rewrite may quote only a part of its prompt, and that part may be a shorter prompt.
                is_substring = strip_to_alphanumeric(prompts.texts[quoted]) in strip_to_alphanumeric(expected)
                embedded.add(index if is_substring else quoted)
        if embedded and index not in embedded:
            conflicts.append(f"{path} embeds {prompts.texts[min(embedded)]!r}, but is matched to {expected!r}")
    if conflicts:
        raise InputError(
            f"The metadata of {len(conflicts)} images names another prompt than their file names, captions or table. "
            f"Correct those, or declare the embedded texts with --rewrites:{format_list(conflicts, 5)}"
        )


def has_embedded_rewrites(matches: Matches, headers: Mapping[Path, ImageHeader], prompts: PromptMatcher) -> bool:
    """Return whether a file embeds a longer text instead of its prompt.

    A text that the images of several prompts share is a template or a list of prompts, and is ignored.
    """
    indices_by_text = defaultdict(set)
    for path, index in matches:
        if not _find_embedded_indices(headers[path], prompts):
            for text in headers[path].prompts:
                indices_by_text[text].add(index)
    unshared = [(text, min(indices)) for text, indices in indices_by_text.items() if len(indices) == 1]
    return any(len(text.split()) > len(prompts.texts[index].split()) for text, index in unshared)


def validate_path_settings(samples: Iterable[Sequence[PurePath]], source: Path) -> None:
    """Reject paths, indexed as [prompt][sample], that give every prompt several settings, such as cfg3 and cfg4."""
    varying = []
    for paths in samples:
        settings = [{match[0] for match in SETTING_PATTERN.finditer(path.as_posix())} for path in paths]
        varying.append(set.union(*settings) - set.intersection(*settings))
    # A counter after a setting word, as in sd_0041.png, differs from prompt to prompt.
    if varying and (differing := sorted(set.intersection(*varying))):
        raise InputError(
            f"The images in {source} differ in a setting, so they don't look like seeds of one model. Give one of "
            f"these sets alone, or choose its images with --image-pattern:{format_list(differing)}"
        )


def validate_field_settings(samples: Sequence[Sequence[ImageEntry]], source: Path, compares_paths: bool) -> None:
    """Reject entries, indexed as [prompt][sample], whose fields show several models or settings."""
    records = [[_create_record(entry, compares_paths) for entry in entries] for entries in samples]
    for name in dict.fromkeys(name for prompt in records for record in prompt for name in record):
        if values := _find_setting_values(name, records):
            is_known = is_setting_name(name) or name in _PER_PROMPT_SETTINGS
            hint = "" if is_known else " If they are samples of one model, replace these values with 0, 1 and so on."
            raise InputError(
                f"The images in {source} differ in {name!r}, so they don't look like seeds of one model. Give one of "
                f"these sets alone or, to average them, give each to --images.{hint} The values are:"
                f"{format_list(list(map(repr, sorted(values))), 5)}"
            )


def _create_record(entry: ImageEntry, compares_paths: bool) -> Mapping[str, str]:
    if not compares_paths or entry.data_file:
        return entry.fields
    # Numbers and single letters, as in 7_a.png, enumerate prompts and samples.
    path = re.sub(r"(?<![a-z#])[a-z](?![a-z#])", "#", mask_numbers(strip_suffix(entry.image)))
    return {**entry.fields, PATH_FIELD: path}


def _find_setting_values(name: str, records: Records) -> Collection[str]:
    """Return the values of the field `name` if they partition the images like a setting, and otherwise nothing."""
    values_by_prompt = [{record.get(name, "") for record in prompt} for prompt in records]
    repeated = set.intersection(*values_by_prompt)  # The values that every prompt has.
    if is_setting_name(name):
        values = set.union(*values_by_prompt) - {""}
        if 1 < len(values) <= max(2, len(records) // 2):  # With more values, as in a loop's `step`, it is a counter.
            return values
    if len(repeated) < 2:
        return ()
    if is_setting_name(name) or name in _PER_PROMPT_SETTINGS:
        return repeated
    # A field of any other name that repeats the whole benchmark is a setting too, unless it only enumerates samples.
    is_sample_field = _SAMPLE_FIELD.search(name) or _is_counter(repeated) or _is_determined_by_seed(name, records)
    return () if is_sample_field or len(records) < 2 else repeated


def _is_counter(values: Collection[str]) -> bool:
    """Return whether the values differ only in one integer that counts from 0 or 1, as "0.png" and "1.png" do."""
    if len(set(map(mask_numbers, values))) > 1 or any(map(SETTING_PATTERN.search, values)):
        return False
    varying = [sorted(column) for column in zip(*map(parse_numbers, values), strict=True) if len(set(column)) > 1]
    return any(varying == [list(range(start, start + len(values)))] for start in (0, 1))


def _is_determined_by_seed(name: str, records: Records) -> bool:
    """Return whether all prompts use the same recorded seeds, and each seed has one value of the field `name`."""
    values_by_seed = defaultdict(set)
    for record in chain(*records):
        seed = tuple(value for key, value in sorted(record.items()) if key.endswith("seed"))
        values_by_seed[seed].add(record.get(name, ""))
    return len(values_by_seed) <= max(map(len, records)) and all(len(values) == 1 for values in values_by_seed.values())


def validate_unread_tables(directory: ImageDirectory, prompts: PromptMatcher) -> None:
    """Reject an unreadable table that may give the images' prompts, because their numbers must not override it."""
    for path, error in directory.table_errors.items():
        if len(prompts.find_all_in_text(read_ascii_prefix(path))) > 1:
            raise InputError(f"{error} It quotes several prompts, so it may describe the images. Fix or remove it.")
    for path in directory.other_files:
        if path.suffix.lower() in SPREADSHEET_SUFFIXES and _PROMPT_FILE_NAME.search(path.stem):
            raise InputError(f"{path} may give the images' prompts, but spreadsheets aren't read. {_METADATA_HINT}")


def validate_promptless_metadata(directory: ImageDirectory, columns: Columns) -> None:
    """Reject a metadata table that gives no image a prompt, if a column's name suggests that it should."""
    for path in directory.metadata_tables:
        for name in read_rows(path, columns)[0].cells:
            if re.search(r"prompt|caption|text|descr|index|idx|(^|_)id$", name):
                raise InputError(
                    f"The column {name!r} of {path} holds none of the prompts' texts. Add them in a column called "
                    "prompt or, to match by the numbers in the names, move the file elsewhere."
                )


def validate_prompt_lists(directory: ImageDirectory, prompts: PromptMatcher, prompt_count: int) -> None:
    """Reject a list of at least `prompt_count` prompts that reorders or renumbers them, or names image files."""
    image_ancestors = {parent for image in directory.images for parent in image.parents}
    for path, name in _list_text_files(directory):
        if path.parent not in image_ancestors and not _PROMPT_FILE_NAME.search(name):
            continue  # It may be a log or a result, in order of completion.
        text = read_ascii_prefix(path)
        indices = prompts.find_all_in_text(text)
        if len(indices) < max(2, prompt_count):
            continue
        names_images = path.suffix.lower() in TEXT_SUFFIXES and any(image.name in text for image in directory.images)
        if indices != sorted(indices) or names_images or _is_renumbered(text, prompts):
            raise InputError(
                f"{path} lists the prompts with a different order, numbering or file names, so the images' numbers may "
                f"refer to it and not to the prompt file. {_METADATA_HINT}"
            )


def validate_single_prompt_files(directory: ImageDirectory, prompts: PromptMatcher, prompt_count: int) -> None:
    """Reject a set of files, such as captions/7.txt, that hold one prompt each and number the prompts differently."""
    numbered = {}
    for path, name in _list_text_files(directory):
        numbers = set(parse_numbers(name))
        if numbers and len(indices := prompts.find_all_in_text(read_ascii_prefix(path))) == 1:
            numbered[path] = (indices[0], numbers)
    if len({index for index, _ in numbered.values()}) < max(2, prompt_count):
        return
    for path, (index, numbers) in numbered.items():
        if numbers.isdisjoint([index, index + 1]):
            raise InputError(
                f"{path} holds {prompts.texts[index]!r}, which has another number in the prompt file, so the images' "
                "numbers may not refer to that file. Add a metadata.csv with the columns file_name and prompt."
            )


def _list_text_files(directory: ImageDirectory) -> list[tuple[Path, str]]:
    """Return each table or text file under the directory, with its relative path."""
    return [
        (path, path.relative_to(directory.root).as_posix())
        for path in directory.other_files
        if path.is_relative_to(directory.root) and path.suffix.lower() in TABLE_SUFFIXES + TEXT_SUFFIXES
    ]


def _is_renumbered(text: str, prompts: PromptMatcher) -> bool:
    """Return whether the lines that quote prompts are numbered from 0 or 1, but not in line order."""
    lines = [line for line in text.splitlines() if prompts.find_all_in_text(line)]
    numbers = [map(int, re.findall(r"\d{1,9}", line)) for line in lines]
    line_orders = [list(range(start, start + len(lines))) for start in (0, 1)]
    columns = map(list, zip(*numbers, strict=False))
    return any(sorted(column) in line_orders and column not in line_orders for column in columns)
