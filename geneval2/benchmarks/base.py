"""The `Benchmark` interface, and the types that an implementation returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from aurora.common.errors import InputError
from geneval2.judges.answer_rules import EXACT_RULE, OFFICIAL_JUDGE, AnswerRule
from geneval2.judges.image_queue import ImageTransform
from geneval2.judges.spec import JudgeRecord
from geneval2.prompts.files import hash_prompts, read_prompts
from geneval2.prompts.schema import Atom, Prompt, apply_dependencies
from geneval2.scores.metrics import Estimate, PromptScores, split_metric_name
from geneval2.scores.score_lists import ScoreLists, SeenLists

MAX_LISTED_NAMES = 5
SCORE = "score"  # The key of any benchmark's primary metric in the `metrics` of summary.json.
BINARY_THRESHOLD = 0.5  # With `has_binary_scores`, an answer is correct if its probability is above this.


@dataclass(frozen=True, kw_only=True)
class MetricGroup:
    """How reports present the metrics named GROUP/MEMBER, such as skills/count."""

    column: str  # The header above the members. In lowercase, it also prefixes their CSV columns.
    title: str
    axis: str = "Score (%)"
    label_format: str = "{}"  # Formats a member as its metric's label.
    caption: str = ""
    card_heading: str = ""
    members: Sequence[str] = ()  # The members that --published-file can have a column for.
    is_ordinal: bool = False  # Whether the members are integers, sorted numerically.
    has_twin_gap: bool = True
    # The member that a prompt or a question belongs to. With either function, the gallery can filter by this group.
    get_prompt_member: Callable[[Prompt], str | None] | None = None
    get_atom_member: Callable[[Atom], str | None] | None = None


class Topic(NamedTuple):
    """The subject of a question, such as ("count", "seven") or ("relation", "behind")."""

    kind: str
    name: str


@dataclass(frozen=True, kw_only=True)
class TopicKind:
    """How reports present the topics of one kind."""

    label_format: str = "{}"  # Formats a topic's name in a sentence.
    plot_name: str | None = None  # The stem of the plot's files, or None for no plot.
    is_ordinal: bool = False  # Whether the topics are listed in their natural order, instead of worst first.


@dataclass(frozen=True, kw_only=True)
class CountOutcomes:
    """The results of all count questions. The other fields are sums over `seen`."""

    # Frequencies, as [requested count][seen count]. The seen count is 0 if the judge answers No to the object's
    # presence, and otherwise its predicted count.
    seen: dict[int, dict[int, int]]
    right: int
    missing: int
    too_few: int
    too_many: int

    @classmethod
    def from_frequencies(cls, seen: dict[int, dict[int, int]]) -> Self:
        totals = {"right": 0, "missing": 0, "too_few": 0, "too_many": 0}
        for requested_count, row in seen.items():
            for seen_count, frequency in row.items():
                if seen_count == requested_count:
                    totals["right"] += frequency
                elif seen_count == 0:
                    totals["missing"] += frequency
                else:
                    totals["too_few" if seen_count < requested_count else "too_many"] += frequency
        return cls(seen=seen, **totals)


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """A run's scores by topic. A benchmark may subclass it. The fields are top-level keys of summary.json."""

    breakdown: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # [topic kind][topic name]
    weaknesses: dict[str, list[str]] = field(default_factory=dict)  # Significantly below their peers, worst first.
    counting: CountOutcomes | None = None

    def recompute_from_scores(
        self,
        prompts: Sequence[Prompt],
        scores: Sequence[ScoreLists],
        seen: Sequence[SeenLists] | None,
        lower_bounds: Collection[str],
    ) -> Self:
        """Analyze a run's errors.

        Args:
            prompts: The prompts of the run.
            scores: Their scores, as [seed][prompt][atom].
            seen: The counts that the judge predicted, in the same shape, if they are available.
            lower_bounds: The metrics that are only lower bounds.

        Returns:
            A new diagnosis, which keeps any field of this one that the arguments cannot reproduce.
        """
        return self

    def list_findings(self, metrics: Mapping[str, Estimate], judge_errors: Collection[str] = ()) -> list[str]:
        """Return the sentences that open the report of a run with these `metrics`.

        `judge_errors` has the metrics, and the topics as KIND/NAME, whose low scores must not be blamed on the model.
        """
        return []

    def get_extra_columns(self, group: str) -> dict[str, dict[str, Estimate]]:
        """Return extra columns for the table of the metric group `group`, as [header][member]."""
        return {}


@dataclass(frozen=True, kw_only=True)
class PublishedResult:
    """One publication's scores for one model. A model can have several results, which need not agree."""

    name: str
    source: str
    metrics: dict[str, float]
    decimals: int = 1
    aliases: list[str] = field(default_factory=list)
    parameters: str | None = None  # The size of the denoiser alone.
    settings: dict[str, int | float] = field(default_factory=dict)  # Published sampler settings, under our names.
    notes: str | None = None  # Other settings, which are displayed but not checked.
    rewritten: bool = False
    rewriter: str | None = None
    trained_on_benchmark: bool = False  # Whether it was tuned with the benchmark's kind of prompts as its reward.
    featured: bool = False  # Whether reports show it by default.

    @property
    def label(self) -> str:
        qualifiers = ["rewritten prompts"] if self.rewritten else []
        if self.trained_on_benchmark:
            qualifiers.append("trained on the benchmark")
        return f"{self.name} ({', '.join(qualifiers)})" if qualifiers else self.name

    def format_value(self, metric: str) -> str:
        """Format `metric` at its published precision, or as a dash if it was not published."""
        return f"{self.metrics[metric]:.{self.decimals}f}" if metric in self.metrics else "–"


class Benchmark(ABC):
    """A set of prompts with questions, and the protocol that turns a judge's answers into metrics.

    A subclass must set `name`, `title` and `headline_metrics`, and implement `load_official_prompts` and
    `compute_metrics`. Everything else has a default. Importing a benchmark must not import torch.
    """

    name: str  # The value of --benchmark, and of `benchmark` in summary.json.
    title: str
    method: str = ""  # The scoring method, which prefixes metric labels.
    description: str = ""  # Explains the headline metrics in reports.
    hub_dataset: str | None = None  # The dataset ID in a model card's metadata. The default is `name`.

    # From name to label. The gate tests all of these metrics, and the first ranks tables and sweeps.
    headline_metrics: Mapping[str, str]
    metric_groups: Mapping[str, MetricGroup] = {}
    question_mean_metric: str | None = None  # The headline metric that averages questions. An audit corrects it.
    lower_bound_warning: str = ""  # Shown if the metrics from `list_zero_sensitive_metrics` are lower bounds.
    hard_scores_caveat: str | None = None  # Set it if supplied scores that are all 0 or 1 violate the protocol.

    prompts_sha256: str | None = None  # `hash_prompts` of the official prompts. No other prompts are comparable.
    prompt_count: int | None = None
    images_per_prompt: int = 1  # If it is above 1, a run with another number is not comparable.
    official_judge: str = OFFICIAL_JUDGE  # The default of --judge.
    answer_rule: AnswerRule = "whole-answer"  # A run with another rule is not comparable.
    image_transform: ImageTransform | None = None  # Applied to each image before the judge sees it.
    has_substitute_judge: bool = False  # Whether the official judge is unavailable, so that labels name the one used.
    has_binary_scores: bool = False  # Whether each answer counts as 0 or 1, and a reply must equal the expected one.
    cascades_dependencies: bool = False  # See `geneval2.prompts.schema.apply_dependencies`.

    grid_path_format: str | None = None  # The path of a prompt's 2×2 grid, from its {category}, {id} and the {model}.
    drops_black_images: bool = False  # Whether the protocol omits them. Such an image has an empty score list.
    unscored_ids: Collection[str] = ()  # The official data has these prompts, but the official score omits them.

    diagnosis_type: type[Diagnosis] = Diagnosis
    topic_kinds: Mapping[str, TopicKind] = {}

    default_published_model: str | None = None  # The default of --against for a checkpoint.

    def __eq__(self, other: object) -> bool:
        """Compare by name, because records are pickled between ranks."""
        return isinstance(other, Benchmark) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    # Prompts

    @abstractmethod
    def load_official_prompts(self) -> list[Prompt]:
        """Return the benchmark's prompts, downloading them if necessary."""

    def load_prompts(self, path: Path | None = None) -> list[Prompt]:
        """Read the prompts in `path`, the value of --benchmark-data. None selects the official prompts."""
        return self.prepare_prompts(read_prompts(path), path) if path else self.load_official_prompts()

    def prepare_prompts(self, prompts: Sequence[Prompt], source: object) -> list[Prompt]:
        """Validate a user's prompts, and drop any field that this benchmark ignores. Messages name `source`."""
        return list(prompts)

    def has_local_prompts(self) -> bool:
        """Return whether `load_official_prompts` is known to need no download."""
        return False

    def is_official(self, prompts: Sequence[Prompt]) -> bool:
        """Return whether `prompts` are exactly the official ones."""
        return hash_prompts(prompts) == self.prompts_sha256

    def create_twin_prompts(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Return a prompt of the same structure, with other words, for each of `prompts`."""
        raise InputError(f"{self.title} has no twin prompts. Remove --twin.")

    # Judging

    def build_questions(self, prompt: Prompt) -> tuple[Atom, ...]:
        """Return what the judge is asked: one atom for each of `prompt.atoms`, with its final text and instruction."""
        return tuple(replace(atom, parents=()) if atom.parents else atom for atom in prompt.atoms)

    def get_answer_rule(self, is_function: bool) -> AnswerRule:
        """Return the protocol's rule for a model, or for a judge function, whose replies are text."""
        return EXACT_RULE if is_function and self.has_binary_scores else self.answer_rule

    def is_official_judge(self, judge: JudgeRecord) -> bool:
        """Return whether `judge` has the weights that the published results were scored with."""
        return False

    # Metrics

    def binarize_scores(self, scores: Sequence[float]) -> Sequence[float]:
        """Convert one image's `scores` to 0 or 1, if the benchmark `has_binary_scores`."""
        return [float(score > BINARY_THRESHOLD) for score in scores] if self.has_binary_scores else scores

    def apply_dependencies(self, prompt: Prompt, scores: Sequence[float]) -> list[float]:
        """Return what each of one image's `scores` counts as in the headline metrics."""
        return apply_dependencies(prompt.atoms, self.binarize_scores(scores), self.cascades_dependencies)

    @abstractmethod
    def compute_metrics(self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]) -> dict[str, PromptScores]:
        """Aggregate the judge's scores.

        Args:
            prompts: The prompts of the run, which may be any subset.
            scores: The probability of each expected answer, as [seed][prompt][atom]. Dependencies are not applied.

        Returns:
            Each prompt's contribution to each metric, in display order. A headline metric has a score in [0, 1] and
            a weight of 1 for every prompt, as the sequential tests require. Any other is named GROUP/MEMBER, for
            one of `metric_groups`.
        """

    def compute_values_without_prompts(self, scores: Sequence[ScoreLists]) -> dict[str, float]:
        """Return the metrics that need only `scores`, in percent, to verify a run that is stored without prompts."""
        return {}

    def list_zero_sensitive_metrics(self, metrics: Iterable[str]) -> list[str]:
        """Return those of `metrics` that are only lower bounds if tiny scores were rounded to 0."""
        return []

    def get_summary_keys(self, metrics: Mapping[str, Any], lower_bounds: Collection[str]) -> dict[str, Any]:
        """Return extra top-level keys for summary.json, derived from its `metrics` and `lower_bounds`."""
        return {}

    @property
    def primary_metric(self) -> str:
        return next(iter(self.headline_metrics))

    def resolve_headline_metric(self, metric: str | None, flag: str) -> str:
        """Validate `metric`, which is the value of `flag`. None selects the primary metric."""
        if metric is not None and metric not in self.headline_metrics:
            raise InputError(f"{flag} must be one of {', '.join(self.headline_metrics)}. Got {metric!r}.")
        return metric or self.primary_metric

    def get_label(self, metric: str) -> str:
        """Return the short display name of `metric`."""
        group, member = split_metric_name(metric)
        return self.metric_groups[group].label_format.format(member) if member else self.headline_metrics[metric]

    def get_full_label(self, metric: str) -> str:
        """Return the display name of `metric`, after the scoring method's."""
        return f"{self.method} {self.get_label(metric)}".strip()

    def get_metric_id(self, metric: str) -> str:
        """Return the identifier of `metric` in Hub metadata, such as soft_tifa_skills_count."""
        return "_".join(filter(None, [self.method.lower().replace("-", "_"), *split_metric_name(metric)]))

    def extract_metrics(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Collect the metrics that are nested among the keys of `record`. This inverts `nest_metrics`."""
        metrics = {metric: record[metric] for metric in self.headline_metrics if metric in record}
        for group in self.metric_groups:
            members = record.get(group, {})
            if not isinstance(members, dict):
                raise InputError(f"{group} must be a JSON object. Got {members!r:.80}.")
            metrics |= {f"{group}/{member}": value for member, value in members.items()}
        return metrics

    # Diagnosis

    def get_topic(self, atom: Atom) -> Topic | None:
        """Return the subject of `atom`, whose kind is one of `topic_kinds`, or None if it has none."""
        return None

    def compute_topic_scores(
        self, prompts: Sequence[Prompt], scores: Sequence[ScoreLists]
    ) -> dict[Topic, PromptScores]:
        """Like `compute_metrics`, but for each topic, in display order. Comparisons test these as one family."""
        return {}

    # Published results

    def load_published_results(self) -> list[PublishedResult]:
        """Return the built-in published results."""
        return []

    def looks_like_fractions(self, metrics: Mapping[str, float], small_metrics: set[str]) -> bool:
        """Return whether a published row is on a 0-1 scale. `small_metrics` are at most 1, with no % sign."""
        return self.primary_metric in small_metrics

    def find_contradiction(self, metrics: Mapping[str, float]) -> str | None:
        """Return an error message if no model could have all the `metrics` of a published row."""
        return None


def join_names(names: Sequence[str], conjunction: str = "and") -> str:
    """Join `names` as "a, b and c". Those after MAX_LISTED_NAMES are only counted."""
    if len(names) > MAX_LISTED_NAMES:
        names = [*names[:MAX_LISTED_NAMES], f"{len(names) - MAX_LISTED_NAMES} more"]
    return f" {conjunction} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
