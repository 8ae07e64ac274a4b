"""Matching images to prompts by the benchmark's IDs in their paths, as in anime/MODEL/158.webp or vrd16_0.png.

An ID may be a bare number, like a prompt's index. Names that could be either need --image-pattern.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

from aurora.common.errors import InputError, format_list
from geneval2.images.numbering import infer_prompt_indices, mask_numbers, strip_suffix
from geneval2.prompts.subsets import PromptSubset

ID_FIELD = "{id}"
_WORD = r"[^\W_]+"
_SAMPLE_DIRECTORY = re.compile(r"(seed|sample|run|image|img|s)?[\W_]*\d+", re.IGNORECASE)


class IdNaming(NamedTuple):
    """Enables matching by ID."""

    model: str | None = None  # The value of --image-model.
    ignored_ids: Collection[str] = ()  # Official IDs that are not scored, so their files are expected but unused.


class IdMatches(NamedTuple):
    indices: dict[PurePath, int]  # The prompt index for each relative path.
    has_official_names: bool  # Whether each file's stem is exactly its ID.
    model: str | None = None  # The model's directory in the layout CATEGORY/MODEL/ID.


class _ParsedName(NamedTuple):
    identifier: str  # The first word of the path component that is read as the ID.
    prompt_index: int | None  # None if no prompt has that ID and category.
    model: str  # The directories that name neither the category, the ID nor a sample.
    template: str  # The rest of the path, which must be the same for all images of one prompt.


def has_id(path: PurePath, ids: Collection[str]) -> bool:
    """Return whether the name of the file, or of its directory, starts with one of `ids`."""
    return any(re.split(r"[\W_]", part)[0] in ids for part in path.parts[-2:])


def select_model_images(paths: Sequence[Path], root: Path, model: str) -> list[Path]:
    """Return the paths under a directory called `model`."""
    directories = {path: path.relative_to(root).parent for path in paths}
    selected = [path for path, directory in directories.items() if model in (root.name, *directory.parts)]
    if not selected:
        names = sorted({directory.name for directory in directories.values()} - {""})
        raise InputError(f"--image-model {model!r} names no directory of images in {root}. It has:{format_list(names)}")
    return selected


class IdMatcher:
    """Matches the relative paths `names` of the images under `root`."""

    def __init__(self, root: Path, names: Sequence[PurePath], subset: PromptSubset) -> None:
        self.root = root
        self.names = names
        self.subset = subset
        self.indices = {
            ((prompt.category or "").casefold(), prompt.id.casefold()): index
            for index, prompt in enumerate(subset.all_prompts)
            if prompt.id
        }
        self.ids = {identifier for _, identifier in self.indices}
        self.categories = {category for category, _ in self.indices} - {""}
        self.category_regex = "|".join(map(re.escape, sorted(self.categories))) or "(?!)"
        compound_ids = sorted((each for each in self.ids if not re.fullmatch(_WORD, each)), key=len, reverse=True)
        self.id_regex = rf"(?:{'|'.join([*map(re.escape, compound_ids), _WORD])})(?![^\W_])"
        # `root` may be one category's directory, or a model's directory in it.
        has_categories = any(self._find_category(name.parent.parts) for name in names)
        self.root_category = "" if has_categories else self._find_category(root.resolve().parts[-2:])

    def match_names(self, has_captions: bool) -> IdMatches | None:
        """Return None if the names hold no IDs. With `has_captions`, bare numbers never count as IDs."""
        max_depth = max((len(name.parts) for name in self.names), default=1)
        candidates = [self._parse_names(depth) for depth in range(1, max_depth + 1)]
        parsed = max(candidates, key=self._count_evidence)
        distinctive_count, prompt_count, _ = self._count_evidence(parsed)
        numbers = {each.identifier for each in parsed.values() if each.identifier.isdecimal()}
        is_certain = prompt_count == len(self.subset.all_prompts) or (
            distinctive_count > (0 if self.categories else len(numbers - self.ids))
        )
        if not is_certain and (has_captions or not self._are_numbers_ids(numbers)):
            return None
        matched = {name: each for name, each in parsed.items() if each.prompt_index is not None}
        self._validate_one_set(matched)
        return IdMatches(
            {name: each.prompt_index for name, each in parsed.items() if each.prompt_index is not None},
            all(name.stem.casefold() == each.identifier for name, each in matched.items()),
            next((each.model for each in matched.values() if each.model and self.categories), None),
        )

    def match_pattern(self, pattern: str) -> IdMatches:
        """Match the paths that end with `pattern`, a value of --image-pattern that has {id}."""
        regex = self._compile_pattern(pattern)
        indices = {}
        names_by_sample = defaultdict(list)
        has_official_names = True
        for name in self.names:
            if match := regex.fullmatch(name.as_posix()):
                category = match.groupdict().get("category") or self._find_category(name.parent.parts)
                index = self.indices.get(((category or self.root_category).casefold(), match["id"].casefold()))
                if index is not None:
                    indices[name] = index
                    names_by_sample[index, match.groups()].append(name)
                    has_official_names &= name.stem == match["id"]
        if not indices:
            examples = format_list([name.as_posix() for name in self.names], 5)
            raise InputError(f"--image-pattern {pattern!r} gives no image in {self.root} a prompt. It holds:{examples}")
        self._reject_duplicates(names_by_sample.values(), "If they are seeds, mark what differs with {sample}")
        return IdMatches(indices, has_official_names)

    def _compile_pattern(self, pattern: str) -> re.Pattern[str]:
        fields = {
            ID_FIELD: rf"(?<![^\W_])(?P<id>{self.id_regex})",
            "{category}": f"(?P<category>{self.category_regex})",
            "{sample}": r"(\d+)",
            "{seed}": r"(\d+)",
            "*": "[^/]*?",
        }
        parts = re.split(r"(\{\w*\}|\*)", pattern.replace("\\", "/").removeprefix("./"))
        if parts.count(ID_FIELD) > 1 or parts.count("{category}") > 1 or set(parts[1::2]) - fields.keys():
            raise InputError(
                "With {id}, --image-pattern may have only {category}, {sample} and *, as in '{id}_{sample}'."
            )
        regex = "".join(fields.get(part) or re.escape(part) for part in parts)
        return re.compile(rf"(?:.*/)?{regex}(?:\.[a-z]\w*)?", re.IGNORECASE)

    def _find_category(self, directories: Sequence[str]) -> str:
        return next((name.casefold() for name in directories if name.casefold() in self.categories), "")

    def _parse_names(self, depth: int) -> dict[PurePath, _ParsedName]:
        """Read each ID from the path component at `depth`, where 1 is the file's stem and 2 its directory."""
        regex = re.compile(rf"(?:({self.category_regex})[\W_]*)?({self.id_regex})(.*)")
        parsed = {}
        for name in self.names:
            parts = [*name.parent.parts, name.stem]
            if len(parts) >= depth and (match := regex.fullmatch(parts[-depth].casefold())):
                prefix, identifier, suffix = match.groups()
                category = prefix or self._find_category(parts[:-depth]) or self.root_category
                others = [part for part in parts[:-depth] if part.casefold() != category]
                model = "/".join(part for part in others if not _SAMPLE_DIRECTORY.fullmatch(part))
                rest = mask_numbers("/".join([*others, suffix, *parts[len(parts) - depth + 1 :]]))
                template = re.sub(r"(?<![a-z#])[a-z](?![a-z#])", "#", rest)  # As in 158_a.png.
                parsed[name] = _ParsedName(identifier, self.indices.get((category, identifier)), model, template)
        return parsed

    def _count_evidence(self, parsed: dict[PurePath, _ParsedName]) -> tuple[int, int, int]:
        """Count the prompts that more than a bare number identifies, all identified prompts, and all distinct IDs."""
        ids = {each.prompt_index: each.identifier for each in parsed.values() if each.prompt_index is not None}
        distinctive_count = sum(bool(self.categories) or not identifier.isdecimal() for identifier in ids.values())
        return distinctive_count, len(ids), len({each.identifier for each in parsed.values()} & self.ids)

    def _are_numbers_ids(self, numbers: set[str]) -> bool:
        """Return whether bare `numbers` are IDs and not indices. Raise InputError if they could be either."""
        if numbers.isdisjoint(self.ids):
            return False
        are_all_ids = numbers <= self.ids
        with suppress(InputError):
            indices = set(infer_prompt_indices(self.names, self.root, self.subset).values())
            if indices.issuperset(range(len(self.subset.all_prompts)) if are_all_ids else self.subset.indices):
                return False
        values = sorted(map(int, numbers))
        is_counter = len(values) > 1 and values[0] <= 1 and values[-1] - values[0] + 1 == len(values)
        if are_all_ids and not (is_counter or self.categories):
            return True
        id_hint = "give --image-pattern with {id}, such as '{id}.png'"
        if self.categories:
            id_hint = (
                f"put the images under directories named for their categories ({', '.join(sorted(self.categories))})"
            )
        raise InputError(
            f"The numbers in the names in {self.root} could be the benchmark's IDs or the prompts' indices. For IDs, "
            f"{id_hint}. For indices, give --image-pattern with {{index}}, such as '{{index}}.png'."
        )

    def _validate_one_set(self, matched: dict[PurePath, _ParsedName]) -> None:
        if len(models := sorted({each.model or "." for each in matched.values()})) > 1:
            raise InputError(
                f"{self.root} has the images of {len(models)} models. Choose one with --image-model, or select files "
                f"with --image-pattern:{format_list(models)}"
            )
        names_by_stem = defaultdict(list)
        examples_by_prompt: dict[int | None, dict[str, PurePath]] = defaultdict(dict)
        for name, each in matched.items():
            names_by_stem[strip_suffix(name)].append(name)
            examples_by_prompt[each.prompt_index][each.template] = name
        hint = "Keep one kind, or select it with --image-pattern, such as '{id}.png' or '{id}_{sample}.png'"
        self._reject_duplicates(names_by_stem.values(), hint)
        self._reject_duplicates([list(examples.values()) for examples in examples_by_prompt.values()], hint)

    def _reject_duplicates(self, groups: Collection[Sequence[PurePath]], hint: str) -> None:
        if duplicates := [" and ".join(map(str, names)) for names in groups if len(names) > 1]:
            raise InputError(
                f"Files in {self.root} have the same ID, but aren't numbered as samples. {hint}:"
                f"{format_list(duplicates, 5)}"
            )
