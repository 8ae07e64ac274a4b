"""The diffusers classes of an export. `bundle_source` writes each to a file, with the definitions that it needs."""

import json
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from diffusers import DiffusionPipeline
from safetensors.torch import load_file
from torch import Tensor, nn

from aurora.networks.codecs import Autoencoder, CellCodec, Taef2Decoder
from aurora.networks.config import MODEL_FILES, DenoiserConfig, TextEncoderConfig
from aurora.networks.denoiser import Denoiser
from aurora.networks.text_encoder import TextEncoder
from aurora.sampling.pipeline import BasePipeline


class Component(nn.Module):
    """The methods and properties that diffusers requires of a pipeline's custom modules."""

    @classmethod
    def from_stored(cls, config: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
        """Construct the module that `state` is then loaded into."""
        return cls()

    @classmethod
    def from_pretrained(cls, directory: str, torch_dtype: torch.dtype | None = None, **_: Any) -> nn.Module:
        config_path, weights_path = (Path(directory) / name for name in MODEL_FILES)
        state = load_file(weights_path)
        module = cls.from_stored(json.loads(config_path.read_bytes()), state)
        module.load_state_dict(state, strict=True)
        for parameter in module.parameters():  # Only parameters are cast, so the rotary tables stay in float32.
            parameter.data = parameter.data.to(torch_dtype or torch.float32)
        return module.eval()

    @property
    def device(self) -> torch.device:
        return next(iter(self.state_dict().values())).device

    @property
    def dtype(self) -> torch.dtype:
        return next(iter(self.state_dict().values())).dtype


class AuroraTextEncoder(Component, TextEncoder):
    @classmethod
    def from_stored(cls, config: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
        return cls(TextEncoderConfig(**config))


class AuroraTransformer(Component, Denoiser):
    @classmethod
    def from_stored(cls, config: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
        return cls(DenoiserConfig(**config))


class AuroraCellCodec(Component, CellCodec):
    @classmethod
    def from_stored(cls, config: dict[str, Any], state: dict[str, Tensor]) -> nn.Module:
        return cls(**state)


class AuroraTaef2Decoder(Component, Taef2Decoder):
    """TAEF2 has a fixed architecture, so its config is empty."""


class AuroraIMG2Pipeline(DiffusionPipeline):
    def __init__(self, tokenizer: Any, text_encoder: Any, transformer: Any, vae: Any) -> None:
        super().__init__()
        self.register_modules(tokenizer=tokenizer, text_encoder=text_encoder, transformer=transformer, vae=vae)

    @wraps(BasePipeline.__call__)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        networks: Any = SimpleNamespace(text_encoder=self.text_encoder, denoiser=self.transformer)
        codec = Autoencoder(self.vae) if hasattr(self.vae, "config") else self.vae
        dtype = self.transformer.dtype
        # Half-precision weights need autocast on every device, including those that would compute in float32.
        with torch.autocast(self.transformer.rope.device.type, torch.bfloat16, enabled=dtype != torch.float32):
            return BasePipeline(networks, self.tokenizer.backend_tokenizer, codec)(*args, **kwargs)
