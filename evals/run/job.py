"""The validated inputs of the pipeline: a `RunConfig` is shared by a command's runs, and a `Job` is one run."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import NamedTuple, Self

from aurora.common.errors import InputError
from evals.records.summary import RunQualifiers, merge_qualifiers
from evals.run.metric_functions import MetricFunction
from evals.sources import ImageSource
from geneval2.benchmarks import DEFAULT_BENCHMARK, get_benchmark
from geneval2.benchmarks.base import Benchmark, PublishedResult
from geneval2.images.grids import TILE_COUNT, get_decoded_tile_paths
from geneval2.judges.cache import CachedJudge
from geneval2.prompts.rewrites import Rewrites
from geneval2.prompts.schema import Prompt
from geneval2.prompts.subsets import PromptSubset

Judges = Mapping[Benchmark, CachedJudge]  # Benchmarks may share one. There is none if no image is judged.


class JobImage(NamedTuple):
    path: Path
    prompt: Prompt
    seed: int


@dataclass(frozen=True, eq=False)
class Job:
    source: ImageSource
    prompts: Sequence[Prompt]
    output_directory: Path
    seeds: Sequence[int] = (0,)  # For a source that generates. Supplied files number their own.
    benchmark: Benchmark = field(default_factory=get_benchmark)
    against: PublishedResult | None = None
    prompt_file: Path | None = None
    batch_size: int | None = None  # For generation.
    writes_report: bool = True  # The points of a sweep or a curve share one report instead.
    custom_prompts: bool = False  # Whether the prompts differ from the benchmark's official ones.
    rewrites: Rewrites | None = None
    name: str | None = None  # The run's label, which replaces its model's or its directory's name.
    generates_replicates: bool = True  # If they would add power to the check against a published result.
    has_twin: bool = False  # Whether the twin prompts are evaluated too.
    metric_functions: Sequence[MetricFunction] = ()
    trained_on_benchmark: bool = False  # As the user declared. The source may also detect it.
    grid_directory: Path | None = None  # The value of --write-grids.
    allow_missing: bool = False
    omitted_prompt_count: int = 0  # Of those that `allow_missing` removed from `prompts`.
    black_paths: Collection[Path] = ()  # The images that `allow_missing` omits from their prompts' scores.

    @property
    def qualifiers(self) -> RunQualifiers:
        declared = RunQualifiers(rewritten=self.rewrites is not None, trained_on_benchmark=self.trained_on_benchmark)
        return merge_qualifiers([self.source.qualifiers, declared])

    def select_prompts(self, prompts: Sequence[Prompt]) -> Self:
        """Return this job restricted to `prompts`. It shares its cache with the full job."""
        if not self.rewrites:
            return replace(self, prompts=prompts)
        texts = {prompt.text: self.get_model_input(prompt) for prompt in prompts}
        return replace(self, prompts=prompts, rewrites=replace(self.rewrites, texts=texts))

    def omit_prompts(self, omitted: Collection[Prompt]) -> Self:
        """Return this job without the prompts in `omitted`, whose images count as missing."""
        job = self.select_prompts([prompt for prompt in self.prompts if prompt not in omitted]) if omitted else self
        return replace(job, omitted_prompt_count=self.omitted_prompt_count + len(omitted))

    @property
    def missing_image_count(self) -> int:
        black_count = sum(image.path in self.black_paths for image in self.images)
        return self.omitted_prompt_count * len(self.image_paths) + black_count

    def get_model_input(self, prompt: Prompt) -> str:
        """Return the text that the model receives for `prompt`."""
        return self.rewrites.texts[prompt.text] if self.rewrites else prompt.text

    @property
    def texts(self) -> list[str]:
        return list(map(self.get_model_input, self.prompts))

    @cached_property
    def refused(self) -> list[bool]:
        """For each of `images`, whether the model refused its prompt. Read this only after they are generated."""
        return [self.source.was_refused(image.path) for image in self.images]

    @cached_property
    def source_paths(self) -> dict[int, list[Path]]:
        """For each seed, each prompt's image as the source supplies it."""
        return self.source.get_image_paths(self.output_directory, self.texts, self.seeds)

    @property
    def judges_decoded_grids(self) -> bool:
        """Whether generated images pass through a lossy grid before they are judged, as the official ones do."""
        is_lossy = (self.benchmark.grid_path_format or "").endswith(".webp")
        return is_lossy and self.source.can_generate and len(self.seeds) == TILE_COUNT

    @cached_property
    def image_paths(self) -> dict[int, list[Path]]:
        """For each seed, each prompt's image as it is judged."""
        if not self.judges_decoded_grids:
            return self.source_paths
        tiles = [get_decoded_tile_paths(paths) for paths in zip(*self.source_paths.values(), strict=True)]
        return {seed: [paths[index] for paths in tiles] for index, seed in enumerate(self.source_paths)}

    def group_by_seed[T](self, values: Sequence[T]) -> list[Sequence[T]]:
        """Arrange one value for each of `images` as [seed][prompt]."""
        count = len(self.prompts)
        return [values[start : start + count] for start in range(0, len(values), count)]

    @cached_property
    def images(self) -> list[JobImage]:
        """All the judged images, seed by seed."""
        return self.list_images(self.image_paths)

    def list_images(self, paths_by_seed: Mapping[int, Sequence[Path]]) -> list[JobImage]:
        return [
            JobImage(path, prompt, seed)
            for seed, paths in paths_by_seed.items()
            for path, prompt in zip(paths, self.prompts, strict=True)
        ]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """What to evaluate a source on. Flags and the keywords of `evaluate` are parsed into this, and go no further."""

    benchmark: Benchmark
    subset: PromptSubset
    seeds: Sequence[int]
    prompt_file: Path | None = None
    batch_size: int | None = None
    custom_prompts: bool = False
    rewrites: Rewrites | None = None
    trained_on_benchmark: bool = False

    @property
    def directory_suffix(self) -> str:
        """The suffix that keeps another benchmark's default output directories apart from the default benchmark's."""
        return "" if self.benchmark.name == DEFAULT_BENCHMARK else f"-{self.benchmark.name}"

    def create_job(self, source: ImageSource, output_directory: Path) -> Job:
        settings = {name: value for name, value in vars(self).items() if name != "subset"}
        return Job(source, self.subset.prompts, output_directory, **settings).omit_prompts(source.omitted_prompts)


def validate_seeds(seeds: Sequence[int]) -> list[int]:
    """Return `seeds` in sorted order."""
    are_integers = isinstance(seeds, Collection) and all(isinstance(seed, Integral) for seed in seeds)
    if not are_integers or not 0 < len(seeds) == len(set(seeds)):
        raise InputError(f"The seeds must be a list of one or more different integers, not {seeds!r}.")
    return sorted(map(int, seeds))
