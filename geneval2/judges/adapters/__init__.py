"""The registry of model families. To add a family, subclass `ModelAdapter` and list it here."""

from geneval2.judges.adapters.base import ModelAdapter
from geneval2.judges.adapters.qwen import Qwen3VLAdapter, Qwen3VLMoeAdapter, Qwen25VLAdapter
from geneval2.judges.adapters.smolvlm import SmolVLMAdapter

# The keys are values of `model_type` in config.json.
ADAPTERS: dict[str, ModelAdapter] = {
    "qwen3_vl": Qwen3VLAdapter(),
    "qwen3_vl_moe": Qwen3VLMoeAdapter(),
    "qwen2_5_vl": Qwen25VLAdapter(),
    "idefics3": SmolVLMAdapter(),
    "smolvlm": SmolVLMAdapter(),
}
DEFAULT_ADAPTER = ModelAdapter()


def format_packed_families() -> str:
    """List the families that support the packed backend and weight streaming, for error messages."""
    return ", ".join(dict.fromkeys(adapter.label for adapter in ADAPTERS.values() if adapter.supports_packing))
