"""The stages overlap, and each image is decoded once, with the same scores as when they run one after another."""

import signal
import threading
import zlib
from collections import Counter
from functools import partial
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import init_empty_weights
from PIL import Image, PngImagePlugin

from aurora.common.threads import map_ahead
from evals import evaluate, geneval2
from evals.records.reading import read_run
from geneval2 import SoftTIFA
from geneval2.judges import JudgeRequest, image_queue
from geneval2.judges.backends import PackedBackend, create_backend, load_judge, resolve_judge
from geneval2.judges.loader import JudgeLoader
from geneval2.judges.offload import loading
from geneval2.judges.packed.judge import PackedJudge
from geneval2.prompts.schema import Atom
from tests import processes, tiny


@pytest.fixture
def decode_counts(monkeypatch):
    """How often each PNG's pixels are decoded, by their checksum. The spot check, which decodes its sample, is off."""
    counts = Counter()
    finish_decoding = PngImagePlugin.PngImageFile.load_end

    def count_decoding(image):
        finish_decoding(image)
        counts[zlib.crc32(Image.Image()._new(image.im).tobytes())] += 1

    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_end", count_decoding)
    monkeypatch.setattr(PackedJudge, "run_spot_check", lambda *_: [])
    return counts


def save_images(count=8):
    Path("set").mkdir()
    for index in range(count):
        tiny.make_image(index).save(f"set/{index}.png")


def generate_images(prompts):
    return [tiny.make_image(zlib.crc32(prompt.encode())) for prompt in prompts]


def flatten_scores(run):
    return np.concatenate([atoms for seed in run.scores for atoms in seed])


def test_map_ahead_keeps_order_and_bounds_its_queue():
    taken = []
    results = map_ahead(lambda item: 2 * item, (taken.append(item) or item for item in range(100)), lambda _: 3)
    assert [next(results), next(results)] == [0, 2]
    assert len(taken) == 2 + 3
    assert list(results) == list(range(4, 200, 2))


@pytest.mark.slow
def test_supplied_image_is_decoded_once(run_evaluation, decode_counts):
    save_images()
    assert run_evaluation("--images", "set", "--out", "out")[0] == 0
    assert list(decode_counts.values()) == [1] * 8
    assert len(list(Path("out/previews").glob("*.jpg"))) == 8


def test_damage_is_listed_before_judging(run_evaluation):
    save_images()
    content = Path("set/2.png").read_bytes()
    Path("set/2.png").write_bytes(content[: len(content) // 2])
    Path("set/5.png").write_bytes(content[:100] + bytes(50) + content[150:])
    status, _, error = run_evaluation("--images", "set", "--out", "out")
    assert (status, "2.png" in error, "5.png" in error, "Judge:" in error) == (2, True, True, False)


def test_damage_behind_valid_checksums_names_the_file(run_evaluation):
    save_images()
    content = BytesIO()
    content.write(Path("set/5.png").read_bytes()[:33])  # The signature and the header.
    PngImagePlugin.putchunk(content, b"IDAT", b"not compressed data")
    PngImagePlugin.putchunk(content, b"IEND", b"")
    Path("set/5.png").write_bytes(content.getvalue())
    status, _, error = run_evaluation("--images", "set", "--out", "out")
    assert (status, "5.png" in error, Path("out/summary.json").exists()) == (2, True, False)


@pytest.mark.slow
@pytest.mark.parametrize("fits", [True, False])
def test_judge_takes_turns_with_generator_if_both_fit(
    tiny_judge, prompt_file, monkeypatch, decode_counts, request, fits
):
    expected = evaluate(generate_images, judge=SoftTIFA(tiny_judge, prompt_file), out="expected")
    assert not decode_counts  # Generated images are judged from memory.

    loading_threads = set()
    read_parameter = loading._read_parameter
    monkeypatch.setattr(
        loading, "_read_parameter", lambda *args: loading_threads.add(threading.get_ident()) or read_parameter(*args)
    )
    monkeypatch.setattr(image_queue, "MAX_BUFFERED_BYTES", 1)
    monkeypatch.setattr(PackedBackend, "fits_beside_generator", lambda _: fits)
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    settings = set()
    has_answers = []

    def generate_and_observe(prompts):
        settings.add((matmul.fp32_precision, torch.get_default_dtype(), torch.is_autocast_enabled("cpu")))
        has_answers.append(Path("out/answers.jsonl").exists())
        return generate_images(prompts)

    with torch.autocast("cpu"):
        run = evaluate(generate_and_observe, judge=SoftTIFA(tiny_judge, prompt_file), batch_size=1, out="out")
    assert settings == {("bf16", torch.float32, True)}
    assert has_answers[-1] == fits
    assert len(loading_threads - {threading.get_ident()}) == fits
    np.testing.assert_allclose(flatten_scores(run), flatten_scores(expected), rtol=1e-4)


def test_background_load_is_unaffected_by_a_loading_generator(tiny_judge):
    spec = resolve_judge(str(tiny_judge))
    loader = JudgeLoader(create_backend(spec))
    loader.prepare_for_generator()
    with init_empty_weights():  # diffusers loads each pipeline and adapter under this process-wide patch.
        loader.start_loading_if_it_fits()
        loader.loading.result()
    requests = [JudgeRequest(tiny.make_image(0), [Atom("Is it red?", "Yes")])]
    with loader.use_judge() as judge:
        assert list(judge.score(requests)) == list(load_judge(spec).score(requests))


def test_answers_keep_their_order_on_an_asynchronous_device(tiny_judge):
    judge = load_judge(resolve_judge(str(tiny_judge)), batch_size=2)
    requests = [JudgeRequest(tiny.make_image(index), [Atom("Is it red?", "Yes")]) for index in range(5)]
    expected = list(judge.score(requests))
    judge.is_asynchronous = True
    assert list(judge.score(requests)) == expected
    assert len({answer.probability for [answer] in expected}) == 5


def kill_in_stage(target, call_count):
    image_queue.MAX_BUFFERED_BYTES = 1
    processes.send_signal_after_calls(target, call_count, signal.SIGKILL)


@pytest.mark.exhaustive
def test_kill_in_each_stage_resumes_to_same_scores(run_cli, tiny_flags):
    flags = ["--ckpt", "ema0.999", *tiny_flags, "--batch-size", 1]
    for target, call_count in [
        ("evals.sources.generated.write_file", 1),
        ("geneval2.judges.offload.loading._read_parameter", 1),
        ("geneval2.images.inspection._save_preview", 1),
        ("geneval2.judges.cache.AnswerCache.add_answers", 1),
        ("evals.reports.gallery._encode_thumbnail", 1),
    ]:
        prepare = partial(kill_in_stage, target, call_count)
        process = processes.start_process("evals.geneval2", *flags, "--out", "out", prepare=prepare)
        assert processes.wait_for_exit(process) == -signal.SIGKILL, target
    assert run_cli(geneval2, *flags, "--out", "out")[0] == run_cli(geneval2, *flags, "--out", "whole")[0] == 0
    resumed, whole = (read_run(Path(name)) for name in ("out", "whole"))
    np.testing.assert_allclose(flatten_scores(resumed), flatten_scores(whole), rtol=1e-4)
    assert resumed.record.images == whole.record.images
