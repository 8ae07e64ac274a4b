"""Fixtures for all tests: external resources, tiny instances of the real models, and command runners."""

import gc
import os
import runpy
import shutil
import sys
import tarfile
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from aurora.sampling.settings import SamplerSettings
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.prompts.files import to_jsonl
from geneval2.synthetic.drawing import get_font_path
from geneval2.synthetic.grammar import generate_prompts
from tests import stubs, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

GPU_TESTS = Path(__file__).parent / "gpu"
# These have single tests of a minute or more. They run first, because at the end one of two workers would be idle.
LONGEST_TEST_FILES = {"test_vllm.py", "test_rehearse.py", "test_version_1_docs.py"}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Run the slow tests too.")
    parser.addoption("--all", action="store_true", help="Run the slow tests, and those that are too long for CI.")
    parser.addoption("--gpu", action="store_true", help="Run the tests that need a GPU, and no others.")


def pytest_configure(config):
    """Hide the GPU unless --gpu is given: commands use it by default, and the other tests expect CPU numerics."""
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.device_count():
        raise pytest.UsageError("--gpu needs a GPU, and torch sees none.")


def pytest_collection_modifyitems(config, items):
    excluded_markers = {"slow", "exhaustive"}
    if config.getoption("--slow"):
        excluded_markers = {"exhaustive"}
    if config.getoption("--all"):
        excluded_markers = set()

    def is_selected(item):
        is_too_slow = any(map(item.get_closest_marker, excluded_markers))
        return item.path.is_relative_to(GPU_TESTS) == config.getoption("--gpu") and not is_too_slow

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = sorted(filter(is_selected, items), key=lambda item: item.path.name not in LONGEST_TEST_FILES)


def pytest_collection_finish():
    """Exclude the imported libraries' objects from garbage collection, which would take 0.5 s for each judge."""
    gc.freeze()


def require_resource(resource, description):
    """Return `resource`, or skip the test if it is missing. Under AURORA_NO_SKIPS, as in CI, fail instead."""
    if not resource:
        (pytest.fail if os.environ.get("AURORA_NO_SKIPS") else pytest.skip)(f"needs {description}")
    return resource


@pytest.fixture(autouse=True)
def isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GENEVAL2_DATA", raising=False)


@pytest.fixture(scope="session", autouse=True)
def short_sample_grids():
    with stubs.shorten_sample_grids():
        yield


@pytest.fixture
def isolated_image_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("aurora.common.image_io.archives.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr("evals.sources.supplied.user_cache_path", lambda _: tmp_path / "cache")


@pytest.fixture(autouse=True)
def blank_plots(request):
    """Save blank plots, except in tests that are marked `real_plots`. The marker's arguments select plots by name."""
    marker = request.node.get_closest_marker("real_plots")
    rendered_names = marker.args if marker else ()
    with nullcontext() if marker and not rendered_names else stubs.stub_plots(*rendered_names):
        yield


@pytest.fixture(scope="session")
def reference_data():
    """The directory that AURORA_SHARED names. It is not in the repository, so its absence is never a failure."""
    if not os.environ.get("AURORA_SHARED"):
        pytest.skip("needs the reference data that AURORA_SHARED points to")
    return Path(os.environ["AURORA_SHARED"])


@pytest.fixture(scope="session")
def vllm_python():
    return require_resource(os.environ.get("AURORA_VLLM_PYTHON"), "a Python with vLLM, named by AURORA_VLLM_PYTHON")


@pytest.fixture(scope="session")
def font():
    require_resource(get_font_path().is_file(), "the Noto Color Emoji font")


@pytest.fixture(scope="session")
def chromium():
    return require_resource(shutil.which("chromium") or shutil.which("chromium-browser"), "Chromium on PATH")


@pytest.fixture(scope="module")
def browser(chromium):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_page(browser):
    """A function that opens a page offline in a phone-sized viewport. Script errors and failed requests fail the test.

    Only requests for previews may fail, because the page falls back to its embedded thumbnails.
    """
    page = browser.new_page(viewport={"width": 390, "height": 664}, offline=True)
    errors = []
    failed_urls = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("requestfailed", lambda request: request.failure == "net::ERR_ABORTED" or failed_urls.append(request.url))
    yield lambda path: page.goto(Path(path).absolute().as_uri()) and page
    page.close()
    assert errors == []
    assert [url for url in failed_urls if "/previews/" not in url] == []


@pytest.fixture(scope="session")
def compiler():
    require_resource(shutil.which("g++"), "g++")


@pytest.fixture(scope="session")
def official_prompts(reference_data):
    return load_prompts(reference_data / "geneval2/geneval2_data.jsonl")


def extract_release(name, directory):
    with tarfile.open(Path(__file__).parent / f"fixtures/{name}.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return directory / name


@pytest.fixture(scope="session")
def version_1(tmp_path_factory):
    """The files that release 0.1.0 wrote. Copy them before changing them."""
    return extract_release("v1", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def version_2(tmp_path_factory):
    """The files that release 0.2.0 wrote. Copy them before changing them."""
    return extract_release("v2", tmp_path_factory.mktemp("release"))


def run_script(path, *args):
    """Run a Python script in this process, which has already imported its libraries."""
    with patch.object(sys, "argv", [str(path), *map(str, args)]):
        runpy.run_path(str(path), run_name="__main__")


@pytest.fixture(scope="session")
def oracle_judge(reference_data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("oracle-judge")
    run_script(reference_data / "oracle/make_judge.py", directory)
    return directory


@pytest.fixture(scope="session")
def preview_release(reference_data, tmp_path_factory):
    """The real weights of AuroraIMG2-50M-Preview in release/, and of TAEF2 in taef2/."""
    directory = tmp_path_factory.mktemp("aurora-50m")
    run_script(reference_data / "aurora-50m/make_release.py", directory)
    return directory


@pytest.fixture(scope="session")
def preview_run(preview_release):
    from aurora import convert

    run = preview_release / "run"
    convert.main(convert.Options(release=str(preview_release / "release"), out=run, vae=str(preview_release / "taef2")))
    return run


@pytest.fixture(scope="session")
def tiny_judge(tmp_path_factory):
    return tiny.write_judge(tmp_path_factory.mktemp("judge"))


@pytest.fixture(scope="session")
def qwen2_5_judge(tiny_judge, tmp_path_factory):
    return tiny.write_qwen2_5_judge(tiny_judge, tmp_path_factory.mktemp("qwen2.5"))


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    return tiny.write_run(tmp_path_factory.mktemp("training") / "tiny")


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """An uninterrupted run of the smoke preset, with every checkpoint."""
    from aurora import train

    run = tmp_path_factory.mktemp("training") / "smoke"
    train.main(["--preset", "smoke", "--out", str(run), "--checkpoint-every", "5", "--keep", "0"])
    return run


@pytest.fixture
def prompt_file(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text(to_jsonl(generate_prompts(8)))
    return path


@pytest.fixture
def run_cli(capsys, tiny_judge):
    """A function that runs a command module in this process, and returns its exit status, stdout and stderr.

    It skips the tiny judge's self-check. Library calls and commands in other processes still run it.
    """
    from aurora.common.cli import run_command

    def run_module(module, *args):
        capsys.readouterr()
        with stubs.skip_self_check(tiny_judge):
            status = run_command(module.main, module.Options, [str(arg) for arg in args])
        return status, *capsys.readouterr()

    return run_module


@pytest.fixture
def make_run(tmp_path):
    """A function that writes a run directory with given or random scores, without generating or judging."""
    from aurora.common.records import parse_record
    from evals.records.run import Run
    from evals.records.source import SourceRecord
    from evals.records.summary import create_summary
    from evals.records.writing import write_run
    from geneval2.benchmarks import get_benchmark

    def write_fake_run(name, prompts, scores=None, source=(), judge=(), images=None):
        """`source` and `judge` override fields of the defaults: a checkpoint and the official judge."""
        scores = scores or [tiny.make_scores(prompts)]
        fields = {
            "kind": "checkpoint",
            "name": name,
            "run": name,
            "sha256": name,
            "settings": asdict(SamplerSettings()),
        }
        record = parse_record(SourceRecord, fields | dict(source), name)
        judge = replace(tiny.OFFICIAL_RECORD, **dict(judge))
        provenance = tiny.make_provenance(prompts, record, judge, range(len(scores)))
        summary = create_summary(get_benchmark(), prompts, scores, provenance)
        images = images or [[tmp_path / "absent.png"] * len(prompts)] * len(scores)
        run = Run(tmp_path / name, summary, prompts, scores, images)
        write_run(run)
        return run

    return write_fake_run


@pytest.fixture
def tiny_flags(tiny_run, tiny_judge, prompt_file):
    return ["--run", tiny_run, "--judge", tiny_judge, "--benchmark-data", prompt_file, "--steps", 2]


@pytest.fixture
def write_module(monkeypatch):
    """A function that writes my_model.py to the working directory. The import state is restored afterward."""
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_source(code):
        Path("my_model.py").write_text(code)
        sys.path_importer_cache.clear()

    yield write_source
    sys.modules.pop("my_model", None)


@pytest.fixture
def judge_flags(tiny_judge, prompt_file):
    return ["--judge", tiny_judge, "--benchmark-data", prompt_file]
