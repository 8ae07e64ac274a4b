"""The recipe: every setting that determines a run's weights. The defaults are from Aurora's model card."""

import math
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from aurora.common.errors import InputError
from aurora.common.records import flatten_settings
from aurora.networks.config import DenoiserConfig, ModelConfig, TextEncoderConfig, list_optional_parts

LEARNING_RATES = ("muon_lr", "embedding_lr", "adam_lr")
FINE_TUNING_RATE_SCALE = 0.1


@dataclass(frozen=True)
class Masking:
    rate: float  # The fraction of tokens that are masked.
    mean_span: float = 2.5  # The mean length of a masked span, in tokens.
    boost: float = 2.0  # Counts, positions, colors, sizes and materials are masked at this multiple of the rate.


@dataclass(frozen=True)
class Pretraining:
    """Stage 1: the text encoder alone."""

    steps: int = 16_000  # The length of stage 1.
    batch_size: int = 1024  # Captions per step, over all processes.
    warmup_steps: int = 500  # Steps of linear learning-rate warm-up.
    masking: Masking = Masking(0.25)


@dataclass(frozen=True)
class TextTuning:
    """The text encoder in stage 2."""

    frozen_steps: int = 3000  # The text encoder is frozen for this many steps.
    lr_scale: float = 0.5  # The text encoder's learning rates are multiplied by this.
    mlm_weight: float = 0.05  # The weight of the masked-token loss.
    mlm_every: int = 4  # The masked-token loss is added on every Nth step.
    masking: Masking = Masking(0.15)

    def is_frozen(self, step: int) -> bool:
        return step < self.frozen_steps

    def has_mlm(self, step: int) -> bool:
        return self.mlm_weight > 0 and not self.is_frozen(step) and step % self.mlm_every == 0


@dataclass(frozen=True)
class Alignment:
    """Self-Representation Alignment (arXiv 2505.02831). Blocks count from 1. The teacher is the first EMA."""

    student_block: int = 6  # The block whose features are trained to match the teacher's.
    teacher_block: int = 16  # The teacher's block that provides the target.
    time_gap: float = 0.2  # The teacher's time is lower than the student's by up to this much.
    weight: float = 0.2  # The weight of the alignment loss. 0 turns it off.
    start: int = 2000  # The step at which the loss is turned on.
    anneal_from: int = 90_000  # The step at which its weight starts to fall.
    anneal_to: int = 150_000  # The step at which its weight reaches zero.

    def get_weight(self, step: int) -> float:
        if not self.start <= step < self.anneal_to:
            return 0.0
        return self.weight * min(1.0, (self.anneal_to - step) / max(1, self.anneal_to - self.anneal_from))


@dataclass(frozen=True)
class TrainConfig:
    """The training recipe. Its schedules count steps from 0."""

    model: ModelConfig = field(default_factory=ModelConfig)
    seed: int = 0  # Seeds the initial weights, the order of the data and the noise.
    steps: int = 235_000  # The length of stage 2.
    batch_size: int = 512  # Images per step, over all processes.
    warmup_steps: int = 3000  # Steps of linear learning-rate warm-up.
    decay_fraction: float = 0.2  # The final fraction of a stage, over which the learning rate falls to zero.
    muon_lr: float = 1e-3  # NorMuon's peak learning rate, for the hidden matrices.
    embedding_lr: float = 5e-4  # AdamW's peak learning rate for the token embedding.
    adam_lr: float = 3e-4  # AdamW's peak learning rate for all other parameters.
    weight_decay: float = 0.01  # Applies to the weights of linear layers only.
    clip_norm: float = 1.0  # The gradient's norm is clipped to this.
    logit_mean: float = 0.0  # The mean of the logit-normal times. A higher one trains more at high noise.
    uniform_times: float = 0.1  # The fraction of times that are drawn uniformly instead.
    null_prompts: float = 0.1  # The fraction of captions that the null prompt replaces, for guidance.
    longest_caption: float = 0.8  # The probability of using an image's longest caption rather than another.
    emas: tuple[float, ...] = (0.999, 0.9995, 0.9998)  # The decay of each moving average of the weights.
    pretraining: Pretraining = Pretraining()
    text: TextTuning = TextTuning()
    alignment: Alignment = Alignment()

    @property
    def decay_start(self) -> int:
        """The number of steps of stage 2 that come before the learning rate's decay."""
        return self.steps - math.ceil(round(self.decay_fraction * self.steps, 6))

    def scale_to_steps(self, steps: int) -> "TrainConfig":
        """Return the recipe rescaled to `steps` steps. Both stages and every schedule keep their proportions."""

        def scale_fields(part: Any, *names: str) -> Any:
            lengths = {name: math.ceil(getattr(part, name) * steps / self.steps) for name in names}
            return replace(part, **lengths)

        return replace(
            scale_fields(self, "steps", "warmup_steps"),
            pretraining=scale_fields(self.pretraining, "steps", "warmup_steps"),
            text=scale_fields(self.text, "frozen_steps"),
            alignment=scale_fields(self.alignment, "start", "anneal_from", "anneal_to"),
        )

    def adapt_to(self, model: ModelConfig, can_align: bool) -> "TrainConfig":
        """Return the recipe for fine-tuning `model`: no stage 1, and only the losses that its parts allow."""
        alignment = self.alignment if can_align else replace(self.alignment, weight=0.0)
        text = self.text if model.text_encoder.mlm_head else replace(self.text, mlm_weight=0.0)
        pretraining = replace(self.pretraining, steps=0)
        return replace(self, model=model, pretraining=pretraining, text=text, alignment=alignment)

    def scale_rates_for_fine_tuning(self, batch_size: int) -> "TrainConfig":
        """Return the recipe with learning rates that suit converged weights, and batches of `batch_size`.

        Both optimizers normalize their updates, so a smaller batch makes equally large steps in a noisier direction.
        The square root keeps that noise constant.
        """
        scale = FINE_TUNING_RATE_SCALE * math.sqrt(min(1, max(1, batch_size) / self.batch_size))
        rates: dict[str, Any] = {name: float(f"{scale * getattr(self, name):.2g}") for name in LEARNING_RATES}
        return replace(self, **rates)


_FRACTIONS = ("decay_fraction", "uniform_times", "null_prompts", "longest_caption", "rate", "time_gap")
_AT_LEAST_ONE = ("batch_size", "mlm_every", "mean_span", "boost", "student_block", "teacher_block")


def _get_allowed_range(dotted_name: str) -> tuple[float, float]:
    name = dotted_name.rpartition(".")[2]
    if name == "logit_mean":
        return -math.inf, math.inf
    if name in _FRACTIONS:
        return 0, 1
    if name in _AT_LEAST_ONE or dotted_name == "steps" or dotted_name.startswith("model."):
        return 1, math.inf
    return 0, math.inf


def validate_config(config: TrainConfig) -> None:
    for name, value in flatten_settings(asdict(config)).items():
        low, high = _get_allowed_range(name)
        if type(value) in (int, float) and not (math.isfinite(value) and low <= value <= high):
            raise InputError(f"{name} must be from {low} to {high}, not {value}.")
    text = config.model.text_encoder
    denoiser = config.model.denoiser
    alignment = config.alignment
    rules = {
        "clip_norm must be above 0": config.clip_norm > 0,
        "emas must be different decays between 0 and 1": (
            0 < len(set(config.emas)) == len(config.emas) and all(0 < decay < 1 for decay in config.emas)
        ),
        f"alignment.student_block and alignment.teacher_block must be at most the depth, {denoiser.depth}": (
            not alignment.weight or max(alignment.student_block, alignment.teacher_block) <= denoiser.depth
        ),
        "vocab_size must be from 262 (the bytes and special tokens) to 65536": 262 <= text.vocab_size <= 65536,
        "a text encoder without mlm_head needs pretraining.steps 0 and text.mlm_weight 0": (
            text.mlm_head or not (config.pretraining.steps or config.text.mlm_weight)
        ),
        "only Aurora's denoiser and text encoder have optional parts to disable": all(
            getattr(network, name)
            for network, is_aurora in ((text, not text.pretrained), (denoiser, denoiser.backbone == "aurora"))
            if not is_aurora
            for name in list_optional_parts(network)
        ),
        "max_tokens must be at least 3": text.max_tokens >= 3,
        "the denoiser's text_width must be the text encoder's width": denoiser.text_width == text.width,
        "each width must be a multiple of 4 × heads, and heads a multiple of the key/value heads": (
            (text.pretrained or text.width % (4 * text.heads) == 0)
            and denoiser.width % (4 * denoiser.heads) == 0
            and text.heads % text.kv_heads == 0
            and denoiser.heads % denoiser.cross_kv_heads == 0
        ),
    }
    if violations := [rule for rule, is_met in rules.items() if not is_met]:
        raise InputError(f"Invalid settings: {'; '.join(violations)}.")


def build_demo_config() -> TrainConfig:
    return TrainConfig(
        model=ModelConfig(
            TextEncoderConfig(vocab_size=640, max_tokens=24, width=128, depth=3, heads=4, kv_heads=2, mlp_width=256),
            DenoiserConfig(
                channels=112, grid=6, width=192, depth=5, heads=6, mlp_width=384, text_width=128, rope_base=30.0
            ),
        ),
        steps=3500,
        batch_size=40,
        warmup_steps=100,
        decay_fraction=0.4,
        muon_lr=3e-3,
        embedding_lr=3e-3,
        adam_lr=3e-3,
        logit_mean=1.5,  # A synthetic image's layout is determined at high noise.
        uniform_times=0.2,
        emas=(0.99, 0.999),
        pretraining=Pretraining(steps=240, batch_size=128, warmup_steps=20),
        # Synthetic images have a far smaller flow loss than photographs, so the other losses are scaled by 0.1.
        text=TextTuning(frozen_steps=50, mlm_weight=0.005),
        alignment=Alignment(student_block=1, teacher_block=3, weight=0.02, start=100, anneal_from=1300, anneal_to=2200),
    )


def build_smoke_config() -> TrainConfig:
    return TrainConfig(
        model=ModelConfig(
            TextEncoderConfig(vocab_size=320, max_tokens=16, width=16, depth=2, heads=2, kv_heads=1, mlp_width=32),
            DenoiserConfig(channels=3, grid=4, width=32, depth=4, heads=4, mlp_width=32, text_width=16),
        ),
        steps=20,
        batch_size=12,
        warmup_steps=3,
        muon_lr=5e-3,
        adam_lr=5e-3,
        pretraining=Pretraining(steps=6, batch_size=12, warmup_steps=2),
        text=TextTuning(frozen_steps=3),
        alignment=Alignment(student_block=1, teacher_block=3, start=2, anneal_from=8, anneal_to=14),
    )
