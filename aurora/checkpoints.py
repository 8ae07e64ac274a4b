"""The layout of a training run's directory, and checkpoint lookup. This module doesn't import torch.

RUN/model.json, tokenizer.json, codec.safetensors (the cell codec only), vae/ and decoder/ (a converted release only)
RUN/checkpoints/step-N/raw.safetensors, ema0.999.safetensors, ...
"""

import math
import re
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from aurora.common.errors import InputError
from aurora.common.files import read_json, write_json
from aurora.common.hashing import hash_files
from aurora.common.records import parse_record, to_json
from aurora.migrations import infer_trained_on_synthetic
from aurora.networks.config import (
    AUTOENCODERS,
    CELL_CODEC,
    DenoiserConfig,
    ModelConfig,
    TextEncoderConfig,
    serialize_config,
)
from aurora.networks.pretrained import fetch_autoencoder, find_text_encoder, is_taef2, list_codec_files

FORMAT_VERSION = 1
CONFIG_FILE = "model.json"
SETTINGS_FILE = "training.json"
TOKENIZER_FILE = "tokenizer.json"
CODEC_FILE = "codec.safetensors"
RESUME_STATE = "resume/state"  # In a subdirectory, so that every top-level file of a checkpoint is a set of weights.
RELEASED_EMA_DECAY = 0.999  # The EMA that Aurora's authors released.
RELEASED_WEIGHTS = f"ema{RELEASED_EMA_DECAY}"
MIN_EMA_TIME_CONSTANTS = 3  # In units of 1 / (1 - decay) steps. In a shorter run, the first steps still affect an EMA.
# The keys of an export's model_index.json that store a checkpoint's notice and marks.
NOTICE_KEY = "_notice"
DECODER_KEY = "_substitute_decoder"
TRAINED_ON_BENCHMARK_KEY = "_trained_on_benchmark"
DEMO_RUN = Path(__file__).parent / "demo"
DEMO_NOTICE = (  # Stored in PNG files and exports, and compared with them: never reword it.
    "Demo: a small model trained on drawn scenes in the benchmark's own vocabulary. "
    "Its scores are not comparable with published ones."
)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The release from which aurora.convert wrote a run."""

    release: str  # The Hub name, or the directory's name.
    revision: str | None = None  # The Hub commit.
    sha256: str  # The checksum of the weights files.
    model: str | None = None  # The published model with the same sizes, if there is one.
    verified: bool  # Whether the release's pipeline was run, and matched our modules.


@dataclass(frozen=True)
class Checkpoint:
    run_directory: Path
    step: int
    name: str
    config: ModelConfig
    trained_on_synthetic: bool = False  # Whether the weights were ever trained on synthetic images.
    origin: Origin | None = None
    trained_on_benchmark: bool = False  # Whether the weights were ever trained on GenEval 2's prompts.

    @cached_property
    def decoder(self) -> Path:
        return find_codec(self.run_directory, self.config.decoder_name)

    @property
    def substitute_decoder(self) -> str | None:
        """A short name for the decoder, if it is not the one that the model was trained for."""
        return "TAEF2" if is_taef2(self.decoder) else Path(self.config.decoder).name or None

    @property
    def marks(self) -> dict[str, Any]:
        """The properties that make scores incomparable with published ones. Each generated PNG stores them."""
        return {"trained_on_benchmark": self.trained_on_benchmark, "substitute_decoder": self.substitute_decoder}

    @property
    def weights(self) -> Path:
        return get_step_directory(self.run_directory, self.step) / f"{self.name}.safetensors"

    @property
    def notice(self) -> str | None:
        return DEMO_NOTICE if self.trained_on_synthetic else None

    @property
    def has_cell_codec(self) -> bool:
        return self.config.codec == CELL_CODEC

    def list_files(self) -> list[Path]:
        """List the files that, together with the sizes in the config, determine the generated images."""
        frozen = self.config.text_encoder.pretrained
        text = sorted(find_text_encoder(frozen).glob("*.safetensors")) if frozen else []
        return [self.weights, self.run_directory / TOKENIZER_FILE, *list_codec_files(self.decoder), *text]


def get_step_directory(run_directory: Path, step: int) -> Path:
    return run_directory / "checkpoints" / f"step-{step}"


def list_saved_steps(run_directory: Path) -> list[int]:
    matches = (re.fullmatch(r"step-(\d+)", path.name) for path in run_directory.glob("checkpoints/step-*"))
    return sorted(int(match[1]) for match in matches if match)


def _resolve_step(run_directory: Path, step: int | None) -> int:
    steps = list_saved_steps(run_directory)
    if not steps:
        raise InputError(f"{run_directory} has no checkpoints/step-N directory.")
    if step is not None and step not in steps:
        raise InputError(f"{run_directory} has no step {step}. It has: {', '.join(map(str, steps))}.")
    return steps[-1] if step is None else step


def list_saved_weights(run_directory: Path, step: int | None = None) -> list[str]:
    """List the names of the weights at `step`, which defaults to the last."""
    step_directory = get_step_directory(run_directory, _resolve_step(run_directory, step))
    return sorted(path.stem for path in step_directory.glob("*.safetensors"))


def read_settings(run_directory: Path) -> dict[str, Any]:
    """Return the contents of training.json, or an empty dict if the directory contains only a model."""
    path = run_directory / SETTINGS_FILE
    try:
        return parse_record(dict[str, Any], read_json(path), path) if path.exists() else {}
    except InputError as error:
        raise InputError(f"{error} Restore that file, or start a new run with --init and --init-ckpt.") from error


def recommend_weights(run_directory: Path, step: int | None = None) -> str:
    """Return the EMA whose decay is nearest to 0.999 among those that the run is long enough for, or else "raw".

    This uses the run's planned length, so that every step gets the same result.
    """
    names = list_saved_weights(run_directory, step)
    length = parse_record(float, read_settings(run_directory).get("steps", 1e18), run_directory / SETTINGS_FILE)
    decays = {name: float(name[3:]) for name in names if re.fullmatch(r"ema0\.\d+", name)}
    suitable = [name for name, decay in decays.items() if round(length * (1 - decay), 6) >= MIN_EMA_TIME_CONSTANTS]
    if suitable:
        return min(suitable, key=lambda name: abs(math.log((1 - decays[name]) / (1 - RELEASED_EMA_DECAY))))
    return "raw" if "raw" in names or not decays else min(decays, key=lambda name: decays[name])


@dataclass(frozen=True)
class ModelRecord:
    """The contents of model.json. Unlike in `ModelConfig`, every section is required."""

    text_encoder: TextEncoderConfig
    denoiser: DenoiserConfig
    codec: str
    drawn_scenes: bool | None = None  # Whether the model was trained on synthetic images. Absent in release 0.1.0.
    decoder: str = ""
    origin: Origin | None = None
    trained_on_benchmark: bool = False


def write_config(
    run_directory: Path,
    config: ModelConfig,
    trained_on_synthetic: bool = False,
    origin: Origin | None = None,
    trained_on_benchmark: bool = False,
) -> None:
    contents = {"format_version": FORMAT_VERSION, **serialize_config(config), "drawn_scenes": trained_on_synthetic}
    if origin:
        contents["origin"] = to_json(origin)
    if trained_on_benchmark:
        contents["trained_on_benchmark"] = True
    write_json(run_directory / CONFIG_FILE, contents)


def read_model_record(run_directory: Path) -> ModelRecord:
    path = run_directory / CONFIG_FILE
    if not path.is_file():
        raise InputError(f"{run_directory} is not a training run: no {CONFIG_FILE}. Pass the parent of checkpoints/.")
    stored = read_json(path)
    if isinstance(stored, dict) and stored.get("format_version") != FORMAT_VERSION:
        raise InputError(f"{path} has format {stored.get('format_version')!r}; upgrade this package to read it.")
    record = parse_record(ModelRecord, stored, path)
    for name, value in (asdict(record.text_encoder) | asdict(record.denoiser)).items():
        if not (isinstance(value, str | bool) or 0 < value < math.inf):
            raise InputError(f"{path}: {name} is {value!r}, and must be above 0.")
    if record.drawn_scenes is None:
        return replace(record, drawn_scenes=infer_trained_on_synthetic(record.codec, read_settings(run_directory)))
    return record


def read_config(run_directory: Path) -> ModelConfig:
    record = read_model_record(run_directory)
    return ModelConfig(record.text_encoder, record.denoiser, record.codec, record.decoder)


def _validate_files(paths: list[Path]) -> None:
    for path in paths:
        if not path.is_file():
            raise InputError(f"The checkpoint needs {path}, which is missing.")
        if path.suffix == ".safetensors":
            try:
                safe_open(path, "numpy")
            except SafetensorError as error:
                raise InputError(f"{path} is corrupt: {error}") from error


def find_weights(run_directory: Path, name: str | None = None, step: int | None = None) -> Checkpoint:
    """Find the weights called `name` at `step`: by default the recommended ones, at the last step.

    The codec isn't validated, because training needs none.
    """
    record = read_model_record(run_directory)
    config = read_config(run_directory)
    step = _resolve_step(run_directory, step)
    names = list_saved_weights(run_directory, step)
    if name is None:
        name = recommend_weights(run_directory, step)
    if name not in names:
        raise InputError(f"Step {step} of {run_directory} has no weights called {name!r}. It has: {', '.join(names)}.")
    checkpoint = Checkpoint(
        run_directory, step, name, config, bool(record.drawn_scenes), record.origin, record.trained_on_benchmark
    )
    _validate_files([checkpoint.weights, run_directory / TOKENIZER_FILE])
    return checkpoint


def find_checkpoint(
    run_directory: Path, name: str | None = None, step: int | None = None, vae: str | Path | None = None
) -> Checkpoint:
    """Find the weights and their decoder, which is downloaded if it is on the Hub. `vae` names another decoder."""
    checkpoint = find_weights(run_directory, name, step)
    if vae:
        checkpoint = replace(checkpoint, config=choose_decoder(run_directory, checkpoint.config, vae))
    _validate_files(checkpoint.list_files())
    return checkpoint


@dataclass(frozen=True, kw_only=True)
class CheckpointFlags:
    run: Path | None = None
    """A training run's directory. Defaults to the demo model, which is trained only on the benchmark's vocabulary."""
    ckpt: str | None = None
    """The name of the weights: raw, or an EMA such as ema0.999. Defaults to the recommended weights."""
    step: int | None = None
    """The checkpoint's step; by default the last."""
    vae: str | None = None
    """A decoder to use instead of the run's: taef2, flux2, or a Hub name or directory."""


def choose_decoder(run_directory: Path, config: ModelConfig, vae: str | Path) -> ModelConfig:
    """Return `config` with the decoder that `vae` names. The run's own codec, or a copy of it, is not a substitute."""
    if CELL_CODEC in (config.codec, vae):
        raise InputError(f"--vae {vae} cannot replace the codec {config.codec!r}: a cell codec is model-specific.")
    if Path(vae).is_file():
        raise InputError(f"--vae must be a directory or a Hub name, but {vae} is a file. Pass its directory.")
    name = resolve_codec_name(str(vae), Path())
    if name == resolve_codec_name(config.codec, run_directory):
        return replace(config, decoder="")
    files = list_codec_files(find_codec(run_directory, name))
    _validate_files(files)
    codec_directory = run_directory / config.codec
    is_copy = codec_directory.is_dir() and hash_files(files) == hash_files(list_codec_files(codec_directory))
    return replace(config, decoder="" if is_copy else name)


def resolve_codecs(config: ModelConfig, base_directory: Path) -> ModelConfig:
    """Return `config` with its codec and decoder as absolute paths or full Hub names."""
    decoder = config.decoder and resolve_codec_name(config.decoder, base_directory)
    return replace(config, codec=resolve_codec_name(config.codec, base_directory), decoder=decoder)


def resolve_codec_name(codec: str, base_directory: Path) -> str:
    """Return a codec's absolute path if it is a directory under `base_directory`, or else its full name."""
    if codec != CELL_CODEC and (base_directory / codec).is_dir():
        return str((base_directory / codec).resolve())
    return AUTOENCODERS.get(codec, codec)


def find_codec(run_directory: Path, codec: str) -> Path:
    """Return the cell codec's file, or an autoencoder's directory, which is downloaded if necessary."""
    if codec == CELL_CODEC:
        return run_directory / CODEC_FILE
    return run_directory / codec if (run_directory / codec).is_dir() else fetch_autoencoder(codec)
