"""Soft-TIFA from Python: a judge that stays loaded, for a training loop or a reward."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from statistics import fmean
from typing import Any

from PIL import Image
from pydantic_core import to_jsonable_python

from aurora.common.errors import InputError
from geneval2.benchmarks import DEFAULT_BENCHMARK, get_benchmark
from geneval2.images.loading import to_image
from geneval2.judges import JudgeRequest, validate_finite
from geneval2.judges.cache import CachedJudge
from geneval2.judges.flags import JudgeFlags
from geneval2.judges.image_queue import load_ahead
from geneval2.prompts.files import normalize_prompt_text
from geneval2.prompts.schema import Atom, Prompt, apply_dependencies, parse_prompt
from geneval2.scores.metrics import geometric_mean

AnyPrompt = Prompt | str | Mapping[str, Any]  # A dict is a line of a prompt file.


@dataclass(frozen=True)
class ImageScore:
    """One image's scores, from 0 to 1. The benchmark reports 100 times the mean of `gm` or `am` over its prompts."""

    prompt: Prompt
    atoms: tuple[float, ...]
    seen: tuple[int | None, ...] = ()  # For each atom, the count that the judge saw, or None if it gave no count.

    @property
    def gm(self) -> float:
        return float(geometric_mean(apply_dependencies(self.prompt.atoms, self.atoms)))

    @property
    def am(self) -> float:
        return fmean(apply_dependencies(self.prompt.atoms, self.atoms))


def _is_batch(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | Mapping)


def _has_questions(prompt: Prompt) -> bool:
    atoms = prompt.atoms
    return isinstance(atoms, Sequence) and len(atoms) > 0 and all(isinstance(atom, Atom) for atom in atoms)


def _to_json_fallback(value: Any) -> Any:
    """Convert the NumPy values in a pandas row, and any other column that JSON has no type for."""
    return value.tolist() if hasattr(value, "tolist") else repr(value)


class SoftTIFA:
    """A judge that scores images in memory. Its model is loaded at the first call to `score`, and stays loaded.

    Args:
        judge: The judge's Hub name or directory, or a function from an image and its questions to a reply or a
            probability for each. The default is the benchmark's official judge.
        benchmark_data: The prompt file in which prompts given as text are looked up. The default is the official one.
        benchmark: The benchmark that sets the default judge and answer rule, the questions' text and the images'
            preprocessing. `score` returns each answer's score, without applying the questions' dependencies.
        **flags: The command line's judge flags as keywords, such as `backend`, `judge_memory` and `device`.
    """

    def __init__(
        self,
        judge: str | Path | Callable[..., Any] | None = None,
        benchmark_data: str | Path | None = None,
        *,
        benchmark: str = DEFAULT_BENCHMARK,
        **flags: Any,
    ) -> None:
        if not (callable(judge) or isinstance(judge, str | PathLike | None)):
            raise InputError(f"judge must be a Hub name, a directory or a function, not {type(judge).__name__}.")
        self.benchmark = get_benchmark(benchmark)
        try:
            options = JudgeFlags(judge=None if callable(judge) or not judge else str(judge), **flags)
        except ValueError as error:
            raise InputError(str(error)) from None
        if callable(judge) and options.judge_function is not None:
            raise InputError("Pass the function as either judge or judge_function, not both.")
        function = judge if callable(judge) else options.judge_function
        rule = self.benchmark.get_answer_rule(function is not None)
        spec = options.resolve_judge_for(self.benchmark.official_judge, rule, function)
        self.cached_judge = CachedJudge(spec, options.batch_size)
        self.benchmark_data = Path(benchmark_data) if benchmark_data else None

    @cached_property
    def _prompts_by_text(self) -> dict[str, Prompt]:
        return {
            normalize_prompt_text(prompt.text): prompt for prompt in self.benchmark.load_prompts(self.benchmark_data)
        }

    def _resolve_prompt(self, prompt: AnyPrompt, location: str) -> Prompt:
        resolved: object = prompt
        if isinstance(prompt, str):
            resolved = self._prompts_by_text.get(normalize_prompt_text(prompt))
        elif isinstance(prompt, Mapping):
            resolved = parse_prompt(
                to_jsonable_python(dict(prompt), bytes_mode="base64", fallback=_to_json_fallback), location
            )
        if not (isinstance(resolved, Prompt) and _has_questions(resolved)):
            raise InputError(
                f"{prompt!r:.200} has no questions. Give the text of a prompt of the benchmark, "
                "a dict with prompt and vqa_list, or a Prompt with a tuple of Atoms."
            )
        return resolved

    def score(self, images: Sequence[Any], prompts: Sequence[AnyPrompt]) -> list[ImageScore]:
        """Score each image against its prompt, without computing gradients or writing files.

        Args:
            images: A list or batch of PIL images, paths, encoded bytes, arrays or tensors.
            prompts: One for each image: a benchmark prompt's text, a dict with `prompt` and `vqa_list`, or a `Prompt`.

        Returns:
            Each image's scores, in order.

        Raises:
            InputError: An image or a prompt is invalid, or the judge can't be loaded.
            RetryableError: The judge's server is unreachable or keeps failing.
        """
        if not (_is_batch(images) and _is_batch(prompts) and len(images) == len(prompts)):
            raise InputError("images must be a list or batch, and prompts must be a list with a prompt for each.")
        build_questions, transform = self.benchmark.build_questions, self.benchmark.image_transform
        resolved = [self._resolve_prompt(prompt, f"prompts[{index}]") for index, prompt in enumerate(prompts)]
        self.cached_judge.validate_atoms({atom for prompt in resolved for atom in build_questions(prompt)})

        def convert_unless_encoded(image: Any, prompt: Prompt) -> tuple[Any, Prompt]:
            """Workers only decode. A tensor may be pending on the caller's CUDA stream, and a PIL image be shared."""
            return image if isinstance(image, str | Path | bytes) else to_image(image, prompt.text), prompt

        def load_request(pair: tuple[Any, Prompt]) -> JudgeRequest:
            image, prompt = pair
            decoded = image if isinstance(image, Image.Image) else to_image(image, prompt.text)
            return JudgeRequest(transform.apply(decoded) if transform else decoded, build_questions(prompt))

        pairs = map(convert_unless_encoded, images, resolved)
        scores = []
        with self.cached_judge.loader.use_judge() as judge:
            requests = load_ahead(load_request, pairs) if judge.allows_worker_threads else map(load_request, pairs)
            for prompt, answers in zip(resolved, judge.score(requests), strict=True):
                validate_finite(answers, repr(prompt.text))
                probabilities = tuple(answer.probability for answer in answers)
                seen = tuple(answer.seen for answer in answers)
                scores.append(ImageScore(prompt, probabilities, seen))
        return scores
