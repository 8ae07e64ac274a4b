"""Pairing runs in which --allow-missing removed different prompts."""

from collections.abc import Sequence
from dataclasses import replace

from evals.records.function_metrics import summarize_values
from evals.records.run import Run
from evals.records.summary import create_summary
from geneval2.prompts.files import hash_prompts
from geneval2.prompts.schema import Prompt


def restrict_to_shared_prompts(runs: Sequence[Run]) -> list[Run]:
    """Return `runs` on the prompts that all of them have, if missing images explain why their prompts differ."""
    prompt_sets = [set(run.prompts) for run in runs]
    union = set[Prompt]().union(*prompt_sets)
    shared = [prompt for prompt in runs[0].prompts if all(prompt in prompts for prompts in prompt_sets)]
    is_explained = all(
        (len(union) - len(run.prompts)) * len(run.seeds) <= run.provenance.missing_image_count for run in runs
    )
    if not (is_explained and 0 < len(shared) < len(union)):
        return list(runs)
    return [_select_prompts(run, shared) for run in runs]


def _select_prompts(run: Run, prompts: Sequence[Prompt]) -> Run:
    index_by_prompt = {prompt: index for index, prompt in enumerate(run.prompts)}

    def select_values[T](by_seed: Sequence[Sequence[T]]) -> list[list[T]]:
        return [[values[index_by_prompt[prompt]] for prompt in prompts] for values in by_seed]

    scores = select_values(run.scores)
    function_values = {name: select_values(values) for name, values in run.function_values.items()}
    summary = create_summary(run.benchmark, prompts, scores, replace(run.provenance, data_sha256=hash_prompts(prompts)))
    record = replace(
        summary,
        name=run.record.name,
        refused=run.record.refused,
        reasons=[*summary.reasons, f"Only the {len(prompts)} prompts that have images in every run are compared."],
        function_metrics={
            name: summarize_values(values, run.record.function_metrics[name].function_sha256)
            for name, values in function_values.items()
        },
    )
    return replace(
        run,
        record=record,
        prompts=prompts,
        scores=scores,
        images=run.images and select_values(run.images),
        greedy=run.greedy and select_values(run.greedy),
        previews=run.previews and select_values(run.previews),
        seen=run.seen and select_values(run.seen),
        function_values=function_values,
    )
