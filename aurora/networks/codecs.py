"""Codecs between latents and pixels in [-1, 1]: diffusers autoencoders, the demo's cell codec, and TAEF2."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from aurora.common.errors import InputError
from aurora.networks.config import CELL_CODEC, MODEL_FILES, TAEF2_FILE, ModelConfig
from aurora.networks.pretrained import is_taef2

TAEF2_WIDTH = 64
TAEF2_LATENT_BOUND = 3  # TAEF2 limits its input to this magnitude, with tanh.


class Autoencoder(nn.Module):
    """A diffusers autoencoder, with the latent scaling of its own pipelines. Encoding returns the posterior's mode."""

    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae.eval().requires_grad_(False)
        self.packing = 2 if hasattr(vae, "bn") else 1  # FLUX.2 packs 2×2 latent pixels, then applies a BatchNorm

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        import diffusers

        name = json.loads((directory / MODEL_FILES[0]).read_bytes()).get("_class_name")
        if name not in ("AutoencoderKLFlux2", "AutoencoderKL", "AutoencoderDC"):
            raise InputError(f"The autoencoder in {directory} is {name}, not FLUX.2's, the Flux VAE or DC-AE.")
        vae, info = getattr(diffusers, name).from_pretrained(directory, use_safetensors=True, output_loading_info=True)
        if missing := sorted(info["missing_keys"]):
            raise InputError(f"The autoencoder in {directory} lacks weights such as {missing[0]}.")
        return cls(vae)

    @property
    def channels(self) -> int:
        return self.packing**2 * self.vae.config.latent_channels

    @property
    def stride(self) -> int:
        """The downsampling factor from pixels to latents."""
        levels = self.vae.config.get("encoder_block_out_channels") or self.vae.config.block_out_channels
        return self.packing * 2 ** (len(levels) - 1)

    def _get_mean_and_std(self) -> tuple[Tensor | float, Tensor | float]:
        config = self.vae.config
        if self.packing == 1:
            return config.get("shift_factor") or 0.0, 1 / config.scaling_factor
        norm = self.vae.bn
        return norm.running_mean[:, None, None], (norm.running_var[:, None, None] + config.batch_norm_eps).sqrt()

    def encode(self, pixels: Tensor) -> Tensor:
        mean, std = self._get_mean_and_std()
        [posterior] = self.vae.encode(pixels, return_dict=False)
        latents = posterior if isinstance(posterior, Tensor) else posterior.mode()
        return (F.pixel_unshuffle(latents, self.packing) - mean) / std

    def decode(self, latents: Tensor) -> Tensor:
        mean, std = self._get_mean_and_std()
        return self.vae.decode(F.pixel_shuffle(latents * std + mean, self.packing)).sample.clamp(-1, 1)


class CellCodec(nn.Module):
    """A linear codec with one token for each square cell of the image.

    A token holds the principal components of the cell's difference from an empty cell.
    """

    basis: Tensor  # (channels, 3, cell, cell), orthonormal
    empty: Tensor  # (3, cell, cell)
    scale: Tensor

    def __init__(self, basis: Tensor, empty: Tensor, scale: Tensor) -> None:
        super().__init__()
        for name, value in {"basis": basis, "empty": empty, "scale": scale}.items():
            # Round to float16, as `save_weights` does, so that a fitted codec equals its saved copy.
            self.register_buffer(name, value.half().float().contiguous())

    @classmethod
    def fit_to_cells(cls, cells: Tensor, empty: Tensor, channels: int) -> Self:
        """Fit to cells (n, 3, cell, cell), scaled so that their latents have a mean square of 1."""
        _, singular_values, basis = torch.linalg.svd((cells - empty).flatten(1), full_matrices=False)
        scale = (singular_values[:channels].square().mean() / len(cells)).sqrt()
        return cls(basis[:channels].unflatten(1, empty.shape), empty, scale)

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls(**load_file(path))

    def save_weights(self, path: Path) -> None:
        save_file({name: value.half() for name, value in self.state_dict().items()}, path)

    @property
    def channels(self) -> int:
        return len(self.basis)

    @property
    def stride(self) -> int:
        return self.empty.shape[-1]

    def encode(self, pixels: Tensor) -> Tensor:
        cells = F.pixel_unshuffle(pixels, self.stride).movedim(1, -1)  # (batch, rows, columns, 3 × cell²)
        return ((cells - self.empty.flatten()) @ self.basis.flatten(1).T / self.scale).movedim(-1, 1)

    def decode(self, latents: Tensor) -> Tensor:
        cells = latents.movedim(1, -1) * self.scale @ self.basis.flatten(1) + self.empty.flatten()
        return F.pixel_shuffle(cells.movedim(-1, 1), self.stride).clamp(-1, 1)


def _build_conv(in_channels: int = TAEF2_WIDTH, out_channels: int = TAEF2_WIDTH, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, bias=bias)


class _ResidualBlock(nn.Module):
    def __init__(self, has_norm_branch: bool = False) -> None:
        super().__init__()
        self.conv = nn.Sequential(_build_conv(), nn.ReLU(), _build_conv(), nn.ReLU(), _build_conv())
        self.pool: nn.Module | None = None  # The attribute names are those of the published tensors.
        if has_norm_branch:
            branch_channels = 4 * TAEF2_WIDTH
            self.pool = nn.Sequential(
                nn.Conv2d(TAEF2_WIDTH, branch_channels, kernel_size=1, bias=False),
                nn.GroupNorm(4, branch_channels),
                nn.ReLU(),
                nn.Conv2d(branch_channels, TAEF2_WIDTH, kernel_size=1, bias=False),
            )

    def forward(self, hidden: Tensor) -> Tensor:
        if self.pool is not None:
            hidden = hidden + self.pool(hidden)
        return F.relu(hidden + self.conv(hidden))


class Taef2Decoder(nn.Module):
    """The decoder of Ollin Boer Bohan's small approximation of FLUX.2's autoencoder. It takes the same latents."""

    channels = 128

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = [_build_conv(in_channels=self.channels // 4), nn.ReLU()]
        for level in range(3):
            layers += [_ResidualBlock(has_norm_branch=level == 0) for _ in range(3)]
            layers += [nn.Upsample(scale_factor=2), _build_conv(bias=False)]
        self.layers = nn.Sequential(*layers, _ResidualBlock(), _build_conv(out_channels=3))

    @classmethod
    def from_file(cls, path: Path) -> Self:
        prefix = "decoder."  # The published file also contains an encoder.
        state = {name.removeprefix(prefix): value for name, value in load_file(path).items() if name.startswith(prefix)}
        decoder = cls()
        decoder.load_state_dict(state, strict=True)
        return decoder.eval().requires_grad_(False)

    def decode(self, latents: Tensor) -> Tensor:
        """Map latents (batch, 128, height, width) to pixels in [-1, 1], (batch, 3, 16 × height, 16 × width)."""
        unpacked = F.pixel_shuffle(latents, 2)
        pixels = self.layers(TAEF2_LATENT_BOUND * (unpacked / TAEF2_LATENT_BOUND).tanh())
        return 2 * pixels.clamp(0, 1) - 1


Codec = Autoencoder | CellCodec
Decoder = Codec | Taef2Decoder


@contextmanager
def _translate_load_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, RuntimeError, SafetensorError) as error:
        raise InputError(f"Cannot load the codec {path}: {error!s:.400}") from error


def load_codec(name: str, path: Path) -> Codec:
    if is_taef2(path):
        raise InputError("TAEF2 is supported for decoding only. Encode with flux2, whose latents it decodes.")
    with _translate_load_errors(path):
        return CellCodec.from_file(path) if name == CELL_CODEC else Autoencoder.from_directory(path)


def load_decoder(config: ModelConfig, path: Path) -> Decoder:
    """Load the codec or TAEF2 at `path`, and check that it decodes the model's latents."""
    name = config.decoder_name
    latent_channels = config.denoiser.channels
    with _translate_load_errors(path):
        decoder = Taef2Decoder.from_file(path / TAEF2_FILE) if is_taef2(path) else load_codec(name, path)
    if decoder.channels != latent_channels:
        raise InputError(f"{name} decodes latents of {decoder.channels} channels, but the model has {latent_channels}.")
    return decoder
