"""Missing and black images, which official scripts omit silently. They stop a run without --allow-missing."""

import os
from collections.abc import Sequence
from pathlib import Path

from aurora.common.errors import InputError, format_list
from geneval2.prompts.schema import Prompt

MISSING_IMAGE = Path(os.devnull).absolute()  # Represents an absent file in a list of paths.


def get_prompt_label(prompt: Prompt) -> str:
    """Return the name of `prompt` in the official scripts' outputs, such as anime_158, or else its text."""
    return "_".join(filter(None, [prompt.category, prompt.id])) if prompt.id else repr(prompt.text)


def validate_nothing_omitted(missing: Sequence[str], black: Sequence[str]) -> None:
    """Raise an InputError that lists every label in `missing` and every description in `black`, if there is any."""
    sections = []
    if missing:
        sections.append(f"Prompts with missing images ({len(missing)}): {', '.join(missing)}")
    if black:
        sections.append(f"Images that are entirely black ({len(black)}):{format_list(black, len(black))}")
    if sections:
        raise InputError(
            "\n".join(sections)
            + "\nThe official script would omit these silently, which changes the score. To score the rest as it does, "
            "add --allow-missing to `geneval2 run` or `geneval2 regression --update`, or allow_missing=True in Python. "
            "The run is then not comparable."
        )
