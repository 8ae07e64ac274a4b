"""Generate images with the call arguments in Aurora's model card. Exports share `BasePipeline`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from aurora.checkpoints import TOKENIZER_FILE, Checkpoint, find_checkpoint
from aurora.common.devices import get_compute_dtype, use_autocast
from aurora.common.errors import InputError
from aurora.common.memory import count_parameters
from aurora.networks.codecs import Decoder, load_decoder
from aurora.networks.model import load_model
from aurora.networks.tokenizer import load_tokenizer, tokenize_prompts
from aurora.sampling.cost_model import ImageCost, LoadedModel, compile_if_worthwhile, estimate_seconds
from aurora.sampling.settings import SamplerSettings, Solver
from aurora.sampling.solver import Networks, generate_seeded_noise, sample_latents

DECODE_BATCH_SIZE = 8  # Small, because the decoder's activations are far larger than the denoiser's.
TEXT_PAD_MULTIPLE = 32  # With this padding, one compiled shape covers all of the benchmark's prompts.


@dataclass(frozen=True)
class PipelineOutput:
    images: Any  # PIL images, or a tensor or array, depending on `output_type`


class BasePipeline:
    def __init__(self, model: Networks, tokenizer: Tokenizer, codec: "Decoder") -> None:
        # The annotation is quoted so that an export's pipeline.py doesn't bundle every codec.
        self.model = model
        self.tokenizer = tokenizer
        self.codec = codec

    @property
    def device(self) -> torch.device:
        return self.model.denoiser.rope.device

    def generate_noise(self, prompts: Sequence[str], seeds: Sequence[int]) -> Tensor:
        """An image's noise depends only on its prompt and seed."""
        return generate_seeded_noise(prompts, seeds, self.model.denoiser.config.latent_shape)

    def generate(
        self, prompts: Sequence[str], seeds: Sequence[int], settings: SamplerSettings, noise: Tensor | None = None
    ) -> list[Image.Image]:
        """Generate one image for each prompt and seed. `noise` is their `generate_noise`, if that is already known."""
        noise = self.generate_noise(prompts, seeds) if noise is None else noise
        return _convert_to_pil(self._decode_latents(self.sample_latents(prompts, noise, settings)))

    def __call__(
        self,
        prompt: str | Sequence[str],
        num_inference_steps: int = SamplerSettings.steps,
        guidance_scale: float = SamplerSettings.cfg,
        shift: float = SamplerSettings.shift,
        guidance_off_below: float = SamplerSettings.guidance_off_below,
        num_images_per_prompt: int = 1,
        generator: torch.Generator | Sequence[torch.Generator] | None = None,
        latents: Tensor | None = None,
        output_type: Literal["pil", "np", "pt", "latent"] = "pil",
        return_dict: bool = True,
        solver: Solver = SamplerSettings.solver,
    ) -> PipelineOutput | tuple[Any]:
        """Generate images from text.

        Args:
            prompt: One prompt or several.
            num_inference_steps: The number of solver steps.
            guidance_scale: The classifier-free guidance scale. 1 disables guidance.
            shift: The timestep shift. Above 1, more steps are spent at high noise.
            guidance_off_below: Guidance is disabled at or below this time.
            num_images_per_prompt: The number of images for each prompt.
            generator: The source of the initial noise: one generator, or one for each image.
            latents: The initial noise, (images, channels, grid, grid). It overrides `generator`.
            output_type: PIL images, a NumPy array or tensor of pixels in [0, 1], or undecoded latents.
            return_dict: If false, return the tuple `(images,)`.
            solver: The ODE solver.

        Returns:
            An object whose `images` attribute has the images, in the order of the prompts.
        """
        settings = SamplerSettings(num_inference_steps, guidance_scale, shift, guidance_off_below, solver)
        texts = [prompt] if isinstance(prompt, str) else prompt
        prompts = [text for text in texts for _ in range(num_images_per_prompt)]
        if not prompts:
            raise InputError("prompt must be non-empty, and num_images_per_prompt must be at least 1.")
        if output_type not in ("pil", "np", "pt", "latent"):
            raise InputError(f"output_type must be pil, np, pt or latent, not {output_type!r}.")
        shape = self.model.denoiser.config.latent_shape
        if latents is None:
            generators = generator if isinstance(generator, Sequence) else [generator] * len(prompts)
            noise = [torch.randn(shape, generator=g, device=g.device if g else "cpu") for g in generators]
            latents = torch.stack(noise)
        if latents.shape != (len(prompts), *shape):
            raise InputError(f"latents or generator gives shape {tuple(latents.shape)}, not {(len(prompts), *shape)}.")

        images: Any = self.sample_latents(prompts, latents, settings)
        if output_type != "latent":
            images = self._decode_latents(images)
        if output_type == "pil":
            images = _convert_to_pil(images)
        elif output_type == "np":
            images = images.permute(0, 2, 3, 1).cpu().numpy()
        return PipelineOutput(images) if return_dict else (images,)

    def sample_latents(self, prompts: Sequence[str], noise: Tensor, settings: SamplerSettings) -> Tensor:
        """Denoise `noise` into latents. Both are (prompts, channels, grid, grid)."""
        max_tokens = self.model.text_encoder.config.max_tokens
        ids, mask = tokenize_prompts(self.tokenizer, prompts, max_tokens, TEXT_PAD_MULTIPLE)
        return sample_latents(self.model, ids.to(self.device), mask.to(self.device), noise.to(self.device), settings)

    @torch.inference_mode()
    def _decode_latents(self, latents: Tensor) -> Tensor:
        """Decode to pixels in [0, 1], (batch, 3, height, width)."""
        with use_autocast(latents.device):
            pixels = torch.cat([self.codec.decode(part) for part in latents.split(DECODE_BATCH_SIZE)]).float()
        if not (latents.isfinite().all() and pixels.isfinite().all()):
            raise InputError("Sampling produced NaN or infinite values. Check the weights and the guidance scale.")
        return (pixels + 1) / 2


def _convert_to_pil(pixels: Tensor) -> list[Image.Image]:
    arrays = (pixels * 255).round().byte().permute(0, 2, 3, 1).cpu().numpy()  # (batch, height, width, 3)
    return [Image.fromarray(array) for array in arrays]


class AuroraPipeline(BasePipeline):
    """The native pipeline, which loads a training run's checkpoint."""

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        model = load_model(checkpoint.config, checkpoint.weights)
        tokenizer = load_tokenizer(checkpoint.run_directory / TOKENIZER_FILE)
        return cls(model, tokenizer, load_decoder(checkpoint.config, checkpoint.decoder))

    @classmethod
    def from_run(
        cls, run: str | Path, ckpt: str | None = None, step: int | None = None, vae: str | Path | None = None
    ) -> Self:
        """Load a checkpoint of a training run.

        Args:
            run: The run directory.
            ckpt: The name of the weights: "raw", or an EMA such as "ema0.999". Defaults to the recommended weights.
            step: The checkpoint's step. Defaults to the last.
            vae: A decoder to use instead of the run's: "taef2", "flux2", a Hub name or a directory.

        Returns:
            The pipeline, on the CPU.
        """
        return cls.from_checkpoint(find_checkpoint(Path(run), ckpt, step, vae))

    def to(self, device: str | torch.device) -> Self:
        for module in (self.model.text_encoder, self.model.denoiser, self.codec):
            module.to(device)
        return self

    def compile_for_job(self, image_count: int, steps: int) -> bool:
        """Compile the denoiser's blocks if the job is large enough, and return whether it is."""
        flops = image_count * self._estimate_image_flops(SamplerSettings(steps=steps))
        return compile_if_worthwhile(self.model.denoiser.blocks, flops, self.device)

    def prepare_job(self, image_count: int, settings: SamplerSettings) -> LoadedModel:
        """Compile if the job is large enough, and estimate the cost of each image."""
        compiled = self.compile_for_job(image_count, settings.steps)
        dtype = get_compute_dtype(self.device)
        flops = self._estimate_image_flops(settings)
        cost = ImageCost(flops, estimate_seconds(flops, self.device, dtype), dtype)
        generate = partial(self.generate, settings=settings)
        return LoadedModel(
            generate,
            cost,
            compiled,
            prepare=lambda *batch: {"noise": self.generate_noise(*batch)},
            returns_new_images=True,
        )

    def _estimate_image_flops(self, settings: SamplerSettings) -> float:
        pass_count = settings.steps if settings.cfg == 1 else 2 * settings.steps  # Guidance doubles the batch.
        return 2 * count_parameters(self.model.denoiser.blocks) * self.model.denoiser.config.tokens * pass_count
