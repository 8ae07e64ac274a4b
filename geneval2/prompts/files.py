"""Reading, writing and hashing prompt files."""

import filecmp
import hashlib
import json
import logging
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from aurora.common.errors import InputError
from aurora.common.files import is_stream, write_atomically
from aurora.common.tables import read_json_values
from geneval2.prompts.schema import Prompt, parse_prompt

logger = logging.getLogger(__name__)

PROMPT_FILE_HINT = (
    'A prompt file is JSON Lines, such as {"prompt": "a red kite", "vqa_list": [["Is the kite red?", "Yes"]]}.'
)


def to_jsonl(prompts: Sequence[Prompt]) -> str:
    return "".join(json.dumps(prompt.to_record()) + "\n" for prompt in prompts)


def write_prompts(path: Path, prompts: Iterable[Prompt]) -> None:
    """Stream `prompts` to `path`. An existing file with other contents is never replaced."""
    lines = (to_jsonl([prompt]).encode() for prompt in prompts)
    if is_stream(path):
        with path.open("wb") as stream:
            stream.writelines(lines)
        return
    with write_atomically(path) as temporary_path:
        with temporary_path.open("wb") as file:
            file.writelines(lines)
        if path.exists() and not filecmp.cmp(temporary_path, path, shallow=False):
            raise InputError(f"{path} exists and has different contents. Remove it, or choose another --out.")


def hash_prompts(prompts: Sequence[Prompt]) -> str:
    """Return a checksum that ignores file formatting. For the official prompts, it is their file's SHA-256."""
    return hashlib.sha256(to_jsonl(prompts).encode()).hexdigest()


def normalize_prompt_text(text: str) -> str:
    """Normalize a prompt for matching: convert it to Unicode NFC, and strip surrounding whitespace."""
    return unicodedata.normalize("NFC", text).strip()


def read_prompts(path: Path) -> list[Prompt]:
    """Read and validate a prompt file, which is JSON Lines or one JSON array."""
    records = read_json_values(path, PROMPT_FILE_HINT)
    if len(records) == 1 and isinstance(records[0][1], list):
        records = [(f"{path}, item {number}", value) for number, value in enumerate(records[0][1], start=1)]
    return parse_prompts(records, path)


def parse_prompts(records: Iterable[tuple[str, Any]], source: object) -> list[Prompt]:
    """Parse (location, JSON value) pairs into distinct prompts. `source` names the set in messages."""
    prompts: dict[str, Prompt] = {}
    for location, record in records:
        prompt = parse_prompt(record, location)
        if normalize_prompt_text(prompt.text) in prompts:
            raise InputError(
                f"{location} repeats the prompt {prompt.text!r}. For several images per prompt, use --seeds."
            )
        prompts[normalize_prompt_text(prompt.text)] = prompt
    if not prompts:
        raise InputError(f"{source} has no prompts.")
    _warn_about_missing_keys(list(prompts.values()), source)
    return list(prompts.values())


def _warn_about_missing_keys(prompts: Sequence[Prompt], source: object) -> None:
    for key, breakdown in (("skills", "skill"), ("atom_count", "atomicity")):
        missing = [prompt.text for prompt in prompts if key not in prompt.to_record()]
        if 0 < len(missing) < len(prompts):
            logger.warning(
                f"{source}: {key} is missing for {len(missing)} of the {len(prompts)} prompts, such as {missing[0]!r}. "
                f"A run that includes any of those has no scores by {breakdown}."
            )
