"""The data and the aggregation of OneIG-Bench Alignment and DPG-Bench."""

import csv
import gzip
import hashlib
import json
import shutil
import threading
from collections import Counter, defaultdict
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from aurora.common.errors import InputError
from geneval2.benchmarks import get_benchmark
from geneval2.benchmarks.oneig import compress_and_resize, compute_judged_size
from geneval2.judges import Answer
from geneval2.judges.image_queue import ImageQuestions
from geneval2.judges.shift_check import check_for_shift
from geneval2.prompts.files import to_jsonl
from geneval2.prompts.subsets import PromptSubset
from tests import tiny

ONEIG = get_benchmark("oneig-alignment")
DPG = get_benchmark("dpg")
DPG_TABLE = """item_id,text,proposition_id,dependency,tuple,question_natural_language
7,A red kite.,1,0,entity - whole (kite),Is there a kite?
7,A red kite.,3,"1, 3",global - (photo),Is it a photo?
"""


@pytest.fixture(scope="module")
def data(reference_data):
    return reference_data / "benchmarks"


@pytest.fixture(scope="module")
def oneig_prompts(data):
    return ONEIG.load_prompts(data)


@pytest.fixture(scope="module")
def dpg_prompts(data):
    return DPG.load_prompts(data)


def draw_answers(prompts, seed):
    rng = np.random.default_rng(seed)
    return [[(rng.random(len(prompt.atoms)) < 0.7).astype(float).tolist() for prompt in prompts] for _ in range(4)]


def test_official_data_matches_checksums(oneig_prompts, dpg_prompts):
    assert Counter(prompt.category for prompt in oneig_prompts) == {"anime": 245, "human": 244, "object": 206}
    assert sum(len(prompt.atoms) for prompt in oneig_prompts) == 11231
    assert ONEIG.is_official(oneig_prompts)
    assert len(dpg_prompts) == DPG.prompt_count
    assert DPG.is_official(dpg_prompts)


def test_prompt_file_round_trips(oneig_prompts, dpg_prompts):
    for benchmark, prompts in ((ONEIG, oneig_prompts[::5]), (DPG, dpg_prompts[::5])):
        Path("benchmark.jsonl").write_text(to_jsonl(prompts))
        assert benchmark.load_prompts(Path("benchmark.jsonl")) == prompts


@pytest.mark.slow
def test_downloaded_files_are_the_official_prompts(data, monkeypatch, tmp_path, caplog):
    """The server has the repositories' layouts, so this also tests those as local copies."""
    shutil.copytree(data / "oneig/data", "site/oneig-alignment/scripts/alignment/Q_D")
    shutil.move("site/oneig-alignment/scripts/alignment/Q_D/OneIG-Bench.csv", "site/oneig-alignment")
    Path("site/dpg/prompts").mkdir(parents=True)
    Path("site/dpg/dpg_bench.csv").write_bytes(gzip.decompress((data / "dpg/data/dpg_bench.csv.gz").read_bytes()))
    for prompt_id, text in json.loads((data / "dpg/data/prompts.json").read_text()).items():
        Path(f"site/dpg/prompts/{prompt_id}.txt").write_bytes(text.encode())
    monkeypatch.setattr("geneval2.benchmarks.question_graph.user_cache_path", lambda _: tmp_path / "cache")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for benchmark in (ONEIG, DPG):
                url = f"http://127.0.0.1:{server.server_port}/{benchmark.name}"
                monkeypatch.setattr(type(benchmark), "repository_url", url)
                assert benchmark.is_official(benchmark.load_prompts())
            shutil.rmtree("cache/dpg/prompts")
            Path("site/dpg/prompts/vrd2.txt").write_text("another text")
            with pytest.raises(InputError, match="checksum is wrong"):
                DPG.load_prompts()
        finally:
            server.shutdown()
    assert "differs" not in caplog.text


def test_oneig_aggregation_matches_reference_loop(data, oneig_prompts):
    answers = draw_answers(oneig_prompts, seed=0)
    for index in range(0, len(oneig_prompts), 7):
        for seed_index in range(index % 3 + 1):
            answers[seed_index][index] = []
    files = {name: json.loads((data / f"oneig/data/{name}.json").read_text()) for name in ("anime", "human", "object")}
    expected = defaultdict(list)
    for index, prompt in enumerate(oneig_prompts):
        dependencies = json.loads(files[prompt.category][prompt.id]["dependency"])
        tile_scores = [
            fmean(all(tile[n - 1] for n in [int(number), *parents] if n) for number, parents in dependencies.items())
            for tile in (lists[index] for lists in answers)
            if tile
        ]
        for metric in ("score", f"categories/{prompt.category}"):
            expected[metric].append(100 * fmean(tile_scores))
    metrics = ONEIG.compute_metrics(oneig_prompts, answers)
    assert list(metrics) == list(expected)
    for metric, prompt_scores in expected.items():
        assert 100 * metrics[metric].totals.mean(0) == pytest.approx(prompt_scores, abs=1e-10)


def test_dpg_aggregation_matches_reference_loop(data, dpg_prompts):
    answers = draw_answers(dpg_prompts, seed=1)
    rows_by_id = defaultdict(list)
    with gzip.open(data / "dpg/data/dpg_bench.csv.gz", "rt", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            rows_by_id[row["item_id"]].append(row)
    expected = defaultdict(list)
    for lists in answers:
        for prompt, tile in zip(dpg_prompts, lists, strict=True):
            rows = rows_by_id[prompt.id]
            counted = {int(row["proposition_id"]): answer for row, answer in zip(rows, tile, strict=True)}
            for row, answer in zip(rows, tile, strict=True):
                if any(parent and not counted[parent] for parent in map(int, row["dependency"].split(","))):
                    counted[int(row["proposition_id"])] = 0
                expected[f"categories/{row['category_broad']}"].append(answer)
                if row["category_broad"] != "global":
                    expected[f"subcategories/{row['tuple'].split('(')[0].strip()}"].append(answer)
            expected["score"].append(fmean(counted.values()))
    values = {metric: scores.value for metric, scores in DPG.compute_metrics(dpg_prompts, answers).items()}
    assert values == pytest.approx({metric: 100 * fmean(scores) for metric, scores in expected.items()}, abs=1e-10)


def test_limit_is_stratified_by_category(oneig_prompts, dpg_prompts):
    counts = Counter(prompt.category for prompt in PromptSubset(oneig_prompts, 20).prompts)
    assert counts == {"anime": 7, "human": 7, "object": 6}
    assert len({atom.skill for prompt in PromptSubset(dpg_prompts, 4).prompts for atom in prompt.atoms}) == 13


def test_dpg_table_without_prompt_files_uses_text_column():
    Path("dpg_bench.csv").write_text(DPG_TABLE)
    [prompt] = DPG.load_prompts(Path())
    assert (prompt.id, prompt.text) == ("7", "A red kite.")
    assert [(atom.skill, atom.parents) for atom in prompt.atoms] == [("entity - whole", ()), ("global", (0, 1))]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"1, 3"', "2", "depends on question 2, which is absent"),
        ('"1, 3"', "1.3", "line 3: dependency is '1.3'"),
        ("kite.,3", "kite.,1", "line 3: proposition_id must be one number"),
        ("dependency", "parents", "has no dependency"),
        ("7,A", "../7,A", "an id or a category"),
    ],
)
def test_invalid_dpg_table_is_rejected(old, new, message):
    Path("dpg_bench.csv").write_text(DPG_TABLE.replace(old, new))
    with pytest.raises(InputError, match=message):
        DPG.load_prompts(Path("dpg_bench.csv"))


def test_directory_must_have_one_copy_of_the_data():
    for name in "ab":
        Path(name).mkdir()
        Path(name, "dpg_bench.csv").write_text(DPG_TABLE)
    with pytest.raises(InputError, match="several copies"):
        DPG.load_prompts(Path())
    with pytest.raises(InputError, match=r"has no OneIG-Bench\.csv"):
        ONEIG.load_prompts(Path())


def test_judged_size_matches_qwen_processor():
    sizes = [*np.random.default_rng(0).integers(28, 5000, (500, 2)).tolist(), (20, 30), (42, 70), (1024, 1024)]
    for width, height in sizes:
        assert compute_judged_size((width, height)) == smart_resize(height, width, 28, 3136, 12845056)[::-1]


def test_oneig_image_is_a_default_jpeg_resized_by_pillow():
    image = tiny.make_image(0, (100, 60))
    checksum = hashlib.sha256(image.tobytes()).digest()
    image.save("tile.jpg")
    assert compress_and_resize(image).tobytes() == Image.open("tile.jpg").resize((112, 56)).tobytes()
    assert hashlib.sha256(image.tobytes()).digest() == checksum


def run_shift_check(subset, answer_atom, backend="packed"):
    """Check with a stub judge that answers `answer_atom(prompt index, atom)`. Return how many questions were added."""
    added = set()

    def score_groups(directory, groups, label):
        added.update(
            (item.path, atom)
            for first, *others in groups
            for item in others
            for atom in item.atoms
            if atom not in first.atoms
        )
        return [
            [[Answer(float(answer_atom(int(item.path.name), atom)), "") for atom in item.atoms] for item in group]
            for group in groups
        ]

    items = [
        ImageQuestions(Path(str(index)), ONEIG.build_questions(subset.all_prompts[index])) for index in subset.indices
    ]
    judge = SimpleNamespace(
        score_groups=score_groups, has_unscored_items=lambda *_: True, spec=SimpleNamespace(backend=backend)
    )
    check_for_shift(items, subset, judge, Path(), ONEIG.build_questions)
    return len(added)


def test_shift_check_with_binary_answers(oneig_prompts):
    prompts = oneig_prompts[::4]
    questions = list(map(ONEIG.build_questions, prompts))
    assert 0 < run_shift_check(PromptSubset(prompts), lambda index, atom: atom in questions[index]) <= 160
    with pytest.raises(InputError, match="shifted by one"):
        run_shift_check(PromptSubset(prompts), lambda index, atom: atom in questions[index - 1])
    assert run_shift_check(PromptSubset(prompts), None, backend="function") == 0
    rng = np.random.default_rng(0)
    for start in range(100):
        run_shift_check(PromptSubset(prompts[start : start + 6]), lambda index, atom: rng.integers(2))
