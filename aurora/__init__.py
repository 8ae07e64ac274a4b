"""AuroraIMG2-100M as a library: text encoder, denoiser, sampler, codecs, pipeline and trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from aurora.networks.denoiser import Denoiser
    from aurora.networks.text_encoder import TextEncoder
    from aurora.sampling.pipeline import AuroraPipeline

__all__ = ["AuroraPipeline", "Denoiser", "TextEncoder"]
_MODULES = {
    "AuroraPipeline": "sampling.pipeline",
    "Denoiser": "networks.denoiser",
    "TextEncoder": "networks.text_encoder",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `--help` and the reports never wait for torch.
    if name not in _MODULES:
        raise AttributeError(f"module 'aurora' has no attribute {name!r}")
    return getattr(import_module(f"aurora.{_MODULES[name]}"), name)
