"""Read the sizes, tokenizer and tensors of a release in the diffusers layout, without running its code."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch import Tensor

from aurora.common.errors import InputError
from aurora.common.files import read_json
from aurora.common.hashing import hash_files
from aurora.common.hub import download_snapshot
from aurora.common.records import parse_record
from aurora.networks.config import MODEL_FILES, DenoiserConfig, TextEncoderConfig
from aurora.networks.tokenizer import BOS, EOS, MASK, NULL, PAD, SPECIAL_TOKENS, load_tokenizer

TEXT_ENCODER = "text_encoder"
TRANSFORMER = "transformer"
VAE = "vae"
INDEX_FILE = "model_index.json"
DOWNLOAD_PATTERNS = ["*.py", INDEX_FILE, "*/*.py", "*/*.json", "*/*.safetensors"]
DOWNLOAD_HINT = "A downloaded copy of the release can be passed as a directory."

# Our config's field for each key of the 50M's config.json files that is named differently.
FIELD_BY_KEY = {
    "dim": "width",
    "mlp_hidden": "mlp_width",
    "text_dim": "text_width",
    "latent_channels": "channels",
    "latent_size": "grid",
}
# The other keys of those files, with the values that our modules implement.
FIXED_VALUES = {
    "pad_id": PAD,
    "bos_id": BOS,
    "eos_id": EOS,
    "null_id": NULL,
    "mask_id": MASK,
    "latent_layout": "flux2_pipeline",
}
# Every key of the 50M's config.json files. Any other key may select behavior that we don't implement.
PREVIEW_KEYS = {*FIELD_BY_KEY, *FIXED_VALUES, "depth", "heads", "kv_heads", "head_dim", "vocab_size", "max_tokens"}
# The published models, by the width and depth of their denoisers.
PUBLISHED_MODELS = {(640, 8): "AuroraIMG2-50M-Preview", (512, 24): "AuroraIMG2-100M"}


@dataclass(frozen=True)
class Release:
    name: str  # The Hub name, or the directory's name.
    directory: Path
    revision: str | None  # The Hub commit.

    @property
    def has_pipeline_code(self) -> bool:
        return all((self.directory / name).is_file() for name in ("pipeline.py", INDEX_FILE))

    def read_index(self) -> dict[str, Any]:
        path = self.directory / INDEX_FILE
        return parse_record(dict[str, Any], read_json(path), path) if path.exists() else {}

    def read_component_config(self, component: str) -> dict[str, Any]:
        """Return a component's config.json, without the keys that diffusers adds."""
        path = self.directory / component / MODEL_FILES[0]
        if not path.is_file():
            raise InputError(f"{self.name} is not an Aurora release: {path} is missing.")
        config = parse_record(dict[str, Any], read_json(path), path)
        for key in config.keys() & FIXED_VALUES.keys():
            if config[key] != FIXED_VALUES[key]:
                raise InputError(f"{path}: {key} is {config[key]!r}, but only {FIXED_VALUES[key]!r} is implemented.")
        return {key: value for key, value in config.items() if not key.startswith("_")}

    def has_only_preview_keys(self) -> bool:
        return all(self.read_component_config(name).keys() <= PREVIEW_KEYS for name in (TEXT_ENCODER, TRANSFORMER))

    def read_sizes[C: (TextEncoderConfig, DenoiserConfig)](self, component: str, defaults: C) -> C:
        """Return `defaults` with the sizes in the component's config.json. Optional parts stay enabled."""
        size_names = {field.name for field in fields(defaults) if field.type in (int, float)}
        stored = {FIELD_BY_KEY.get(key, key): value for key, value in self.read_component_config(component).items()}
        sizes = {name: value for name, value in stored.items() if name in size_names}
        path = self.directory / component / MODEL_FILES[0]
        for name, value in sizes.items():
            expected_type = type(getattr(defaults, name))
            if not (type(value) in (int, expected_type) and value > 0):
                raise InputError(f"{path}: {name} must be a positive {expected_type.__name__}, not {value!r}.")
        return replace(defaults, **sizes)

    def load_tensors(self, component: str) -> dict[str, Tensor]:
        paths = self._list_weights_files(component)
        try:
            return {name: tensor for path in paths for name, tensor in load_file(path).items()}
        except SafetensorError as error:
            raise InputError(f"The weights in {self.directory / component} are corrupt: {error}") from error

    def hash_weights(self) -> str:
        return hash_files([*self._list_weights_files(TEXT_ENCODER), *self._list_weights_files(TRANSFORMER)])

    def _list_weights_files(self, component: str) -> list[Path]:
        """List the component's weights file or its shards. A variant, such as NAME.fp16.safetensors, is excluded."""
        paths = sorted(path for path in (self.directory / component).glob("*.safetensors") if "." not in path.stem)
        if not paths:
            raise InputError(f"{self.name} has no weights: {self.directory / component / MODEL_FILES[1]} is missing.")
        return paths

    def convert_tokenizer(self) -> Tokenizer:
        """Return the release's tokenizer in the form that `encode_prompts` expects.

        The release's pipeline collapses whitespace, and adds a leading space and the start and end tokens, in its own
        code. Here the tokenizer does the first two, and `encode_prompts` the third.
        """
        path = self.directory / "tokenizer" / "tokenizer.json"
        spec = json.loads(load_tokenizer(path).to_str())
        added_tokens = {token["id"]: token for token in spec["added_tokens"]}
        if spec["model"]["type"] != "BPE" or not added_tokens.keys() >= set(range(len(SPECIAL_TOKENS))):
            raise InputError(f"{path} must be a BPE tokenizer whose first {len(SPECIAL_TOKENS)} tokens are special.")
        vocabulary = spec["model"]["vocab"]
        for token_id, content in enumerate(SPECIAL_TOKENS):
            vocabulary.pop(added_tokens[token_id]["content"], None)
            vocabulary[content] = token_id
            added_tokens[token_id]["content"] = content
        spec["model"]["unk_token"] = SPECIAL_TOKENS[1]

        # Python's str.split also splits at U+001C to U+001F.
        collapse = {"type": "Replace", "pattern": {"Regex": r"[\s\x1c-\x1f]+"}, "content": " "}
        strip = {"type": "Strip", "strip_left": True, "strip_right": True}
        normalizers = [collapse, strip, *filter(None, [spec["normalizer"]])]
        spec["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
        if (spec["pre_tokenizer"] or {}).get("type") == "ByteLevel":
            spec["pre_tokenizer"]["add_prefix_space"] = True
        return Tokenizer.from_str(json.dumps(spec | {"post_processor": None, "padding": None, "truncation": None}))


def find_release(name: str, revision: str | None = None) -> Release:
    """Find a release in a directory, or download it from the Hub."""
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Pass the release's Hub name, or the directory that has {TRANSFORMER}/.")
    if not Path(name).is_dir():
        directory = download_snapshot(name, "the release", DOWNLOAD_PATTERNS, revision, DOWNLOAD_HINT)
        return Release(name, directory, revision=directory.name)
    if revision:
        raise InputError(f"--revision has no effect with the directory {name}. Remove it.")
    return Release(Path(name).resolve().name, Path(name), revision=None)
