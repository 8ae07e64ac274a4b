"""A second judge's scores of the same images, as labels."""

from collections.abc import Sequence

import numpy as np

from aurora.common.errors import InputError
from aurora.common.hashing import hash_file
from evals.auditing.questions import QuestionTable
from evals.records.run import Run
from evals.reports.gallery import get_scored_images
from geneval2.images.inspection import get_preview_name


def describe_reference(references: Sequence[Run]) -> str:
    """Name the judge, which is the same in all of `references`, or else the files of supplied scores."""
    judge = references[0].provenance.judge
    names = [judge.name] if judge else [run.record.name or run.provenance.source.name for run in references]
    return f"a second judge, {' and '.join(names)}"


def read_reference_labels(table: QuestionTable, reference: Run) -> tuple[np.ndarray, list[str]]:
    """Return the reference's score for each of the table's questions, and warnings about what can't be verified."""
    run = table.run
    names = f"{run.folder} and {reference.folder}"
    if run.benchmark != reference.benchmark:
        raise InputError(f"{names} are of different benchmarks: {run.benchmark.name} and {reference.benchmark.name}.")
    if len(run.seeds) != len(reference.seeds):
        raise InputError(f"{names} have {len(run.seeds)} and {len(reference.seeds)} images for each prompt.")
    index_by_prompt = {prompt: index for index, prompt in enumerate(reference.prompts)}
    if absent := [prompt.text for prompt in run.prompts if prompt not in index_by_prompt]:
        raise InputError(
            f"{reference.folder} lacks {len(absent)} of the prompts of {run.folder}, or has other questions for them, "
            f"such as {absent[0]!r}. Score both with the same --benchmark-data and --limit."
        )
    indices = [index_by_prompt[prompt] for prompt in run.prompts]
    if [list(lists) for lists in run.scores] == [[lists[index] for index in indices] for lists in reference.scores]:
        raise InputError(f"{names} have identical scores. --reference needs another judge's scores of the images.")

    checksums, reference_checksums = _list_image_checksums(run), _list_image_checksums(reference)
    for seed_index, prompt_index in dict.fromkeys(question[:2] for question in table.questions):
        index = indices[prompt_index]
        is_other_image = bool(checksums and reference_checksums) and (
            checksums[seed_index][prompt_index] != reference_checksums[seed_index][index]
        )
        if is_other_image or reference.was_omitted(seed_index, index):
            raise InputError(
                f"{names} have different images, such as that of {run.prompts[prompt_index].text!r}. To make a "
                f"reference, run: geneval2 run --images {run.folder} --judge OTHER_JUDGE"
            )
    warnings = []
    if not (checksums and reference_checksums):
        warnings.append("The reference is assumed to be of the same images. That can't be verified without them.")
    scores = [reference.scores[seed][indices[prompt]][atom] for seed, prompt, atom in table.questions]
    return np.array(run.benchmark.binarize_scores(scores), dtype=float), warnings


def _list_image_checksums(run: Run) -> list[list[str]]:
    """Return the judged files' checksums, as preview names by [seed][prompt], or nothing if they are unknown."""
    if run.previews:
        return [[path.name for path in paths] for paths in run.previews]
    images = get_scored_images(run)
    if not (images and all(path.is_file() for paths in images for path in paths)):
        return []
    return [[get_preview_name(hash_file(path)) for path in paths] for paths in images]
