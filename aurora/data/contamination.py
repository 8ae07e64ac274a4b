"""Finding GenEval 2's prompts among training captions, so that a model trained on them is marked.

The prompts can't be redistributed, so benchmark_hashes.txt holds only their hashes. scripts/hash_prompts.py writes it.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

HASHES_FILE = Path(__file__).with_name("benchmark_hashes.txt")
MAX_CAPTION_LENGTH = 300  # No prompt is nearly this long, so longer captions aren't hashed.
# A large dataset can hold a short prompt by chance. Fewer prompts than this can't move a score by half a point.
MIN_PROMPT_COUNT = 4
_PHOTO_PREFIX = re.compile(r"^an? (photo|photograph|picture|image) of ")


def hash_caption(caption: str) -> str:
    """Hash a caption's words, ignoring letter case, punctuation and a prefix such as "a photo of"."""
    words = _PHOTO_PREFIX.sub("", " ".join(re.findall(r"\w+", caption.casefold())))
    return hashlib.sha256(words.encode()).hexdigest()[:12]


def has_benchmark_prompts(captions: Iterable[str]) -> bool:
    hashes = (hash_caption(caption) for caption in captions if len(caption) <= MAX_CAPTION_LENGTH)
    return len(set(HASHES_FILE.read_text().split()).intersection(hashes)) >= MIN_PROMPT_COUNT
