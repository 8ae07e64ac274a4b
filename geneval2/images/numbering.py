"""Matching images to prompts by a number in their paths: 7.png is the image for line 7 of the whole prompt file.

The number's position is either inferred, or given by --image-pattern, as in 'p{index}_s{sample}.png'.
"""

import logging
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path, PurePath

from aurora.common.errors import InputError, format_list
from geneval2.prompts.matching import strip_to_alphanumeric
from geneval2.prompts.subsets import PromptSubset

logger = logging.getLogger(__name__)

PromptIndices = dict[PurePath, int]  # The prompt index for each image's path relative to its directory.
# A number after one of these words distinguishes models or settings, whose images must not be averaged as seeds.
_SETTING_WORD = (
    r"(?<![a-z])(steps?|ckpt|checkpoint|epoch|iter|iteration|cfg|guidance|gs|scale|ema|lr|model|sd|res|size)[\W_]*"
)
_TRAILING_SETTING_WORD = re.compile(rf"{_SETTING_WORD}$", re.IGNORECASE)
# Matches 20steps, cfg3.5 or lr1e-4.
SETTING_PATTERN = re.compile(rf"\d+steps|{_SETTING_WORD}\d+(?:(?:\.|e-)\d+)*", re.IGNORECASE)
_PATTERN_FIELD = r"\{(index|sample|seed)(?::\w*)?\}"  # A format such as {index:05d} is allowed; any padding matches.
_PATTERN_EXAMPLE = "as in 'p{index}_s{sample}.png'"
_DIRECTORY_SUFFIX = ".directory"  # Appended to a directory's name, so that `stem` returns the whole name.


def mask_numbers(name: str) -> str:
    return re.sub(r"\d+", "#", name.lower())


def parse_numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def strip_suffix(name: PurePath) -> str:
    return name.with_suffix("").as_posix()


def validate_sample_names(names: Iterable[PurePath]) -> None:
    """Reject a differently named image in a prompt's directory, because every image there counts as a sample."""
    by_directory = defaultdict(list)
    for name in names:
        by_directory[name.parts[0]].append(name)
    if outliers := [str(name) for samples in by_directory.values() for name in _find_outliers(samples)]:
        raise InputError(f"These are named unlike the samples beside them. Move them elsewhere:{format_list(outliers)}")


def _find_outliers(names: Iterable[PurePath]) -> list[PurePath]:
    """Find names, such as a contact sheet's, that differ from the most common one in more than their numbers."""
    templates = {name: mask_numbers(name.stem) for name in names}
    most_common = dict(Counter(templates.values()).most_common(1))
    return [name for name, template in templates.items() if template not in most_common]


def match_pattern(names: Sequence[PurePath], pattern: str, directory: Path, prompt_count: int) -> PromptIndices:
    """Match the relative paths that fit `pattern` or, if none does, those that end with it."""
    for prefix in ("", "(?:.*/)"):
        greedy, lazy = (re.compile(prefix + _to_regex(pattern, star), re.IGNORECASE) for star in ("[^/]*", "[^/]*?"))
        if matches := {name: match for name in names if (match := greedy.fullmatch(name.as_posix()))}:
            break
    else:
        examples = format_list([name.as_posix() for name in names], 5)
        raise InputError(f"No image in {directory} fits --image-pattern {pattern!r}. It holds {len(names)}:{examples}")
    for name, match in matches.items():
        other = lazy.fullmatch(name.as_posix())
        if other and other["index"] != match["index"]:
            raise InputError(
                f"By --image-pattern {pattern!r}, the index of {name} could be {other['index']} or {match['index']}. "
                "Replace * with more of the name."
            )
    numbers = {name: tuple(map(int, match.groups())) for name, match in matches.items()}
    hint = ". If they are seeds, mark what differs with {sample} in --image-pattern"
    _validate_distinct_numbers(numbers, directory, hint)
    return _to_prompt_indices({name: int(match["index"]) for name, match in matches.items()}, directory, prompt_count)


def _to_regex(pattern: str, star: str) -> str:
    parts = re.split(_PATTERN_FIELD, pattern.replace("\\", "/").removeprefix("./"))
    literals = parts[::2]
    fields = parts[1::2]
    if fields.count("index") != 1 or any(re.search("[{}]", literal) for literal in literals):
        raise InputError(f"--image-pattern needs {{index}} once, and may have {{sample}} and *, {_PATTERN_EXAMPLE}.")
    if not all(literals[1:-1]):
        raise InputError(f"--image-pattern needs a separator between its numbers, {_PATTERN_EXAMPLE}.")
    parts[::2] = [star.join(map(re.escape, literal.split("*"))) for literal in literals]
    parts[1::2] = [rf"(?<!\d)({'?P<index>' * (field == 'index')}\d+)(?!\d)" for field in fields]
    return "".join(parts) + r"(?:\.[a-z]\w*)?"  # The pattern may omit the file's suffix.


def _validate_distinct_numbers(numbers: dict[PurePath, tuple[int, ...]], directory: Path, hint: str = "") -> None:
    names_by_numbers = defaultdict(list)
    for name, key in numbers.items():
        names_by_numbers[key].append(str(name))
    if duplicates := [" and ".join(names) for names in names_by_numbers.values() if len(names) > 1]:
        raise InputError(f"Images in {directory} share a number{hint}:{format_list(duplicates)}")


def _infer_base(numbers: Collection[int], prompt_count: int) -> int | None:
    """Return 0 or 1 for zero-based or one-based numbers, or None if they are ambiguous or out of range."""
    if min(numbers) == 0 and max(numbers) < prompt_count:
        return 0
    return 1 if min(numbers) > 0 and max(numbers) == prompt_count else None


def _to_prompt_indices(numbers: dict[PurePath, int], directory: Path, prompt_count: int) -> PromptIndices:
    distinct = set(numbers.values())
    base = _infer_base(distinct, prompt_count)
    if base is not None:
        return {name: number - base for name, number in numbers.items()}
    causes = "Possible causes:"
    if len(distinct) < prompt_count:
        causes = f"{causes} the first or last images are missing,"
    elif len(distinct) > prompt_count:
        causes = (
            f"That is {len(distinct) / prompt_count:.3g} images for each prompt. {causes} one counter numbers all "
            "samples, as in ComfyUI, in an order that the names don't show; or"
        )
    raise InputError(
        f"The images in {directory} are numbered {min(distinct)} to {max(distinct)}, but {prompt_count} prompts need "
        f"0 to {prompt_count - 1} or 1 to {prompt_count}. {causes} the numbers are seeds or a counter that started "
        "elsewhere, or they refer to another prompt file. To state the prompts, add a metadata.csv with the columns "
        "file_name and prompt, or give a JSON map."
    )


def infer_prompt_indices(names: Sequence[PurePath], directory: Path, subset: PromptSubset) -> PromptIndices:
    """Find the one number in `names` that fits the prompts. Images that are clearly not in the set are omitted."""
    numbered = [name for name in names if parse_numbers(strip_suffix(name))]
    if not numbered:
        raise InputError(
            f"{directory} has no images that are numbered, such as 0.png, or named for their prompts. "
            "For other names, add a metadata.csv with the columns file_name and prompt, or give a JSON map."
        )
    top_level = [name for name in numbered if len(name.parts) == 1]
    nested = [name for name in numbered if len(name.parts) > 1 and name.parts[0].isdecimal()]
    if top_level and nested:
        raise InputError(
            f"{directory} has both numbered images and numbered directories, such as {nested[0].parts[0]}. "
            "Keep one kind."
        )
    selected = nested or (top_level if len(top_level) >= min(2, len(subset.indices)) else numbered)
    is_geneval_layout = nested and all(name.parent.name.lower() == "samples" for name in nested)
    if len({mask_numbers(strip_suffix(name)) for name in selected}) == 1 and not is_geneval_layout:
        return _infer_from_columns(selected, directory, len(subset.all_prompts))
    return _infer_from_first_component(selected, directory, subset)


def _infer_from_first_component(names: Sequence[PurePath], directory: Path, subset: PromptSubset) -> PromptIndices:
    """Read the index from each path's first component only, because the paths have no common template."""
    roots = {name: name if len(name.parts) == 1 else PurePath(name.parts[0] + _DIRECTORY_SUFFIX) for name in names}
    distinct_roots = list(dict.fromkeys(roots.values()))
    outliers = _find_outliers(distinct_roots)
    outlier_names = [root.name.removesuffix(_DIRECTORY_SUFFIX) for root in outliers]
    outlier_error = InputError(
        f"Some names in {directory} are unlike the rest. Move them elsewhere, give one of its subdirectories, or "
        f"choose the images with --image-pattern:{format_list(outlier_names)}"
    )
    number_counts = {len(parse_numbers(root.stem)) for root in distinct_roots}
    lacks_columns = len(number_counts) > 1 or number_counts == {0}
    is_nested = any(len(name.parts) > 1 for name in names)
    if outliers and (lacks_columns or is_nested):
        raise outlier_error
    if lacks_columns:
        examples = {mask_numbers(strip_suffix(name)): str(name) for name in names}
        raise InputError(
            f"The names in {directory} are of several kinds. Give one of its subdirectories, or choose the images "
            f"with --image-pattern:{format_list(list(examples.values()), 5)}"
        )
    if is_nested:
        validate_sample_names(names)
    indices = _infer_from_columns(distinct_roots, directory, len(subset.all_prompts))
    # One stray file could complete a set whose numbers are off by one, and every image would get the wrong prompt.
    # So the names must follow one template, unless each name is a prefix of its prompt.
    if outliers and not all(
        _keep_letters(subset.all_prompts[index].text).startswith(_keep_letters(root.stem))
        for root, index in indices.items()
    ):
        raise outlier_error
    return {name: indices[root] for name, root in roots.items()}


def _keep_letters(text: str) -> str:
    return re.sub(r"\d", "", strip_to_alphanumeric(text))


def _infer_from_columns(names: Sequence[PurePath], directory: Path, prompt_count: int) -> PromptIndices:
    """Treat the names' numbers as a table. One column is the prompt index, and any others distinguish samples."""
    numbers = {name: parse_numbers(strip_suffix(name)) for name in names}
    _validate_distinct_numbers(numbers, directory)
    columns = list(zip(*numbers.values(), strict=True))
    varying = [position for position, column in enumerate(columns) if len(set(column)) > 1] or [len(columns) - 1]
    if len(varying) == 1:
        return _to_prompt_indices(dict(zip(names, columns[varying[0]], strict=True)), directory, prompt_count)
    index_position = _choose_index_column(columns, varying, names[0], directory, prompt_count)
    index_column = columns[index_position]
    indices = _to_prompt_indices(dict(zip(names, index_column, strict=True)), directory, prompt_count)
    flag = _format_pattern_flag(names[0], index_position, varying)
    prefixes = re.split(r"\d+", strip_suffix(names[0]))
    for position in varying:
        varies_within_prompt = len(set(zip(index_column, columns[position], strict=True))) > len(set(index_column))
        if varies_within_prompt and (setting := _TRAILING_SETTING_WORD.search(prefixes[position])):
            raise InputError(
                f"The images in {directory} differ in {setting[1]!r}, so they don't look like seeds of one model. "
                f"To average them all, give {flag}. To score one set, replace {{sample}} with its number."
            )
    logger.info("Reading the names in %s as %s.", directory, flag)
    return indices


def _choose_index_column(
    columns: Sequence[Sequence[int]], varying: Sequence[int], example: PurePath, directory: Path, prompt_count: int
) -> int:
    """Return the position of the prompt index among the `varying` columns. It must be unambiguous."""
    values = {position: set(columns[position]) for position in varying}
    # A contiguous range of `prompt_count` numbers could be the index, wherever it starts.
    contiguous = [
        position
        for position, numbers in values.items()
        if len(numbers) == prompt_count == max(numbers) - min(numbers) + 1
    ]
    orderings = {tuple(number - min(values[position]) for number in columns[position]) for position in contiguous}
    in_range = [position for position in varying if _infer_base(values[position], prompt_count) is not None]
    complete = [position for position in contiguous if position in in_range]
    if complete and len(orderings) == 1:
        return complete[0]
    # In a set with gaps, the index must be in range, and either have the most values or name a numbered directory.
    max_count = max(map(len, values.values()))
    largest = [position for position in in_range if len(values[position]) == max_count]
    is_tied = len(columns[0]) > max_count and sum(len(numbers) == max_count for numbers in values.values()) > 1
    if not contiguous and len(largest) == 1 and not is_tied:
        return largest[0]
    if not contiguous and in_range == [0] and example.parts[0].isdecimal():
        return 0
    choices = [
        f"{_format_pattern_flag(example, position, varying)}, whose index runs from {min(numbers)} to {max(numbers)}"
        for position, numbers in values.items()
    ]
    raise InputError(
        f"Can't tell which number in {directory / example} is the prompt's index. {prompt_count} prompts need 0 to "
        f"{prompt_count - 1} or 1 to {prompt_count}. Give one of these flags:{format_list(choices)}"
    )


def _format_pattern_flag(example: PurePath, index_position: int, varying: Collection[int]) -> str:
    """Return the --image-pattern flag that reads the number at `index_position` of `example` as the index."""
    parts = re.split(r"(\d+)", strip_suffix(example))
    for position in varying:
        parts[2 * position + 1] = "{index}" if position == index_position else "{sample}"
    suffix = "/*" if example.suffix == _DIRECTORY_SUFFIX else example.suffix
    return f"--image-pattern {shlex.quote(''.join(parts) + suffix)}"
