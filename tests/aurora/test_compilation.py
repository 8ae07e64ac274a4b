"""Compilation: the fallback when it fails, the check against eager mode, and the persistent cache."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from aurora import AuroraPipeline, export
from aurora.common import compilation, devices
from aurora.common.compilation import CACHE_VARIABLE, compile_blocks, is_compiled
from aurora.common.errors import CheckFailed
from aurora.sampling import cost_model
from aurora.sampling.settings import SamplerSettings
from evals import geneval2


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def run_eagerly(graph, inputs):
    return graph.forward


def fail_to_compile(graph, inputs):
    raise OSError("no compiler here")


@pytest.fixture
def compile_network(monkeypatch):
    """Return a function that builds two blocks, and compiles them with the real Dynamo and a given backend."""

    def build_network(backend):
        monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", lambda graph, inputs, **_: backend(graph, inputs))
        network = nn.Sequential(Block(4, 4), Block(4, 4))
        compile_blocks(network)
        return network

    torch._dynamo.reset()
    compilation._log_failed_compilation.cache_clear()
    yield build_network
    torch._dynamo.reset()


@pytest.mark.parametrize(
    "backend",
    [fail_to_compile, aot_autograd(fw_compiler=run_eagerly, bw_compiler=fail_to_compile)],
    ids=["forward", "backward"],
)
def test_failed_compilation_is_logged_once_and_falls_back(compile_network, caplog, backend):
    x = torch.randn(3, 4)
    for _ in range(2):
        network = compile_network(backend)
        assert is_compiled(network)
        output = network(x)
        output.sum().backward()
        assert output.equal(network[1].forward(network[0].forward(x)))
        assert not is_compiled(network)
    [report] = [line for line in caplog.text.splitlines() if "compilation failed" in line]
    assert "no compiler here" in report


def test_compilation_hides_no_error_and_changes_no_config(compile_network, caplog):
    network = compile_network(run_eagerly)
    network(torch.randn(3, 4))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        network(torch.randn(3, 5))
    assert is_compiled(network)
    assert "compilation failed" not in caplog.text
    assert (torch._dynamo.config.suppress_errors, torch._dynamo.config.recompile_limit) == (False, 8)


def test_deep_copy_runs_eagerly_with_its_weights(compile_network):
    network = compile_network(run_eagerly)
    copied = copy.deepcopy(network)
    for parameter in copied.parameters():
        nn.init.zeros_(parameter)
    assert not is_compiled(copied)
    assert not copied(torch.ones(3, 4)).any()
    assert is_compiled(network)


class InPlaceBlock(nn.Linear):
    def forward(self, x):
        return x.add_(super().forward(x.tanh()))


def skip_computation(forward, **_):
    """Replaces `torch.compile`. The block returns its input, which is close to the right output."""
    return lambda x, *_, **__: x


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_verification_runs_once_per_shape_and_preserves_outputs(monkeypatch, dtype):
    monkeypatch.setattr(torch, "compile", lambda forward, **_: forward)
    block = InPlaceBlock(4, 4, dtype=dtype)
    eager_block = copy.deepcopy(block)
    calls = []
    forward = block.forward
    block.forward = lambda x: calls.append(len(x)) or forward(x)
    compile_blocks([block], verify=True)
    for row_count in (3, 3, 2):
        x = torch.randn(row_count, 4, dtype=dtype)
        assert block(x.clone()).equal(eager_block(x))
    assert calls == [3, 3, 3, 2, 2]


@pytest.mark.parametrize("faulty_forward", [lambda x: x, lambda x: x * torch.nan], ids=["no update", "NaN"])
@torch.no_grad()
def test_verification_detects_faults_in_a_large_residual_stream(monkeypatch, faulty_forward):
    monkeypatch.setattr(torch, "compile", lambda *_, **__: faulty_forward)
    block = InPlaceBlock(4, 4)
    compile_blocks([block], verify=True)
    for _ in range(2):  # A caller that retries must not get past the check.
        with pytest.raises(CheckFailed, match="compiled InPlaceBlock differs"):
            block(torch.full((3, 4), 1000.0))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["checkpoint", "pipeline"])
def test_faulty_compiled_sampler_stops_the_run(run_cli, tiny_run, judge_flags, monkeypatch, source):
    flags = ["--run", tiny_run]
    if source == "pipeline":
        export.main(export.Options(out=Path("exported"), run=tiny_run))
        flags = ["--pipeline", "exported", "--trust-remote-code"]
    monkeypatch.setitem(cost_model.COMPILE_ABOVE_FLOPS, "cpu", 1)
    monkeypatch.setattr(torch, "compile", skip_computation)
    status, _, err = run_cli(geneval2, *flags, *judge_flags, "--steps", 2, "--limit", 2, "--out", "out")
    assert status == 1
    assert "compiled Block differs" in err
    assert not list(Path("out").rglob("*.png"))


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_bfloat16", [False, True])
def test_rounding_stays_far_below_tolerance(preview_run, compiler, monkeypatch, is_bfloat16):
    """Inductor's kernels on the real weights of the 50M model, with a fifth of each limit."""
    compute_limit = compilation._compute_error_limit
    monkeypatch.setattr(compilation, "_compute_error_limit", lambda *arguments: compute_limit(*arguments) / 5)
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda device: is_bfloat16)
    pipeline = AuroraPipeline.from_run(preview_run)
    pipeline.compile_for_job(10**9, 50)
    noise = torch.randn(1, *pipeline.model.denoiser.config.latent_shape, generator=torch.Generator().manual_seed(0))
    pipeline.sample_latents(["two blue cats"], noise, SamplerSettings(steps=1, cfg=1))
    assert is_compiled(pipeline.model.denoiser)


@pytest.fixture
def user_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setenv(CACHE_VARIABLE, default_cache_dir())  # As importing Dynamo leaves it.
    return tmp_path / "cache"


def test_compiled_code_goes_to_the_user_cache(user_cache):
    compile_blocks([])
    assert Path(os.environ[CACHE_VARIABLE]).parent == user_cache / "compiled"


def test_explicit_cache_directory_is_respected(user_cache, monkeypatch):
    monkeypatch.setenv(CACHE_VARIABLE, "explicit")
    compile_blocks([])
    assert os.environ[CACHE_VARIABLE] == "explicit"


def test_unwritable_user_cache_leaves_the_default(user_cache):
    user_cache.touch()  # No directory can be created below a file, even by root.
    compile_blocks([])
    assert os.environ[CACHE_VARIABLE] == default_cache_dir()


COMPILE_SCRIPT = """
import json, torch
from aurora.common import compilation, matmul

matmul._is_amd_with_avx512 = lambda: True
block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU())
matmul.use_onednn([block])
compilation.compile_blocks([block], verify=True)
with torch.inference_mode():
    block(torch.ones(2, 8))
counters = torch._dynamo.utils.counters
print(json.dumps({**counters["inductor"], **counters["aot_autograd"]}))
"""


@pytest.mark.exhaustive
def test_second_process_reuses_compiled_code(compiler, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != CACHE_VARIABLE}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    command = [sys.executable, "-c", COMPILE_SCRIPT]
    first, second = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
    assert first["fxgraph_cache_miss"] == second["fxgraph_cache_hit"] == second["autograd_cache_hit"] == 1
    assert "fxgraph_cache_miss" not in second
    assert any("aurora.linear" in path.read_text() for path in (tmp_path / "geneval2/compiled").rglob("*.py"))
