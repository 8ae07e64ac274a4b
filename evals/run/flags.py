"""The flags that several commands share, and their conversion to a `RunConfig` and a `SourceConfig`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override

import tyro
from tyro.conf import UseAppendAction

from aurora.checkpoints import DEMO_RUN
from aurora.common.distributed import DistributedContext
from aurora.common.errors import InputError
from aurora.common.files import parse_json
from aurora.common.tracking import TrackerName
from aurora.sampling.settings import SETTING_LABELS, SamplerSettings
from evals.run.job import RunConfig, validate_seeds
from evals.sources.diffusers.source import RELEASE
from evals.sources.registry import SOURCES, SourceConfig
from geneval2.benchmarks import BENCHMARKS, DEFAULT_BENCHMARK, get_benchmark
from geneval2.benchmarks.base import Benchmark
from geneval2.judges.answer_rules import DEMO_JUDGE, OFFICIAL_JUDGE, AnswerRule
from geneval2.judges.cache import CachedJudge
from geneval2.judges.flags import JudgeFlags
from geneval2.prompts.rewrites import read_rewrites
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts

DEMO_PROMPT_COUNT = 32
# torchrun would parse --run as an abbreviation of one of its own flags.
_TRAINING_RUN_ALIASES = ["--training-run"]
TrainingRun = Annotated[Path | None, tyro.conf.arg(aliases=_TRAINING_RUN_ALIASES)]
TrainingRuns = Annotated[
    tuple[tuple[Path, ...], ...],
    UseAppendAction,
    tyro.conf.arg(aliases=_TRAINING_RUN_ALIASES, metavar="PATH [PATH ...]"),
]


@dataclass(frozen=True, kw_only=True)
class JudgeOptions(JudgeFlags):
    preset: Literal["published", "demo"] = "published"
    """published: the 800 prompts and Qwen3-VL-8B. demo: the bundled model, 32 generated prompts and SmolVLM-500M."""

    @override
    def get_default_judge(self) -> str:
        return DEMO_JUDGE if self.preset == "demo" else OFFICIAL_JUDGE

    def create_judge(self, distributed: DistributedContext) -> CachedJudge:
        """Create this rank's judge, on this rank's device."""
        spec = replace(self, device=distributed.device_name).resolve_judge()
        return CachedJudge(spec, self.batch_size, distributed.rank)


@dataclass(frozen=True, kw_only=True)
class BenchmarkOptions(JudgeOptions):
    benchmark: Annotated[tuple[tuple[str, ...], ...], UseAppendAction, tyro.conf.arg(metavar="NAME [NAME ...]")] = ()
    """geneval2 (the default), oneig-alignment or dpg. `geneval2 run` takes several, and loads the model once."""
    benchmark_data: Annotated[tuple[tuple[Path, ...], ...], UseAppendAction] = ()
    """Each benchmark's prompt file or data directory, or one directory that holds all. By default, the official
    download, or $GENEVAL2_DATA for geneval2."""
    limit: int | None = None
    """Use a stable, stratified subset of this many prompts."""
    vae: str | None = None
    """Another decoder for --run, such as taef2. The scores are then not comparable with published ones."""
    seeds: tuple[int, ...] | None = None
    """Generate one image of each prompt for each seed. The default is the benchmark's, which is 0 for geneval2."""
    log_to: TrackerName | None = None
    """Also log the config, the metrics and sample images to this experiment tracker."""

    def list_benchmarks(self) -> list[Benchmark]:
        """Return the benchmarks of --benchmark, which may be repeated, and whose names may be separated by commas."""
        names = " ".join(chain(*self.benchmark)).replace(",", " ").split() if self.benchmark else [DEFAULT_BENCHMARK]
        if not names:
            raise InputError(f"--benchmark needs one or more of {', '.join(BENCHMARKS)}.")
        return list(dict.fromkeys(map(get_benchmark, names)))

    def get_selected_benchmark(self) -> Benchmark:
        benchmark, *others = self.list_benchmarks()
        if others:
            raise InputError(f"This command takes one --benchmark, not {len(others) + 1}. Run it once for each.")
        return benchmark

    def list_data_paths(self) -> Sequence[Path | None]:
        """Return each benchmark's --benchmark-data. With one benchmark, a repeated flag replaces the earlier one."""
        count = len(self.list_benchmarks())
        if not self.benchmark_data:
            return [None] * count
        paths = list(self.benchmark_data[-1] if count == 1 else chain(*self.benchmark_data))
        if len(paths) == 1 and paths[0].is_dir():
            return paths * count
        if len(paths) != count:
            raise InputError(
                f"--benchmark-data needs one path for each benchmark ({count}), in the order of --benchmark, or one "
                f"directory that holds all their data. Got: {', '.join(map(str, paths)) or 'none'}."
            )
        return paths

    def split_by_benchmark(self) -> list[Self]:
        """Return these options for each benchmark alone."""
        return [
            replace(self, benchmark=((benchmark.name,),), benchmark_data=((path,),) if path else ())
            for benchmark, path in zip(self.list_benchmarks(), self.list_data_paths(), strict=True)
        ]

    @override
    def get_default_judge(self) -> str:
        return DEMO_JUDGE if self.preset == "demo" else self.get_selected_benchmark().official_judge

    @override
    def get_benchmark_rule(self) -> AnswerRule:
        return self.get_selected_benchmark().get_answer_rule(self.judge_function is not None)

    def create_run_config(self) -> RunConfig:
        benchmark = self.get_selected_benchmark()
        [data_path] = self.list_data_paths()
        # The demo's prompts are treated as the official ones, to show what a full run reports.
        is_demo = self.preset == "demo" and data_path is None and benchmark.name == DEFAULT_BENCHMARK
        prompts = generate_prompts(DEMO_PROMPT_COUNT) if is_demo else benchmark.load_prompts(data_path)
        return RunConfig(
            benchmark=benchmark,
            subset=PromptSubset(prompts, self.limit),
            seeds=validate_seeds(range(benchmark.images_per_prompt) if self.seeds is None else self.seeds),
            prompt_file=data_path,
            batch_size=self.batch_size,
            custom_prompts=not (is_demo or benchmark.is_official(prompts)),
        )

    def get_default_training_run(self) -> Path | None:
        return DEMO_RUN if self.preset == "demo" else None


@dataclass(frozen=True, kw_only=True)
class ModelOptions(BenchmarkOptions):
    release: str = RELEASE
    """The released pipeline's Hub name, or a downloaded copy."""
    trust_remote_code: bool = False
    """Allow a pipeline's custom code to run."""
    revision: str | None = None
    """The Hub commit, tag or branch of --pipeline."""
    pipeline_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The dtype of --pipeline. By default, bfloat16 on an Ampere or newer GPU, or else float32."""
    pipeline_args: str = "{}"
    """More arguments of the pipeline's call, as JSON, such as '{"height": 512, "width": 512}'."""
    scheduler: str | None = None
    """A scheduler class of diffusers for --pipeline, such as LCMScheduler. By default, the pipeline's own."""
    generator_version: str | None = None
    """A label for the weights behind --generator. With the same label, a finished run's images are reused."""
    allow_refusals: bool = False
    """Score a prompt 0 if --generator returns None for its image, or if --images has no image of it."""
    rewrites: Path | None = None
    """A JSON map or a table from each prompt to the rewrite that its image is generated from."""
    trust_rewrites: bool = False
    """Accept --rewrites that don't name their prompts' objects, such as translations."""
    trained_on_benchmark: bool = False
    """Declare that the model was trained on the benchmark's prompts, or with them as its reward."""

    @override
    def create_run_config(self) -> RunConfig:
        if self.trust_rewrites and not self.rewrites:
            raise InputError("--trust-rewrites has no effect without --rewrites.")
        config = super().create_run_config()
        rewrites = read_rewrites(self.rewrites, config.subset, self.trust_rewrites) if self.rewrites else None
        return replace(config, rewrites=rewrites, trained_on_benchmark=self.trained_on_benchmark)

    def parse_settings(self, sampler_settings: Mapping[str, Any]) -> dict[str, Any]:
        """Validate `sampler_settings`, and merge them with --pipeline-args, --pipeline-dtype and --scheduler."""
        SamplerSettings(**sampler_settings)
        arguments = parse_json(self.pipeline_args, "--pipeline-args")
        if not isinstance(arguments, dict):
            raise InputError(f"--pipeline-args must be a JSON object, not {self.pipeline_args}.")
        flags = {"dtype": self.pipeline_dtype, "scheduler": self.scheduler}
        return arguments | {name: value for name, value in flags.items() if value} | dict(sampler_settings)


def create_source_config(options: object, **values: Any) -> SourceConfig:
    """Create a config from `values`, and from the flags in `options` that have the names of its other fields."""
    names = {field.name for field in fields(SourceConfig)} - {"benchmark", "rewrites"}  # These flags need parsing.
    return SourceConfig(**{name: value for name, value in vars(options).items() if name in names} | values)


def validate_order_seed(order_seed: int | None) -> None:
    if order_seed is not None and not 0 <= order_seed < 2**32:
        raise InputError(f"--order-seed must be from 0 to {2**32 - 1}, not {order_seed}.")


def _list_accepted_flags(kind: str) -> set[str]:
    flags = {kind, *SOURCES[kind].flags}
    if SOURCES[kind].needs_judge:
        flags |= {field.name for field in fields(JudgeFlags)}
        flags |= {"allow_missing", "write_grids", "metric_function", "metric_version"}
    if SOURCES[kind].can_generate:
        flags |= {*SETTING_LABELS, "seeds", "skip_second_images", "generate_only"}
    return flags


def validate_unused_flags(options: Any, kind: str, allowed: Collection[str] = ()) -> None:
    """Reject flags that the source `kind` ignores, except `allowed`, so that nobody reports an unused setting."""
    unused = set().union(*map(_list_accepted_flags, SOURCES)) - _list_accepted_flags(kind) - set(allowed)
    if getattr(options, "judge_function", None) and not SOURCES[kind].can_generate:
        unused |= {"device", "batch_size"}  # These would apply only to a generator.
    for field in fields(options):
        value = getattr(options, field.name)
        is_default = value == field.default or (field.name, value) == ("seeds", (0,))
        if field.name in unused and not is_default:
            raise InputError(f"--{field.name.replace('_', '-')} has no effect with --{kind}. Leave it out.")
