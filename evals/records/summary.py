"""summary.json: a run's metrics with their intervals, provenance and caveats."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, model_serializer

from aurora.common.files import parse_json
from aurora.common.records import parse_record, to_json
from evals.records.function_metrics import FunctionMetric
from evals.records.source import PipelineRecord, SourceRecord, SuppliedRecord
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.base import SCORE, Benchmark, Diagnosis
from geneval2.images.inspection import ImageCounts
from geneval2.judges.spec import JudgeRecord
from geneval2.prompts.schema import Prompt
from geneval2.scores.metrics import Estimate, estimate_interval, nest_metrics
from geneval2.scores.score_lists import ScoreLists, has_duplicate_seeds, has_rounded_zeros, is_hard
from geneval2.synthetic.counting import DrawnCounts

FORMAT_VERSION = 1

DefaultSerializer = Callable[[Any], dict[str, Any]]
StoredBenchmark = Annotated[Benchmark, PlainValidator(get_benchmark), PlainSerializer(lambda benchmark: benchmark.name)]


class Caveat(Enum):
    """A reason why a result is not comparable with published ones."""

    DEMO_MODEL = auto()
    OTHER_PROMPTS = auto()
    OTHER_IMAGE_COUNT = auto()
    MISSING_IMAGES = auto()
    OTHER_DECODER = auto()
    HARD_SCORES = auto()
    SUPPLIED_SCORES = auto()
    OTHER_JUDGE = auto()
    SERVED_JUDGE = auto()
    QUANTIZED_JUDGE = auto()
    OTHER_ANSWER_RULE = auto()


# With only these caveats, the protocol may be the official one. Such a run gets a verdict, labeled "as supplied".
UNVERIFIED_CAVEATS = {Caveat.SUPPLIED_SCORES, Caveat.SERVED_JUDGE}
JUDGE_CAVEATS = {Caveat.OTHER_JUDGE, Caveat.QUANTIZED_JUDGE, Caveat.OTHER_ANSWER_RULE}


class Verdict(StrEnum):
    CONSISTENT = "consistent"
    INCONSISTENT = "inconsistent"
    NOT_COMPARABLE = "not comparable"


@dataclass(frozen=True, kw_only=True)
class RewritesRecord:
    name: str  # The name of the --rewrites file.
    sha256: str  # Covers the rewrites of the selected prompts.


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """How a result was obtained, apart from its image source."""

    seeds: list[int]
    judge: JudgeRecord | None  # None for supplied scores.
    data_sha256: str
    device: str | None
    versions: dict[str, str | None]
    rewrites: RewritesRecord | None = None
    substitute_decoder: str | None = None  # The decoder's name, if it replaced the model's.
    trained_on_benchmark: bool = False
    missing_image_count: int = 0  # The number of images that --allow-missing omitted.


@dataclass(frozen=True, kw_only=True)
class Provenance(Conditions):
    source: SourceRecord

    @property
    def is_rewritten(self) -> bool:
        has_rewriter = isinstance(self.source, PipelineRecord | SuppliedRecord) and self.source.rewrites_prompts
        return self.rewrites is not None or has_rewriter


@dataclass(frozen=True, kw_only=True)
class RunQualifiers:
    """Differences from the standard protocol. They are stored in PNG metadata, so that they follow copied images."""

    rewritten: bool = False
    trained_on_benchmark: bool = False
    substitute_decoder: str | None = None

    @classmethod
    def from_provenance(cls, provenance: Provenance) -> Self:
        return cls(
            rewritten=provenance.is_rewritten,
            trained_on_benchmark=provenance.trained_on_benchmark,
            substitute_decoder=provenance.substitute_decoder,
        )

    @classmethod
    def from_json(cls, text: str | None, image_path: Path) -> Self:
        return parse_record(cls, parse_json(text or "{}", image_path), image_path)


def merge_qualifiers(qualifiers: Iterable[RunQualifiers]) -> RunQualifiers:
    """Return the union of `qualifiers`."""
    distinct = dict.fromkeys(qualifiers)
    return RunQualifiers(
        rewritten=any(item.rewritten for item in distinct),
        trained_on_benchmark=any(item.trained_on_benchmark for item in distinct),
        substitute_decoder=next(filter(None, (item.substitute_decoder for item in distinct)), None),
    )


@dataclass(frozen=True, kw_only=True)
class Result:
    """The fields that a run's summary and a sweep share."""

    format_version: int
    benchmark: StoredBenchmark
    notice: str | None = None
    prompts: int
    comparable: bool
    reasons: list[str]  # The caveats as text, for display. Decisions use `caveats`.
    hard_scores: bool = False  # Whether every supplied score is 0 or 1, where the benchmark expects probabilities.
    rewritten: bool = False  # Whether a --rewrites file or the pipeline rewrote the prompts.
    provenance: Conditions

    @property
    def caveats(self) -> dict[Caveat, str]:
        return find_caveats(self.benchmark, self.provenance, self.prompts, self.notice is not None, self.hard_scores)

    @property
    def title(self) -> str:
        return self._add_judge_name(self.benchmark.title)

    def get_label(self, metric: str) -> str:
        """Return the display name of `metric`, with the judge's name if no score is from the official judge."""
        return self._add_judge_name(self.benchmark.get_label(metric))

    def _add_judge_name(self, label: str) -> str:
        if not self.benchmark.has_substitute_judge:
            return label
        judge = self.provenance.judge
        return f"{label} ({Path(judge.name).name or judge.name if judge else 'unknown judge'})"


class InlineMetrics:
    """Stores a record's `metrics` among its other keys, in nested form. `Benchmark.extract_metrics` reads them."""

    @model_serializer(mode="wrap")
    def _serialize_record(self, serialize_fields: DefaultSerializer) -> dict[str, Any]:
        stored = serialize_fields(self)
        metrics = stored.pop("metrics")
        return stored | nest_metrics(metrics)


@dataclass(frozen=True, kw_only=True)
class MetricCheck:
    """One metric against its published value. `tolerance` and `detectable` are None if it is not comparable."""

    measured: float
    published: float
    difference: float
    tolerance: float | None
    detectable: float | None  # The minimum detectable effect.
    verdict: Verdict


@dataclass(frozen=True, kw_only=True)
class PublishedCheck(InlineMetrics):
    model: str
    source: str
    verdict: Verdict
    reasons: list[str]  # Why there is no verdict, for display.
    as_supplied: bool
    decimals: int = 2  # The precision of the published values.
    rewritten: bool = False  # Whether the published values are for rewritten prompts.
    replicate_count: Annotated[int, Field(alias="second_images")] = 0  # Images that only measure the seed noise.
    metrics: dict[str, MetricCheck]


@dataclass(frozen=True, kw_only=True)
class SpotCheck:
    """The difference between the packed and the plain judge, on the real weights."""

    atoms: int
    largest_log_difference: float


@dataclass(frozen=True, kw_only=True)
class TwinGap:
    """One metric on the twin prompts."""

    twin: Estimate
    gap: Estimate  # The paired difference: the prompts' score minus their twins'.
    is_significant: Annotated[bool, Field(alias="real")]  # With Holm's correction over all metrics.


@dataclass(frozen=True, kw_only=True)
class TwinCheck(InlineMetrics):
    data_sha256: str  # The checksum of the twin prompts.
    refused: int = 0
    metrics: dict[str, TwinGap]


@dataclass(frozen=True, kw_only=True)
class Summary(Result):
    name: str | None = None  # The value of --name.
    date: str | None = field(default=None, compare=False)  # When these results were first computed, as ISO 8601 in UTC.
    provenance: Provenance
    metrics: dict[str, Estimate]
    function_metrics: dict[str, FunctionMetric] = field(default_factory=dict)  # Stored among `metrics`.
    lower_bounds: list[str] = field(default_factory=list)  # The metrics that exact zeros in supplied scores bias down.
    diagnosis: Annotated[Diagnosis, Field(exclude=True)] = field(default_factory=Diagnosis)
    drawn_counts: dict[str, DrawnCounts] = field(default_factory=dict)  # A demo model's true counts, by requested one.
    best_of_n: dict[str, Estimate] = field(default_factory=dict)  # With several seeds: the primary metric for each n.
    seeds_repeat: bool = False  # Whether the seeds agree too often to measure the noise between images.
    custom_prompts: bool = False  # Whether the prompts are user-supplied, so that no published score applies.
    has_dependencies: bool = False  # Whether the metrics need the prompts' dependencies as well as the score lists.
    refused: int = 0  # The number of images that the model refused to generate. Each scores 0.
    truncated: int | None = None  # The number of prompts that the text encoder truncated, if that is observable.
    images: ImageCounts | None = None
    packed_against_plain: SpotCheck | None = None
    against: PublishedCheck | None = None
    twin: TwinCheck | None = None

    @model_serializer(mode="wrap")
    def _serialize_record(self, serialize_fields: DefaultSerializer) -> dict[str, Any]:
        """Add the benchmark's own keys and those of its diagnosis."""
        stored = serialize_fields(self)
        function_metrics = stored.pop("function_metrics", {})
        stored |= self.benchmark.get_summary_keys(stored["metrics"], self.lower_bounds) | to_json(self.diagnosis)
        headline = {SCORE: stored["metrics"][self.benchmark.primary_metric]}  # Every benchmark has this key.
        return stored | {"metrics": headline | stored["metrics"] | function_metrics}


def create_summary(
    benchmark: Benchmark, prompts: Sequence[Prompt], scores: Sequence[ScoreLists], provenance: Provenance
) -> Summary:
    """Aggregate `scores`, indexed as [seed][prompt][atom], into metrics with intervals and caveats."""
    notice = provenance.source.notice
    is_supplied = provenance.judge is None
    hard_scores = is_supplied and benchmark.hard_scores_caveat is not None and all(map(is_hard, scores))
    has_zeros = is_supplied and any(map(has_rounded_zeros, scores))
    caveats = find_caveats(benchmark, provenance, len(prompts), notice is not None, hard_scores)
    metrics = benchmark.compute_metrics(prompts, scores)
    return Summary(
        format_version=FORMAT_VERSION,
        benchmark=benchmark,
        notice=notice,
        prompts=len(prompts),
        comparable=not caveats,
        reasons=list(caveats.values()),
        hard_scores=hard_scores,
        rewritten=provenance.is_rewritten,
        provenance=provenance,
        metrics={metric: estimate_interval(prompt_scores) for metric, prompt_scores in metrics.items()},
        lower_bounds=benchmark.list_zero_sensitive_metrics(metrics) if has_zeros else [],
        diagnosis=benchmark.diagnosis_type(),
        has_dependencies=any(prompt.has_dependencies for prompt in prompts),
        seeds_repeat=has_duplicate_seeds(scores),
    )


def find_caveats(
    benchmark: Benchmark, conditions: Conditions, prompt_count: int, is_demo: bool, hard_scores: bool
) -> dict[Caveat, str]:
    """Return each caveat that applies, with its text.

    Do not reword the texts: they are stored as `reasons`, and reports deduplicate stored and new ones by equality.
    """
    caveats = {}
    if is_demo:
        caveats[Caveat.DEMO_MODEL] = "The model is a demo, trained on the benchmark's vocabulary."
    if conditions.data_sha256 != benchmark.prompts_sha256:
        caveats[Caveat.OTHER_PROMPTS] = (
            f"The {prompt_count} prompts are not the official {benchmark.prompt_count or 'ones'}."
        )
    if benchmark.images_per_prompt not in (1, len(conditions.seeds)):
        caveats[Caveat.OTHER_IMAGE_COUNT] = (
            f"The image count per prompt is {len(conditions.seeds)}, not the official {benchmark.images_per_prompt}."
        )
    if conditions.missing_image_count:
        caveats[Caveat.MISSING_IMAGES] = (
            f"The score omits {conditions.missing_image_count} missing or black images, which can inflate it."
        )
    if conditions.substitute_decoder:
        caveats[Caveat.OTHER_DECODER] = (
            f"The images were decoded by {conditions.substitute_decoder}, not by the model's own decoder."
        )
    if hard_scores and benchmark.hard_scores_caveat:
        caveats[Caveat.HARD_SCORES] = benchmark.hard_scores_caveat

    judge = conditions.judge
    if benchmark.has_substitute_judge:
        caveats[Caveat.OTHER_JUDGE] = (
            f"{benchmark.title}'s official judge can't be run or verified here, and each judge gives another score."
        )
        return caveats
    if judge is None:
        caveats[Caveat.SUPPLIED_SCORES] = "The scores are as supplied, so their judge and protocol can't be verified."
        return caveats
    if not benchmark.is_official_judge(judge):
        caveats[Caveat.OTHER_JUDGE] = (
            f"The files of the judge, {judge.name}, don't have the official judge's checksums."
        )
    if judge.is_unverified:
        caveats[Caveat.SERVED_JUDGE] = (
            "The judge ran on a server, whose revision, precision and quantisation can't be verified."
        )
    if judge.quantized:
        caveats[Caveat.QUANTIZED_JUDGE] = "The judge is quantised."
    if judge.answer_rule != (official_rule := benchmark.get_answer_rule(judge.is_function)):
        caveats[Caveat.OTHER_ANSWER_RULE] = f"The answer rule is {judge.answer_rule}, not the official {official_rule}."
    return caveats
