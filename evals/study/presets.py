"""Presets for an architecture study: the settings that all variants share, and what each variant changes."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, cast, get_args

from aurora.common.errors import InputError
from aurora.networks.config import CELL_CODEC, BackboneName, DenoiserConfig, ModelConfig, TextEncoderConfig
from aurora.training import config as recipes
from aurora.training.config import Alignment, Pretraining, TrainConfig
from geneval2.judges.answer_rules import DEMO_JUDGE, OFFICIAL_JUDGE

Axis = Literal["backbone", "text-encoder", "autoencoder"]
BUILTIN_TEXT_ENCODER = "aurora"
MLP_RATIOS = {"aurora": 3, "prx": 3.5}  # These two have gated MLPs. The others have plain ones, with a ratio of 4.
_DEFAULT_VALUES: dict[Axis, tuple[str, ...]] = {
    "backbone": get_args(BackboneName),
    "text-encoder": ("t5-small", "t5gemma"),
    "autoencoder": ("flux", "dc-ae"),
}
_NO_ALIGNMENT = Alignment(weight=0)  # Photoroom's PRX post used no representation alignment.


@dataclass(frozen=True)
class Variant:
    name: str
    config: TrainConfig
    codec: str


@dataclass(frozen=True)
class Preset:
    recipe: TrainConfig
    codec: str
    image_size: int  # The side of the autoencoder's input, in pixels.
    sampler_steps: int
    judge: str | None
    prompt_count: int | None  # The number of synthetic prompts. None means the official prompts.
    checkpoint_every: int
    compile: bool = False
    # All variants are timed at one micro-batch size, or their speed and memory would only reflect different sizes.
    timed_micro_batch: int | None = None
    image_count: int | None = None  # The number of held-out images for FID and CMMD. None means all.

    def build_variants(self, axis: Axis, values: tuple[str, ...]) -> list[Variant]:
        values = values or _DEFAULT_VALUES[axis]
        names = [Path(value).name for value in values]
        if len(set(names)) < len(names):
            raise InputError(f"--values must have distinct names, got: {', '.join(names)}.")
        unknown = [value for value in values if value not in _DEFAULT_VALUES[axis]]
        if axis == "backbone" and unknown:
            raise InputError(f"--values: no backbone {unknown[0]!r}. Choose from {', '.join(_DEFAULT_VALUES[axis])}.")
        variants = []
        for name, value in zip(names, values, strict=True):
            text = self.recipe.model.text_encoder
            if axis == "text-encoder":
                text = replace(text, pretrained="" if value == BUILTIN_TEXT_ENCODER else value)
            backbone = cast(BackboneName, value if axis == "backbone" else "prx")
            model = ModelConfig(text, replace_backbone(self.recipe.model.denoiser, backbone))
            codec = value if axis == "autoencoder" else self.codec
            variants.append(Variant(name, replace(self.recipe, model=model), codec))
        return variants


def replace_backbone(denoiser: DenoiserConfig, name: BackboneName) -> DenoiserConfig:
    """Change the backbone, and keep the depth, width and heads.

    Each backbone has its own MLP ratio, and only Aurora uses grouped-query cross-attention.
    """
    cross_kv_heads = denoiser.cross_kv_heads if name == "aurora" else denoiser.heads
    mlp_width = int(MLP_RATIOS.get(name, 4) * denoiser.width)
    return replace(denoiser, backbone=name, mlp_width=mlp_width, cross_kv_heads=cross_kv_heads)


def build_prx_preset() -> Preset:
    """Use the sizes from Photoroom's PRX post. It gives no step count or optimizer, so those are our choice."""
    text = TextEncoderConfig(max_tokens=256, width=2304, heads=9, kv_heads=3, pretrained="t5gemma")
    denoiser = DenoiserConfig(
        channels=16, grid=32, patch=2, width=1792, depth=16, heads=28, cross_kv_heads=7, text_width=2304
    )
    recipe = TrainConfig(
        ModelConfig(text, denoiser), steps=100_000, batch_size=256, emas=(0.999,), alignment=_NO_ALIGNMENT
    )
    return Preset(
        recipe,
        codec="flux",
        image_size=256,
        sampler_steps=50,
        judge=OFFICIAL_JUDGE,
        prompt_count=None,
        checkpoint_every=5000,
        compile=True,
        timed_micro_batch=16,
    )


def build_cpu_preset() -> Preset:
    demo = recipes.build_demo_config()
    text = replace(demo.model.text_encoder, width=64, depth=2, mlp_width=128)
    # As in the full-size Aurora, a token has about a quarter as many channels as the network is wide.
    model = ModelConfig(text, replace(demo.model.denoiser, channels=32, width=128, depth=4, heads=4, text_width=64))
    recipe = replace(demo, model=model, batch_size=32, emas=(0.99,), alignment=_NO_ALIGNMENT).scale_to_steps(1400)
    return Preset(
        recipe,
        codec=CELL_CODEC,
        image_size=256,
        sampler_steps=20,
        judge=DEMO_JUDGE,
        prompt_count=24,
        checkpoint_every=500,
        image_count=256,
    )


def build_smoke_preset() -> Preset:
    recipe = replace(
        recipes.build_smoke_config(), steps=6, emas=(0.9,), alignment=_NO_ALIGNMENT, pretraining=Pretraining(steps=0)
    )
    return Preset(
        recipe, codec=CELL_CODEC, image_size=64, sampler_steps=2, judge=None, prompt_count=8, checkpoint_every=3
    )


PRESETS = {"smoke": build_smoke_preset, "cpu": build_cpu_preset, "prx": build_prx_preset}
