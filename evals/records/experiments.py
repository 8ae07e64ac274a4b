"""The records of experiments with several runs: sweep.json, and the summary.json of an architecture study."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from evals.records.summary import Conditions, InlineMetrics, Result
from geneval2.judges.spec import JudgeRecord
from geneval2.scores.metrics import Estimate

Level = str | bool | int | float | None  # The value of one factor, such as the checkpoint or the guidance scale.
StudyFactor = Literal["backbones", "text_encoders", "autoencoders"]


@dataclass(frozen=True)
class Gap(Estimate):
    """A paired difference, in points."""

    is_significant: Annotated[bool, Field(alias="real")]  # After the correction for its family of tests.
    of_lower_bound: bool = False  # Whether either side is only a lower bound. Such a gap is never significant.


@dataclass(frozen=True, kw_only=True)
class RankedPoint(InlineMetrics):
    directory_name: Annotated[str, Field(alias="folder")]
    point: dict[str, Level]
    weights: str
    metrics: dict[str, Estimate]  # The headline metrics.
    gap: Gap | None  # The difference from the best point, or None for that point.
    beats: list[int]  # The ranks that this point is significantly better than.
    refused: int = 0
    stopped_at: int | None = None  # The number of prompts after which it was stopped for being significantly behind.


@dataclass(frozen=True, kw_only=True)
class Effect:
    """The score at one level of a factor, averaged over the rest of the grid."""

    level: Level
    value: float
    gap: Gap | None


@dataclass(frozen=True)
class SweptModel:
    name: str


@dataclass(frozen=True, kw_only=True)
class SweepProvenance(Conditions):
    source: SweptModel


@dataclass(frozen=True, kw_only=True)
class Sweep(Result):
    provenance: SweepProvenance
    ranked_by: str
    ranking: list[RankedPoint]
    effects: dict[str, list[Effect]]  # For each varied factor. Empty if any point was stopped early.
    order_seed: int | None = None  # The seed of the random prompt order. None for a full grid.

    @property
    def varied_factors(self) -> list[str]:
        points = [row.point for row in self.ranking]
        return [factor for factor in points[0] if len({point[factor] for point in points}) > 1]


@dataclass(frozen=True)
class SeedRange(Estimate):
    """A metric's mean over the training seeds. `low` and `high` are its range, not a confidence interval."""

    seeds: list[float]


Variant = dict[str, int | SeedRange]  # The parameter count under "parameters", and each metric under its name.


@dataclass(frozen=True, kw_only=True)
class StudySummary:
    format_version: int
    preset: str
    varied: StudyFactor  # Names which of the next three fields has the results.
    backbones: dict[str, Variant] = field(default_factory=dict)
    text_encoders: dict[str, Variant] = field(default_factory=dict)
    autoencoders: dict[str, Variant] = field(default_factory=dict)
    seeds: list[int]
    data: str
    steps: int
    batch_size: int
    depth: int
    width: int
    token_width: int | None = None  # The largest among the variants, if it was recorded.
    heads: int
    sampler_steps: int
    images: int | None  # The size of each set for FID and CMMD, if those were measured.
    judge: JudgeRecord | None
    prompts: int
    reasons: list[str]
    parameters_at_the_posts_size: dict[str, int]
    device: str
    versions: dict[str, str | None]

    @property
    def variants(self) -> dict[str, Variant]:
        return getattr(self, self.varied)


def get_token_width_warning(token_width: int | None, width: int) -> str | None:
    """Warn if `token_width` exceeds half of `width`. A denoiser must pass each token's noise through to its output."""
    if token_width is None or token_width <= width / 2:
        return None
    return (
        f"Each token holds {token_width} numbers, and the networks are only {width} wide. So this study mostly "
        "measures which variant can carry the noise, and its ranking may not hold in wider networks."
    )
