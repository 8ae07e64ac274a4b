"""Find a pretrained autoencoder or text encoder, in a directory or on the Hub."""

from pathlib import Path

from aurora.common.hub import download_snapshot
from aurora.networks.config import MODEL_FILES, TAEF2_FILE, TEXT_ENCODERS

DOWNLOAD_HINT = "Alternatively, pass the path of a downloaded copy (for a training run, in its model.json)."


def fetch_autoencoder(name: str) -> Path:
    return _fetch_from_hub(name, "the autoencoder", [*MODEL_FILES, TAEF2_FILE])


def is_taef2(codec_path: Path) -> bool:
    return (codec_path / TAEF2_FILE).is_file()


def list_codec_files(codec_path: Path) -> list[Path]:
    """List the files that a codec is loaded from. `codec_path` is a directory, or the cell codec's file."""
    if is_taef2(codec_path):
        return [codec_path / TAEF2_FILE]
    return [codec_path / name for name in MODEL_FILES] if codec_path.is_dir() else [codec_path]


def find_text_encoder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name).resolve()
    return _fetch_from_hub(
        TEXT_ENCODERS.get(name, name), "the text encoder", ["*.json", "*.model", "model*.safetensors"]
    )


def pin_text_encoder(name: str) -> str:
    """Return the name that a training run records: an absolute path, or a Hub name with its commit."""
    directory = find_text_encoder(name)
    if Path(name).is_dir():
        return str(directory)
    hub_name, _, _ = TEXT_ENCODERS.get(name, name).partition("@")
    return f"{hub_name}@{directory.name}"


def _fetch_from_hub(name: str, description: str, patterns: list[str]) -> Path:
    """Download the files that match `patterns`. `name` has the form OWNER/MODEL[/SUBDIRECTORY][@COMMIT]."""
    path, _, revision = name.partition("@")
    parts = path.split("/")
    repository = "/".join(parts[:2])
    subdirectory = "".join(f"{part}/" for part in parts[2:])
    files = [subdirectory + pattern for pattern in patterns]
    return download_snapshot(repository, description, files, revision or None, DOWNLOAD_HINT) / subdirectory
