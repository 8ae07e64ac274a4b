"""A user's function as the judge: calling it, validating its results, and scoring its replies. This needs no torch."""

import inspect
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Real
from pathlib import Path
from typing import override

from aurora.common.errors import InputError
from aurora.common.hashing import CacheKey, hash_json
from aurora.common.user_code import UserFunction
from geneval2.judges import Answer, CachedImage, Judge, JudgeRequest, answer_rules
from geneval2.judges.adapters import DEFAULT_ADAPTER
from geneval2.judges.answer_rules import EXACT_RULE, OFFICIAL_RULE, find_count, is_count_question, starts_with_answer
from geneval2.judges.backend_base import VERSION_FIELD, JudgeBackend, PlannedImage
from geneval2.judges.spec import JudgeSettings, JudgeSpec
from geneval2.prompts.schema import Atom, list_answer_variants

logger = logging.getLogger(__name__)

ANSWERS_PARAMETER = "answers"
MAX_STORED_REPLY_CHARACTERS = 200
RECHECKED_IMAGE_COUNT = 3
PROBABILITY_TOLERANCE = 1e-3  # For rounding, such as another GPU's.


def _validate_signature(spec: JudgeSpec) -> bool:
    """Check that the function takes an image and questions, and return whether it also takes the expected answers."""
    assert spec.function
    function = spec.function.function
    try:  # A torch module's own signature is (*args, **kwargs), whatever its forward method takes.
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:  # A compiled function may have none.
        return False
    takes_answers = ANSWERS_PARAMETER in list(signature.parameters)[2:]
    try:
        signature.bind(None, [], **({ANSWERS_PARAMETER: []} if takes_answers else {}))
    except TypeError as error:
        raise InputError(f"The judge {spec.name} must take (image, questions), but: {error}.") from None
    return takes_answers


class FunctionJudge(Judge):
    allows_worker_threads = False  # The function may change the working directory, which all threads share.

    def __init__(self, spec: JudgeSpec) -> None:
        assert spec.function
        self.spec = spec
        self.function = spec.function
        self.takes_answers = _validate_signature(spec)
        self._has_warned = False

    @override
    def score(self, requests: Iterable[JudgeRequest]) -> Iterator[list[Answer]]:
        for image, atoms in requests:
            keywords = {ANSWERS_PARAMETER: [str(atom.answer) for atom in atoms]} if self.takes_answers else {}
            returned = self.function.call_isolated(image, [atom.question for atom in atoms], **keywords)
            results = self._validate_results(returned, len(atoms))
            yield [self._score_result(result, atom) for result, atom in zip(results, atoms, strict=True)]

    def _validate_results(self, returned: object, question_count: int) -> list[object]:
        results = _to_builtin(returned)
        if not isinstance(results, Sequence) or isinstance(results, str | bytes):
            raise InputError(
                f"The judge {self.spec.name} must return a list with a reply or a probability for each question. "
                f"It returned {returned!r:.200}."
            )
        if len(results) != question_count:
            raise InputError(
                f"The judge {self.spec.name} returned {len(results)} results for {question_count} questions."
            )
        return [_to_builtin(result) for result in results]

    def _score_result(self, result: object, atom: Atom) -> Answer:
        if isinstance(result, str):
            is_exact = self.spec.answer_rule == EXACT_RULE
            is_correct = result == str(atom.answer) if is_exact else starts_with_answer(result, atom)
            seen = find_count(result) if is_count_question(atom) else None
            return Answer(float(is_correct), result[:MAX_STORED_REPLY_CHARACTERS], seen)
        if not (isinstance(result, Real) and 0 <= float(result) <= 1):  # This also rejects NaN.
            raise InputError(
                f"The judge {self.spec.name} returned {result!r:.100} for the question {atom.question!r:.200}. "
                "Each result must be a string, or a probability from 0 to 1."
            )
        if not (self.takes_answers or atom.bare_answer == "yes" or self._has_warned):
            self._has_warned = True
            logger.warning(
                f"Judge: the result of {self.spec.name} for {atom.question!r} counts as the probability of the answer "
                f"{atom.answer!r}. To receive the expected answers, give the function a parameter `answers`."
            )
        return Answer(float(result), "")

    @override
    def validate_cached_answers(self, images: Sequence[CachedImage]) -> None:
        """Its weights, data or service may have changed while its code has not, so repeat a few calls."""
        if self.spec.has_explicit_version:
            return
        for path, load_request, cached in images[:: math.ceil(len(images) / RECHECKED_IMAGE_COUNT)]:
            [answers] = self.score([load_request()])
            if not all(map(_is_same_answer, answers, cached)):
                raise InputError(
                    f"The judge {self.spec.name} no longer gives its cached answers for {path}. They are kept.\n"
                    "If it has changed, add --judge-version with a new label, which judges every image again.\n"
                    f"If it is only nondeterministic, add --judge-version {self.spec.revision}, which reuses them."
                )


class FunctionBackend(JudgeBackend):
    """A user's function from an image and its questions to replies or probabilities."""

    @classmethod
    @override
    def resolve_spec(cls, settings: JudgeSettings) -> JudgeSpec:
        assert settings.function is not None
        if settings.answer_rule == OFFICIAL_RULE:
            raise InputError(f"A judge function has no tokens, so --answer-rule can't be {OFFICIAL_RULE}.")
        if settings.version is not None and not str(settings.version).strip():
            raise InputError("--judge-version is empty. Give a label, or leave it out.")
        function = UserFunction.from_reference(settings.function, "--judge-function")
        version = function.hash_code()[:12] if settings.version is None else str(settings.version)
        spec = JudgeSpec(
            name=function.name,
            model_directory=Path(),  # Neither this nor the adapter is used.
            adapter=DEFAULT_ADAPTER,
            answer_rule=settings.answer_rule
            or (EXACT_RULE if settings.benchmark_rule == EXACT_RULE else "whole-answer"),
            backend=settings.backend,
            device=settings.device,
            dtype="unknown",
            stored_dtype="unknown",
            revision=version,
            sha256=hash_json([function.name, version]),
            function=function,
            has_explicit_version=settings.version is not None,
        )
        _validate_signature(spec)
        return spec

    @override
    def get_cache_key_fields(self) -> CacheKey:
        return {**super().get_cache_key_fields(), VERSION_FIELD: answer_rules.JUDGE_VERSION}

    @override
    def validate_atoms(self, atoms: Iterable[Atom]) -> None:
        for atom in atoms:
            list_answer_variants(atom)  # This raises for an invalid answer.

    @override
    def describe_run(self, images: Sequence[PlannedImage]) -> str:
        spec = self.spec
        hint = f" To reuse its answers after an edit, add --judge-version {spec.revision}."
        return (
            f"Judge: the function {spec.name}, version {spec.revision}, under the {spec.answer_rule} rule. "
            f"{len(images):,} images to judge.{'' if spec.has_explicit_version else hint}"
        )

    @override
    def load_judge(self, batch_size: int | None = None) -> Judge:
        return FunctionJudge(self.spec)


def _to_builtin(value: object) -> object:
    """Convert an array, a tensor or a NumPy scalar."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_same_answer(first: Answer, second: Answer) -> bool:
    return first.greedy == second.greedy and abs(first.probability - second.probability) <= PROBABILITY_TOLERANCE
