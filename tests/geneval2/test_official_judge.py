"""Recognizing the official judge by its checksums, which these tests replace with the tiny judge's."""

import json
import os
import shutil

import huggingface_hub.constants
import pytest

from aurora.common import hashing
from aurora.common.errors import InputError
from aurora.common.hashing import hash_file
from aurora.common.records import parse_record, to_json
from benchmarks.hub import serve_hub
from evals.checks.pairing import validate_same_protocol
from evals.records.migrations import migrate_sweep
from evals.records.source import SuppliedRecord
from evals.records.summary import create_summary
from geneval2.benchmarks import get_benchmark
from geneval2.judges.backends import resolve_judge
from geneval2.judges.cache import CachedJudge
from geneval2.judges.pinned import QWEN2_5_VL_7B, QWEN3_VL_8B
from geneval2.judges.spec import JudgeRecord
from tests import tiny


@pytest.fixture
def official_files(tiny_judge, tmp_path, monkeypatch):
    monkeypatch.setattr(QWEN3_VL_8B, "checksums", {path.name: hash_file(path) for path in tiny_judge.iterdir()})
    return shutil.copytree(tiny_judge, tmp_path / "mirror")


@pytest.fixture
def resolve_from_hub(tmp_path, monkeypatch):
    """Return a function that serves a directory as the official judge on a loopback Hub, and resolves it."""

    def resolve_served(directory, pinned=QWEN3_VL_8B):
        with serve_hub({pinned.name: (pinned.revision, directory)}) as url:
            template = url + "/{repo_id}/resolve/{revision}/{filename}"
            monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
            monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
            return resolve_judge(pinned.name)

    return resolve_served


def summarize_run(spec, prompts):
    return create_summary(
        get_benchmark(),
        prompts,
        [tiny.make_scores(prompts)],
        tiny.make_provenance(prompts, SuppliedRecord(kind="images", name="a", sha256="0"), spec.to_record()),
    )


def test_official_checksums_match_published_values(reference_data):
    published = {path.name: hash_file(path) for path in (reference_data / "qwen3-vl-8b").iterdir()}
    for line in (reference_data / "specs/real-size.md").read_text().splitlines():
        if len(cells := line.strip("| ").split(" | ")) == 3 and len(cells[2]) == 64:
            published[cells[0]] = cells[2]
    assert published == QWEN3_VL_8B.checksums


def test_qwen2_5_checksums_match_published_values(reference_data):
    directory = reference_data / "benchmarks/qwen2.5-vl-7b"
    weights = json.loads((directory / "weight_checksums.json").read_text())
    paths = [*directory.glob("*config.json"), directory / "chat_template.json"]
    paths += [reference_data / "qwen3-vl-8b" / name for name in ("vocab.json", "merges.txt")]
    published = {path.name: hash_file(path) for path in paths}
    published |= {name: file["sha256"] for name, file in weights["files"].items()}
    assert published.items() <= QWEN2_5_VL_7B.checksums.items()
    assert weights["revision"] == QWEN2_5_VL_7B.revision


def test_each_judge_is_official_only_for_its_benchmark(official_files, qwen2_5_judge, monkeypatch):
    unpinned = CachedJudge(resolve_judge(str(qwen2_5_judge)))
    monkeypatch.setattr(QWEN2_5_VL_7B, "checksums", {path.name: hash_file(path) for path in qwen2_5_judge.iterdir()})
    specs = [resolve_judge(str(official_files)), resolve_judge(str(qwen2_5_judge)), unpinned.spec]
    for name, expected in [("geneval2", [True, False, False]), ("oneig-alignment", [False, True, False])]:
        assert [get_benchmark(name).is_official_judge(spec.to_record()) for spec in specs] == expected
    assert CachedJudge(specs[1]).cache_key == unpinned.cache_key


def test_modified_qwen2_5_snapshot_is_not_official(qwen2_5_judge, resolve_from_hub, caplog):
    record = resolve_from_hub(qwen2_5_judge, QWEN2_5_VL_7B).to_record()
    assert "config.json differs" in caplog.text
    assert not get_benchmark("oneig-alignment").is_official_judge(record)


def test_local_official_files_are_comparable(official_files, resolve_from_hub, official_prompts):
    hub = resolve_from_hub(official_files)
    (official_files / "configuration.json").write_text("{}")  # As in a copy from ModelScope.
    local = resolve_judge(str(official_files))
    assert summarize_run(local, official_prompts).comparable and summarize_run(hub, official_prompts).comparable
    validate_same_protocol(get_benchmark(), local.to_record(), hub.to_record(), "They")
    validate_same_protocol(get_benchmark(), local.to_record(), None, "They")


def test_modified_files_under_official_name_are_not_comparable(
    official_files, resolve_from_hub, official_prompts, caplog
):
    official = resolve_judge(str(official_files))
    tiny.write_judge(official_files, seed=1)
    modified = resolve_from_hub(official_files)
    assert "model.safetensors differs" in caplog.text
    summary = summarize_run(modified, official_prompts)
    assert not summary.comparable and "checksums" in summary.reasons[0]
    with pytest.raises(InputError, match="differ in their judge"):
        validate_same_protocol(get_benchmark(), official.to_record(), modified.to_record(), "They")


@pytest.mark.parametrize("change", ["added", "missing"])
def test_added_or_missing_file_is_not_official(official_files, change):
    if change == "added":
        (official_files / "special_tokens_map.json").write_text("{}")
    else:
        (official_files / "generation_config.json").unlink()
    assert not resolve_judge(str(official_files)).official


def test_large_file_is_rehashed_only_after_change(official_files, tmp_path, monkeypatch):
    hashed = []
    monkeypatch.setattr(hashing, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(hashing, "MIN_CACHED_FILE_BYTES", 100_000)
    hash_file = hashing._compute_sha256
    monkeypatch.setattr(hashing, "_compute_sha256", lambda path: hashed.append(path.name) or hash_file(path))
    assert resolve_judge(str(official_files)).official and resolve_judge(str(official_files)).official
    assert hashed.count("model.safetensors") == 1

    weights = official_files / "model.safetensors"
    original_stat = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\1\1\1")
    os.utime(weights, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert not resolve_judge(str(official_files)).official


def test_oversized_judge_is_rejected_before_download(official_files, resolve_from_hub, tmp_path, monkeypatch):
    monkeypatch.setattr("geneval2.judges.offload.memory_plan.get_free_bytes", lambda _: int(1e8))
    with pytest.raises(InputError, match=r"(?s)0.1 GB free.*--preset demo"):
        resolve_from_hub(official_files)
    [snapshot] = (tmp_path / "cache").glob("*/snapshots/*")
    assert json.loads((snapshot / "config.json").read_text()) and not list(snapshot.glob("*.safetensors"))


def test_release_0_1_0_records_match_official_files(official_files):
    record = resolve_judge(str(official_files)).to_record()

    def read_old_record(**changes):
        judge = {key: value for key, value in to_json(record).items() if key != "official"} | changes
        return parse_record(
            JudgeRecord, migrate_sweep({"provenance": {"judge": judge}})["provenance"]["judge"], "sweep"
        )

    hub_record = read_old_record(sha256=None)
    local_record = read_old_record(name="mirror", revision=None)
    assert hub_record.official and not local_record.official
    assert record.has_same_weights(hub_record) and record.has_same_weights(local_record)
