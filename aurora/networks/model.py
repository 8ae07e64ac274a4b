"""The text encoder and the denoiser as one module, and the saving and strict loading of its weights."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from aurora.common.errors import InputError
from aurora.common.files import write_atomically
from aurora.networks.backbone import Backbone
from aurora.networks.config import ModelConfig
from aurora.networks.denoiser import Denoiser
from aurora.networks.study_backbones import PRX, DiT, DiTAir, MMDiT, UViT
from aurora.networks.text_encoder import FrozenTextEncoder, TextEncoder


def build_backbone(config: ModelConfig) -> Backbone:
    if config.denoiser.backbone == "uvit":
        return UViT(config.denoiser, config.text_encoder.max_tokens)
    classes = {"aurora": Denoiser, "dit": DiT, "mmdit": MMDiT, "dit-air": DiTAir, "prx": PRX}
    return classes[config.denoiser.backbone](config.denoiser)


class Aurora(nn.Module):
    def __init__(self, config: ModelConfig = ModelConfig()) -> None:
        super().__init__()
        self.config = config
        encoder_class = FrozenTextEncoder if config.text_encoder.pretrained else TextEncoder
        self.text_encoder: TextEncoder | FrozenTextEncoder = encoder_class(config.text_encoder)
        self.denoiser = build_backbone(config)


def save_states(directory: Path, states: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Create `directory` atomically, with one safetensors file for each named state."""
    with write_atomically(directory) as partial_directory:
        for name, state in states.items():
            path = partial_directory / f"{name}.safetensors"
            path.parent.mkdir(parents=True, exist_ok=True)
            save_file({key: value.contiguous() for key, value in state.items()}, path)


def load_model(config: ModelConfig, weights: Path) -> Aurora:
    model = Aurora(config)
    try:
        state = load_file(weights)
        model.load_state_dict(state, strict=True)
    except RuntimeError as error:
        raise InputError(f"{weights} doesn't match the model's config: {str(error)[:400]}") from error
    for name, value in state.items():
        if not value.isfinite().all():
            raise InputError(f"{weights} has NaN or infinite values in {name}. Use an earlier step.")
    return model.eval()
