"""Readers of the trackers' local stores, and the environment that keeps each tracker offline."""

import json
import sqlite3
import struct
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from io import BytesIO

import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

WANDB_BLOCK_BYTES = 32768
WANDB_HEADER_BYTES = 7  # Of the file, and of each chunk.


@dataclass
class StoredRun:
    name: str = ""
    config: dict = field(default_factory=dict)  # Each value is a string.
    metrics: dict = field(default_factory=lambda: defaultdict(list))  # Each is a list of (step, value).
    images: dict = field(default_factory=dict)  # From (key, step) to (image, caption).
    has_failed: bool | None = None  # None if the tracker has no status.


def build_offline_environment(store):
    """Return the variables that select local stores, and disable telemetry, error reports and requests to the Hub."""
    return {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{name}": str(store) for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",  # A database needs the full mlflow package.
        "MLFLOW_TRACKING_URI": (store / "mlruns").as_uri(),
        "TRACKIO_DIR": str(store / "trackio"),
        "HF_HOME": str(store / "huggingface"),
        "HF_HUB_OFFLINE": "1",
        "DO_NOT_TRACK": "1",
    }


def _iterate_wandb_records(path):
    """Parse a .wandb file, which has LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, payload = path.read_bytes(), WANDB_HEADER_BYTES, b""
    while offset < len(data):
        if (padding := -offset % WANDB_BLOCK_BYTES) < WANDB_HEADER_BYTES:
            offset += padding
        _, length, chunk_type = struct.unpack_from("<IHB", data, offset)
        offset += WANDB_HEADER_BYTES + length
        payload += data[offset - length : offset]
        if chunk_type in (1, 4):  # A whole record, or its last chunk.
            yield Record.FromString(payload)
            payload = b""


def read_wandb_runs(store):
    runs = defaultdict(StoredRun)
    for path in sorted(store.glob("wandb/offline-run-*/*.wandb")):
        run = runs[path.stem]
        for record in _iterate_wandb_records(path):
            run.name = record.run.display_name or run.name
            run.config |= {item.key: str(json.loads(item.value_json)) for item in record.config.update}
            if record.HasField("exit"):
                run.has_failed = bool(record.exit.exit_code)
            row = {(item.key, *item.nested_key)[not item.key :]: item.value_json for item in record.history.item}
            row = {key: json.loads(value) for key, value in row.items()}
            for (key, *member), value in row.items():
                if member == ["path"]:
                    run.images[key, row["step",]] = (Image.open(path.parent / "files" / value), row[key, "caption"])
                elif not member:
                    run.metrics[key].append((row["step",], value))
    return list(runs.values())


def read_mlflow_runs(store):
    runs = []
    for directory in (path.parent for path in store.glob("mlruns/*/*/meta.yaml")):
        metadata = yaml.safe_load((directory / "meta.yaml").read_text())
        config = {path.name: path.read_text() for path in directory.glob("params/*")}
        run = StoredRun(metadata["run_name"], config, has_failed={3: False, 4: True}[metadata["status"]])
        for path in directory.glob("metrics/*/**/*"):
            for _, value, step in map(str.split, path.read_text().splitlines() if path.is_file() else []):
                run.metrics[path.relative_to(directory / "metrics").as_posix()].append((int(step), float(value)))
        for path in directory.glob("artifacts/images/*.png"):
            key, _, step, *_ = path.name.replace("~", "/").split("+")
            caption = (directory / f"artifacts/prompts/{key}/step-{step}.txt").read_text()
            run.images[key, int(step)] = (Image.open(path), caption)
        runs.append(run)
    return runs


def read_trackio_runs(store):
    runs = defaultdict(StoredRun)
    with closing(sqlite3.connect(store / "trackio/geneval2.db")) as database:
        for run_id, name, config in database.execute("SELECT run_id, run_name, config FROM configs"):
            runs[run_id] = StoredRun(name, {key: str(value) for key, value in json.loads(config).items()})
        for run_id, step, row in database.execute("SELECT run_id, step, metrics FROM metrics ORDER BY id"):
            for key, value in json.loads(row).items():
                if isinstance(value, dict):
                    image = Image.open(store / "trackio/media" / value["file_path"])
                    runs[run_id].images[key, step] = (image, value["caption"])
                else:
                    runs[run_id].metrics[key].append((step, value))
    return list(runs.values())


def read_tensorboard_runs(directory):
    runs = []
    for log_directory in directory.glob("**/tensorboard/scores"):
        [config_path] = log_directory.glob("*/hparams.yml")
        run = StoredRun(config={key: str(value) for key, value in yaml.safe_load(config_path.read_text()).items()})
        events = EventAccumulator(str(log_directory)).Reload()
        for key in events.Tags()["scalars"]:
            run.metrics[key] = [(event.step, event.value) for event in events.Scalars(key)]
        for key in events.Tags()["images"]:
            for image, text in zip(events.Images(key), events.Tensors(f"{key}/prompt/text_summary"), strict=True):
                caption = text.tensor_proto.string_val[0].decode().strip()
                run.images[key, image.step] = (Image.open(BytesIO(image.encoded_image_string)), caption)
        runs.append(run)
    return runs


STORE_READERS = {"wandb": read_wandb_runs, "mlflow": read_mlflow_runs, "trackio": read_trackio_runs}
