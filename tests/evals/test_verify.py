import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from aurora import export
from aurora.common.files import read_json, write_json
from aurora.common.hashing import PACKAGE, hash_file, hash_json
from aurora.common.image_io.formats import encode_png
from evals import geneval2, verify
from evals.checks.published import check_against_published, find_published
from evals.records.reading import read_run
from evals.records.run import add_diagnosis
from evals.records.source import SuppliedRecord
from evals.records.summary import create_summary
from evals.records.writing import write_run
from evals.verification import agreement
from evals.verification.claims import Claim, Status
from evals.verification.images import StoredImage
from evals.verification.judging import compare_answers
from evals.verification.regeneration import excuse_earlier_generator
from geneval2.benchmarks import get_benchmark
from geneval2.images.inspection import get_preview_name
from geneval2.images.loading import load_image
from geneval2.prompts.files import to_jsonl
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

RUN = Path("download")
# A judge function is far quicker than a model. Its answers depend on the image and the question.
USER_MODULE = """
import zlib
from pathlib import Path
import numpy as np
from PIL import Image

Path("imported").touch()

def judge(image, questions, answers):
    pixels = np.asarray(image.resize((2, 2), Image.Resampling.BOX), float).ravel()
    return [0.5 + 0.45 * float(np.sin(pixels[zlib.crc32(q.encode()) % 12] / 8)) for q in questions]

def generate(prompts, seeds):
    arrays = [np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8) for seed in seeds]
    return [None if "two" in p else Image.fromarray(a).resize((32, 32)) for p, a in zip(prompts, arrays)]

def generate_with_black(prompts, seeds):
    images = zip(generate(prompts, seeds), seeds)
    return [image and (Image.new("RGB", (32, 32)) if seed % 3 == 0 else image) for image, seed in images]
"""
JUDGE = ["--judge-function", "my_model:judge"]


@pytest.fixture
def evaluate_run(run_cli, write_module, prompt_file):
    """A function that evaluates with the judge function, and moves the run as a download would."""
    write_module(USER_MODULE)

    def evaluate_and_move(*flags):
        status, _, err = run_cli(geneval2, *JUDGE, "--benchmark-data", prompt_file, "--out", "original", *flags)
        assert status == 0, err
        Path("original").rename(RUN)
        return read_run(RUN)

    return evaluate_and_move


@pytest.fixture
def honest_run(evaluate_run, tiny_run, tmp_path_factory):
    """A run of a checkpoint. It is evaluated once, and then copied."""
    template = tmp_path_factory.getbasetemp() / "honest-run"
    if template.exists():
        return read_run(shutil.copytree(template, RUN))
    run = evaluate_run("--run", tiny_run, "--steps", 2, "--against", "SDXL")
    shutil.copytree(RUN, template)
    return run


@pytest.fixture
def verify_run(run_cli):
    """A function that returns the exit status, each claim's status by name, and the output."""

    def run_and_parse(*flags, directory=RUN):
        status, out, err = run_cli(verify, directory, *flags)
        claims = {name.strip(): result for result, name in re.findall(r"(?m)^(holds|FAILS|not checked) +(.{18})", out)}
        return status, claims, " ".join((out + err).split())

    return run_and_parse


def list_failures(claims):
    return {name for name, status in claims.items() if status == "FAILS"}


def read_files():
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in RUN.rglob("*")}


def rewrite_run(run, **changes):
    """Change `run`, and write every derived file again, so that they all agree."""
    run = replace(run, **changes)
    run = add_diagnosis(replace(run, record=create_summary(run.benchmark, run.prompts, run.scores, run.provenance)))
    against = check_against_published(run, find_published(run.benchmark, "SDXL"))
    write_run(replace(run, record=replace(run.record, against=against, custom_prompts=True)))


def swap_files(first, second):
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0])
    first.write_bytes(contents[1])


def test_honest_run_passes_and_is_not_modified(honest_run, verify_run, tiny_run):
    before = read_files()
    status, claims, out = verify_run(*JUDGE, "--run", tiny_run)
    assert status == 0, out
    assert [name for name, result in claims.items() if result != "holds"] == ["other statements"]
    assert {"metrics", "published check", "image checksums", "scores", "weights", "generated images"} <= claims.keys()
    assert read_files() == before


@pytest.mark.parametrize(
    ("keys", "value", "claim"),
    [
        (["gm", "value"], 99.0, "summary"),
        (["metrics", "skills/count", "low"], 1.5, "metrics"),
        (["comparable"], True, "flags"),
        (["against", "verdict"], "consistent", "published check"),
        (["gm_if_perfect", "count", "value"], 99.0, "diagnosis"),
        (["images", "blank"], 3, "image counts"),
        (["provenance", "source", "settings", "steps"], 50, "image checksums"),
        (["provenance", "data_sha256"], get_benchmark().prompts_sha256, "prompts"),
    ],
)
def test_edited_summary_fails(honest_run, verify_run, keys, value, claim):
    parent = summary = read_json(RUN / "summary.json")
    for key in keys[:-1]:
        parent = parent[key]
    parent[keys[-1]] = value
    write_json(RUN / "summary.json", summary)
    status, claims, _ = verify_run("--sample", 0)
    assert status == 1 and claims[claim] == "FAILS"


def test_edited_scores_with_matching_summary_and_cache_fail(honest_run, verify_run):
    scores = [[[0.99] * len(honest_run.scores[0][0]), *honest_run.scores[0][1:]]]
    rewrite_run(honest_run, scores=scores)
    cache = RUN / "answers.jsonl"
    lines = [json.loads(line) for line in cache.read_text().split("\n") if line]
    for _, answers in lines:
        if [answer[0] for answer in answers] == honest_run.scores[0][0]:
            answers[:] = [[0.99, *answer[1:]] for answer in answers]
    cache.write_text("".join(f"\n{json.dumps(line)}" for line in lines))
    assert "0.99," in cache.read_text()

    status, claims, out = verify_run(*JUDGE)
    assert (status, list_failures(claims)) == (1, {"scores"}) and honest_run.prompts[0].text in out


@pytest.mark.parametrize(
    ("judge", "expected_status"), [({}, "FAILS"), ({"sha256": "other", "official": False}, "not checked")]
)
def test_score_above_1_is_reported_without_a_sample(make_run, verify_run, judge, expected_status):
    prompts = generate_prompts(8)
    scores = tiny.make_scores(prompts)
    scores[0][0] = 50.0
    make_run(RUN.name, prompts, [scores], judge=judge)
    assert verify_run("--sample", 0)[1]["score range"] == expected_status


@pytest.mark.parametrize("field", ["rule version", "dtype", "judge", "source"])
def test_edited_provenance_does_not_excuse_edited_scores(honest_run, verify_run, field):
    scores = [[[0.001] * len(prompt.atoms) for prompt in honest_run.prompts]]
    judge = honest_run.provenance.judge
    changes = {
        "rule version": {"judge": replace(judge, rule_version=judge.rule_version + 1)},
        "dtype": {"judge": replace(judge, dtype="bfloat16")},
        "judge": {"judge": None},
        "source": {"source": SuppliedRecord(kind="scores", name="a", sha256=hash_json([hash_json(scores[0])]))},
    }
    provenance = replace(honest_run.provenance, **changes[field])
    rewrite_run(honest_run, scores=scores, record=replace(honest_run.record, provenance=provenance))
    status, claims, _ = verify_run(*JUDGE)
    assert status == 1 and list_failures(claims) & {"scores", "score lists"}


def test_swapped_images_fail_even_with_updated_checksums(honest_run, verify_run, tiny_run):
    paths = honest_run.images[0]
    swap_files(*paths[:2])
    assert list_failures(verify_run("--sample", 0)[1]) == {"image checksums"}

    def update_checksums():
        write_json(RUN / "previews.json", [[get_preview_name(hash_file(path)) for path in paths]])

    update_checksums()
    assert "generated for another prompt" in verify_run("--sample", 0)[2]
    for path in paths:  # This removes the embedded checksums.
        path.write_bytes(encode_png(load_image(path)))
    update_checksums()
    status, claims, _ = verify_run(*JUDGE, "--run", tiny_run)
    assert (status, list_failures(claims)) == (1, {"scores", "generated images"})


def test_corrupt_image_fails(honest_run, verify_run):
    honest_run.images[0][0].write_bytes(b"not an image")
    status, claims, _ = verify_run(*JUDGE)
    assert (status, claims["image checksums"], claims["all other claims"]) == (1, "FAILS", "not checked")


@pytest.mark.slow
def test_other_weights_fail_with_and_without_images(evaluate_run, verify_run, tiny_run, prompt_file):
    prompt_file.write_text(to_jsonl(generate_prompts(32)))  # The default sample. Scores alone need that many.
    evaluate_run("--run", tiny_run, "--steps", 2)
    flags = [*JUDGE, "--run", tiny_run, "--ckpt", "raw"]
    status, claims, _ = verify_run(*flags)
    assert (status, list_failures(claims)) == (1, {"weights", "generated images", "generated scores"})
    shutil.rmtree(RUN / "images")
    assert list_failures(verify_run(*flags)[1]) == {"weights", "generated scores"}
    status, claims, _ = verify_run(*JUDGE, "--run", tiny_run)
    assert status == 0 and claims["generated scores"] == "holds"
    assert claims["images"] == claims["scores"] == claims["generated images"] == "not checked"


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "expected_status"), [("ema0.999", 0), ("raw", 1)])
def test_export_passes_only_if_it_has_the_recorded_weights(honest_run, verify_run, tiny_run, weights, expected_status):
    export.main(export.Options(run=tiny_run, ckpt=weights, out=Path("export")))
    status, claims, out = verify_run(*JUDGE, "--pipeline", "export", "--trust-remote-code")
    assert (status, claims["weights"]) == (expected_status, "not checked"), out
    assert claims["generated images"] == ("FAILS" if expected_status else "holds")


@pytest.mark.parametrize(
    ("version", "solver", "expected_status"),
    [("0.1.0", "multistep", "not checked"), ("0.1.0", "euler", "FAILS"), ("0.3.0", "multistep", "FAILS")],
)
def test_only_a_changed_generator_excuses_other_images(honest_run, version, solver, expected_status):
    source = replace(honest_run.provenance.source, settings={"solver": solver})
    provenance = replace(honest_run.provenance, source=source, versions={PACKAGE: version})
    run = replace(honest_run, record=replace(honest_run.record, provenance=provenance))
    assert excuse_earlier_generator(Claim("generated images", Status.FAILS, ""), run).status == expected_status


def test_recorded_code_and_settings_need_flags(evaluate_run, verify_run):
    assert evaluate_run("--generator", "my_model:generate", "--allow-refusals", "--seeds", 3, 5).record.refused
    assert verify_run(*JUDGE, "--generator", "my_model:generate")[1]["generated images"] == "holds"
    del sys.modules["my_model"]
    Path("imported").unlink()
    status, claims, out = verify_run()
    assert (status, claims["scores"], claims["model"]) == (0, "not checked", "not checked")
    assert "--judge-function" in out and not Path("imported").exists()

    summary = read_json(RUN / "summary.json")
    summary["provenance"]["source"]["settings"] = {"output": "a/path"}
    write_json(RUN / "summary.json", summary)
    status, _, out = verify_run("--generator", "my_model:generate")
    assert status == 2 and "--trust-settings" in out


def test_seed_repeats_sample(honest_run, verify_run):
    rewrite_run(honest_run, scores=[[[0.001] * len(prompt.atoms) for prompt in honest_run.prompts]])
    first, second = (verify_run(*JUDGE, "--sample", 2)[2] for _ in range(2))
    [seed] = re.findall(r"--seed (\d+)", first)
    assert seed not in second
    assert verify_run(*JUDGE, "--sample", 2, "--seed", seed)[2].partition("Claims")[0] == first.partition("Claims")[0]


def test_supplied_images_are_found_by_checksum(evaluate_run, verify_run):
    Path("inputs").mkdir()
    for index in range(8):
        tiny.make_image(index).save(f"inputs/{index}.png")
    evaluate_run("--images", "inputs", "--trust-order")
    Path("inputs").rename("elsewhere")
    Path("elsewhere/0.png").rename("elsewhere/renamed.png")
    assert verify_run(*JUDGE)[1]["scores"] == "not checked"
    status, claims, _ = verify_run(*JUDGE, "--images", "elsewhere")
    assert (status, claims["image checksums"], claims["scores"]) == (0, "holds", "holds")
    Path("elsewhere/1.png").unlink()
    claims = verify_run(*JUDGE, "--images", "elsewhere")[1]
    assert claims["images"] == claims["scores"] == "not checked"


@pytest.mark.parametrize(("benchmark", "omits_images"), [("oneig-alignment", True), ("dpg", False)])
def test_other_benchmarks_pass(evaluate_run, verify_run, prompt_file, benchmark, omits_images):
    prompts = [
        {"prompt": text, "id": str(index), "category": "anime", "vqa_list": [[f"Is there {text}?", "Yes"]] * 2}
        for index, text in enumerate(["a cat", "two dogs", "a kite"])
    ]
    prompt_file.write_text("\n".join(map(json.dumps, prompts)))
    model = ["--generator", "my_model:generate_with_black"]
    run = evaluate_run(*model, "--allow-refusals", "--benchmark", benchmark, *["--allow-missing"] * omits_images)
    assert any([] in lists for lists in run.scores) == omits_images
    status, claims, out = verify_run(*JUDGE, *model)
    assert status == 0, out
    assert claims["scores"] == claims["generated images"] == claims["generated scores"] == "holds"


@pytest.mark.parametrize("release", ["version_1", "version_2"])
def test_runs_of_earlier_releases_pass(verify_run, request, release):
    for directory in (request.getfixturevalue(release) / "runs").iterdir():
        status, claims, out = verify_run("--sample", 0, directory=directory)
        assert (status, claims["metrics"]) == (0, "holds"), out


@pytest.mark.slow
def test_model_judge_must_be_named_and_be_the_recorded_one(verify_run, version_2, tiny_judge):
    directory = version_2 / "runs/ckpt"
    assert verify_run(directory=directory)[1]["scores"] == "not checked"
    assert verify_run("--judge", version_2 / "judge", "--sample", 4, directory=directory)[1]["scores"] == "holds"
    status, _, out = verify_run("--judge", tiny_judge, directory=directory)
    assert status == 2 and "is not the run's judge" in out


def test_summary_alone_holds_nothing_about_scores(make_run, verify_run, prompt_file):
    make_run(RUN.name, generate_prompts(8))
    (RUN / "benchmark.jsonl").unlink()
    (RUN / "score_lists.json").unlink()
    status, claims, _ = verify_run("--benchmark-data", prompt_file)
    assert (status, claims["score lists"], claims["all other claims"]) == (0, "not checked", "not checked")


@pytest.mark.parametrize("flags", [[], ["--sample", -1], ["--step", 2], ["--ckpt", "raw", "--pipeline", "export"]])
def test_bad_input_exits_with_2(verify_run, make_run, flags):
    if flags:
        make_run(RUN.name, generate_prompts(8))
    assert verify_run(*flags)[:2] == (2, {})


def find_disagreements(edit_scores, is_hard=False):
    """Compare 32 images' scores, after `edit_scores`, with the same scores plus noise as large as bfloat16's."""
    rng = np.random.default_rng(0)
    prompts = generate_prompts(32)
    logits = [rng.normal(1, 3, len(prompt.atoms)) for prompt in prompts]
    stored, new = ([1 / (1 + np.exp(rng.normal(0, 0.06, len(x)) - x)) for x in logits] for _ in range(2))
    if is_hard:
        stored, new = ([scores.round() for scores in lists] for lists in (stored, new))
        stored[0][0] = 1 - new[0][0]
    images = [StoredImage(Path(), prompt, 0, list(edit_scores(i, stored[i]))) for i, prompt in enumerate(prompts)]
    new = list(map(list, new))
    differences = agreement.compute_differences(get_benchmark(), images, new)
    tolerance = agreement.HALF_PRECISION
    return agreement.list_biased_metrics(differences, tolerance) + compare_answers(images, new, tolerance)[0]


def test_tolerance_allows_rounding_and_detects_edits():
    assert not find_disagreements(lambda index, scores: scores)
    assert not find_disagreements(lambda index, scores: scores, is_hard=True)
    assert find_disagreements(lambda index, scores: np.maximum(scores, 0.9) if index == 5 else scores)
    assert find_disagreements(lambda index, scores: np.ones_like(scores) if index % 4 == 0 else scores, is_hard=True)
    assert "too high" in find_disagreements(lambda index, scores: np.minimum(1.03 * scores, 1))[0]


def test_coverage_is_hypergeometric():
    assert "71 images (8.9%)" in agreement.describe_coverage(800, 32)
    assert np.prod(1 - 71 / (800 - np.arange(32))) <= 0.05 < np.prod(1 - 70 / (800 - np.arange(32)))
