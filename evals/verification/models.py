"""Creating the model that the user names, with a run's recorded settings, and the claim that it has its weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from aurora.checkpoints import DEMO_RUN, list_saved_steps, list_saved_weights
from aurora.common.errors import InputError
from evals.records.run import Run
from evals.records.source import CheckpointRecord, FunctionRecord, ModelRecord, PipelineRecord, SuppliedRecord
from evals.run.flags import TrainingRun, create_source_config, validate_unused_flags
from evals.sources import ImageSource
from evals.sources.diffusers.source import RELEASE
from evals.sources.registry import SourceConfig, create_sources
from evals.verification.claims import Claim, Status, decide_claim
from evals.verification.images import list_omitted_qualifiers

# These are validated against fixed choices, or only encoded. Any other text could be a path or a URL.
SAFE_TEXT_SETTINGS = ("solver", "dtype", "scheduler", "negative_prompt")
MODEL_HINT = "Name the model with --run, --ckpt, --pipeline or --generator."


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    run: TrainingRun = None
    """Generate again with this training run."""
    ckpt: str | None = None
    """The weights of --run. By default, the recorded ones. Alone, it selects the released model or the run's demo."""
    step: int | None = None
    """The training step of --run. By default, the recorded one if it exists, or else the last."""
    vae: str | None = None
    """The decoder of --run, if the run used --vae."""
    release: str = RELEASE
    """For --ckpt alone: the released pipeline's Hub name, or a downloaded copy."""
    pipeline: str | None = None
    """Generate again with this diffusers pipeline, which may be an export of the recorded checkpoint."""
    revision: str | None = None
    """The Hub commit, tag or branch of --pipeline."""
    pipeline_dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The dtype of --pipeline. By default, the recorded one."""
    lora: str | None = None
    """An adapter for --pipeline, at the recorded scale."""
    generator: str | None = None
    """Generate again with this function, named as package.module:function."""
    trust_remote_code: bool = False
    """Allow a pipeline's custom code to run."""
    trust_settings: bool = False
    """Pass all recorded settings to the model, including text that it could take as a path or a URL."""

    def select_source_kind(self) -> str | None:
        """Return the key in `SOURCES` that the flags select, or None if they name no model."""
        values = {"ckpt": self.ckpt or self.run, "pipeline": self.pipeline, "generator": self.generator}
        kinds = [kind for kind, value in values.items() if value]
        flags = ModelFlags(**{name: getattr(self, name) for name in ModelFlags.__dataclass_fields__})
        if len(kinds) > 1:
            raise InputError("Give at most one of --ckpt (or --run), --pipeline and --generator.")
        if kinds:
            validate_unused_flags(flags, kinds[0])
        elif flags != ModelFlags():
            raise InputError(f"The flags of a model have no effect without one. {MODEL_HINT}")
        return next(iter(kinds), None)


def create_model_source(flags: ModelFlags, kind: str, run: Run, device: str) -> ImageSource:
    """Create the model of `flags`. No name, path or revision is taken from the run, since it could load code."""
    record = run.provenance.source
    if isinstance(record, SuppliedRecord):
        raise InputError(
            f"The run's {record.kind} were supplied, so it records no settings or seeds. Leave out the model."
        )
    settings = dict(record.settings) | ({"dtype": flags.pipeline_dtype} if flags.pipeline_dtype else {})
    if not flags.trust_settings:
        _validate_settings(settings)
    config = create_source_config(
        flags, kind=kind, device=device, settings=settings, is_recorded=True, allow_refusals=True, images=()
    )
    if kind == "ckpt" and isinstance(record, CheckpointRecord):
        config = _select_checkpoint(config, record)
    if isinstance(record, PipelineRecord) and record.lora:
        if config.lora:
            config = replace(config, lora_scale=record.lora.scale)
        elif config.pipeline == record.name:
            raise InputError(f"The run used the adapter {record.lora.name!r}. Name it with --lora.")
    return create_sources([config])[0]


def _validate_settings(settings: dict[str, Any]) -> None:
    untrusted = {
        name: value
        for name, value in settings.items()
        if not (value is None or isinstance(value, int | float) or name in SAFE_TEXT_SETTINGS)
    }
    if untrusted:
        raise InputError(f"The run would pass {untrusted!r} to the model. If that is safe, add --trust-settings.")


def _select_checkpoint(config: SourceConfig, record: CheckpointRecord) -> SourceConfig:
    """Default to the recorded step and weights, if the training run has them."""
    directory = config.run or (None if record.run else DEMO_RUN)
    if not directory:
        return config
    if record.vae and not config.vae:
        raise InputError(f"The run used the decoder {record.vae!r}. Name it with --vae.")
    has_step = config.step is None and record.step in list_saved_steps(directory)
    step = record.step if has_step else config.step
    ckpt = config.ckpt or (record.ckpt if record.ckpt in list_saved_weights(directory, step) else None)
    return replace(config, run=Path(directory), step=step, ckpt=ckpt)


def check_weights(run: Run, source: ImageSource) -> Claim:
    name = "weights"
    recorded, actual = run.provenance.source, source.record
    omitted = list_omitted_qualifiers(run, source.qualifiers, actual.notice is not None)
    problems = [f"The model is marked as {qualifier}" for qualifier in omitted]
    checksums = f"The model's checksum is {actual.sha256[:12]}, and the recorded one {recorded.sha256[:12]}"
    if isinstance(recorded, CheckpointRecord) and isinstance(actual, CheckpointRecord):
        problems += [] if actual.sha256 == recorded.sha256 else [checksums]
    if problems:
        return decide_claim(name, problems, "")
    if isinstance(recorded, FunctionRecord) or not isinstance(actual, ModelRecord):
        return Claim(name, Status.NOT_CHECKED, "A function has no checksum of its weights.")
    if actual.sha256 == recorded.sha256:
        return Claim(name, Status.HOLDS, "The model has the recorded checksum.")
    revision = recorded.revision if isinstance(recorded, PipelineRecord) else None
    hint = f" The run records --revision {revision}." if revision else ""
    return Claim(name, Status.NOT_CHECKED, f"{checksums}. An export's differs too, so the new images decide.{hint}")
