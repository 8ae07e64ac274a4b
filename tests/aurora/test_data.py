import json
import os
import re
import shutil
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora import train
from aurora.common.errors import InputError
from aurora.data.corpus import Corpus, index_captions
from aurora.data.dataset import DATASET, DATASET_REVISION, open_dataset, split_shards
from aurora.data.shards import open_shard, write_shard
from aurora.networks.tokenizer import PAD, encode_prompts
from tests import tiny

LATENTS = np.arange(2 * 8 * 4 * 4, dtype=np.float16).reshape(2, 8, 4, 4)
LISTS = [["short", "a longer café"], ["[1] only"]]
SUBSETS = {"aesthetics-part01": 415, "aesthetics-part02": 454, "imaginative": 168, "text": 143}


def to_object_array(entries):
    array = np.empty(len(entries), object)
    for index, entry in enumerate(entries):
        array[index] = entry
    return array


@pytest.mark.parametrize(
    "caps",
    [
        to_object_array(LISTS),
        to_object_array([np.array(texts) for texts in LISTS]),
        to_object_array([(np.str_("short"), None, float("nan"), b"a longer caf\xc3\xa9"), "[1] only"]),
        to_object_array([dict(enumerate(texts)) for texts in LISTS]),
        to_object_array([json.dumps(dict(enumerate(texts))) for texts in LISTS]),
        np.array([json.dumps(texts) for texts in LISTS]),
        np.array([json.dumps(texts).encode() for texts in LISTS]),
        np.array([LISTS[0], ["[1] only", ""]]),
        np.array(json.dumps(LISTS)),
        to_object_array([[{"type": "detail", "text": text} for text in texts] for texts in LISTS]),
    ],
)
def test_caption_formats_parse_identically(caps):
    np.savez("a.npz", caps=caps, lat=LATENTS, dino=np.zeros(5))
    shard = open_shard(Path("a.npz"))
    shard.verify_contents()
    assert shard.read_captions() == [["a longer café", "short"], ["[1] only"]]
    assert isinstance(shard.map_latents(), np.memmap)
    assert (shard.map_latents() == LATENTS).all()


def test_pickle_runs_no_code():
    class MakeDirectory:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    np.savez("a.npz", lat=LATENTS, caps=to_object_array([MakeDirectory(), "a"]))
    with pytest.raises(InputError, match="a.npz.*would run .*mkdir"):
        open_shard(Path("a.npz")).read_captions()
    assert not Path("ran").exists()


@pytest.mark.slow
@given(
    st.lists(st.lists(st.lists(st.text(min_size=1).filter(str.strip), max_size=3, unique=True), min_size=1), max_size=2)
)
def test_corpus_round_trips_latents_and_captions(tmp_path_factory, shards):
    directory = tmp_path_factory.mktemp("corpus")
    tokenizer = tiny.build_tokenizer()
    shards = [[["x"], *s] for s in [[], *shards]]
    images = [texts for shard in shards for texts in shard]
    numbers = iter(range(len(images)))
    for index, shard in enumerate(shards):
        write_shard(directory / f"{index}.npz", np.array([next(numbers) for _ in shard]).reshape(-1, 1, 1, 1), shard)
    opened = [open_shard(directory / f"{index}.npz") for index in range(len(shards))]
    index_captions(directory / "tokens", opened, tokenizer, 12)
    corpus = Corpus(directory / "tokens", opened, 12)
    order = np.arange(corpus.image_count)[::-1]
    latent_values = corpus.read_latents(order).ravel().astype(int)
    assert sorted(latent_values) == [number for number, texts in enumerate(images) if texts]
    for image, number in zip(order, latent_values, strict=True):
        ids = corpus.get_token_ids(np.arange(*corpus.caption_starts[image : image + 2]))
        expected = encode_prompts(tokenizer, sorted(images[number], key=len, reverse=True), 12)
        assert [row[row != PAD].tolist() for row in ids] == expected


def flip_bit(path, find_offset):
    data = bytearray(path.read_bytes())
    data[find_offset(data)] ^= 1
    path.write_bytes(data)


CAPTIONS = np.array(["zebra", "b"])
CORRUPTIONS = {
    "not a zip": lambda path: os.truncate(path, 300),
    "Bad CRC.*lat": lambda path: flip_bit(path, lambda _: 400),
    "Bad CRC.*caps": lambda path: flip_bit(path, lambda data: data.rindex("zebra".encode("utf-32-le"))),
    "compressed": lambda path: np.savez_compressed(path, lat=LATENTS, caps=CAPTIONS),
    "caps.npy": lambda path: np.savez(path, lat=LATENTS),
    "captions for 1": lambda path: np.savez(path, lat=LATENTS, caps=CAPTIONS[:1]),
    "none of its images": lambda path: np.savez(path, lat=LATENTS, caps=np.arange(2)),
    "NaN": lambda path: np.savez(path, lat=LATENTS * np.nan, caps=CAPTIONS),
    "C order": lambda path: np.savez(path, lat=np.asfortranarray(LATENTS), caps=CAPTIONS),
    "others have": lambda path: np.savez(path, lat=LATENTS[:, :4], caps=CAPTIONS),
}


@pytest.mark.parametrize("cause", CORRUPTIONS)
def test_corrupt_shard_is_named_before_training(tmp_path, cause):
    for number in range(3):
        np.savez(f"s-{number}.npz", lat=LATENTS, caps=CAPTIONS)
    tiny.build_codec().save_weights(tmp_path / "codec.safetensors")
    CORRUPTIONS[cause](tmp_path / "s-2.npz")
    with pytest.raises(InputError, match=f"s-2.npz.*{cause}"):
        train.main(["--preset", "smoke", "--data", ".", "--out", "run"])
    assert not Path("run/tokenizer.json").exists()


def test_first_shard_of_each_subset_is_held_out():
    names = [f"fluxdb-{name}-{n:05}-of-{count:05}.npz" for name, count in SUBSETS.items() for n in range(count)]
    training, held_out = split_shards([*names, "README.md", "._a.npz"], 1)
    tenth, tenth_held_out = split_shards(names[::-1], 0.1)
    assert held_out == tenth_held_out == [name for name in names if "-00000-" in name]
    assert len(held_out) == 4
    assert sorted(training + held_out) == names
    assert len(tenth) == 42 + 46 + 17 + 15
    assert set(tenth) < set(training)
    assert split_shards(["only.npz"], 1) == (["only.npz"], [])


def test_download_uses_the_fraction_and_pinned_revision(tmp_path, monkeypatch):
    remote = tiny.write_real_shards(tmp_path / "remote", images=1, shards=5)
    calls = []

    def get_dataset_info(name, revision, files_metadata):
        files = [SimpleNamespace(rfilename=path.name, size=size) for path in remote.iterdir()]
        return SimpleNamespace(siblings=files, sha=revision)

    def download_snapshot(name, allow_patterns, repo_type, revision):
        calls.append((name, repo_type, revision, len(allow_patterns)))
        return shutil.copytree(remote, "cached", ignore=lambda _, names: set(names) - set(allow_patterns))

    monkeypatch.setattr("huggingface_hub.dataset_info", get_dataset_info)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download_snapshot)
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda _: tmp_path)
    size = 10**15
    with pytest.raises(InputError, match="GB free. Use --data-fraction"):
        open_dataset("someone/larger")
    size = 10
    source = open_dataset(DATASET, 0.5)
    assert calls == [(DATASET, "dataset", DATASET_REVISION, 6)]
    assert (len(source.training), len(source.held_out)) == (4, 2)


def test_cached_dataset_needs_no_hub(tmp_path, monkeypatch):
    cache = tmp_path / f"datasets--{DATASET.replace('/', '--')}" / "snapshots"
    cache.mkdir(parents=True)
    directory = tiny.write_real_shards(cache / DATASET_REVISION, images=1)
    (tmp_path / f"{DATASET_REVISION}.json").write_text(json.dumps({path.name: 1 for path in directory.iterdir()}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda _: tmp_path)
    for call in ("dataset_info", "snapshot_download"):
        monkeypatch.setattr(f"huggingface_hub.{call}", None)
    assert open_dataset(DATASET).directory == directory


def test_reading_keeps_no_latents_or_files_open(tmp_path):
    for number in range(20):
        write_shard(tmp_path / f"s-{number}.npz", np.ones((64, 128, 16, 16), np.float16), [["a"]] * 64)  # 4 MB
    source = open_dataset(str(tmp_path))
    process = psutil.Process()
    index_captions(tmp_path / "tokens", source.shards, tiny.build_tokenizer(), 8)
    corpus = Corpus(tmp_path / "tokens", source.shards, 8)
    tracemalloc.start()
    assert sum(corpus.read_latents(np.arange(start, 1280, 80)).all() for start in range(80)) == 80
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    open_paths = [entry.path for entry in [*process.open_files(), *process.memory_maps()]]
    assert peak < 3000000.0
    assert not [path for path in open_paths if re.search("s-\\d+\\.npz", path)]
