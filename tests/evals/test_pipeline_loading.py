"""Downloading a pipeline, choosing its dtype, and offloading it. The GPU's free memory is mocked."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from accelerate import cpu_offload
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import load_file, save_file

from aurora import export
from aurora.common import memory
from aurora.common.errors import InputError
from aurora.common.hashing import hash_json
from aurora.common.memory import GB
from aurora.sampling import cost_model
from benchmarks.hub import serve_hub
from evals.sources.diffusers import placement
from evals.sources.diffusers.arguments import find_denoiser
from evals.sources.diffusers.files import select_weight_files
from evals.sources.diffusers.lora import Lora
from evals.sources.diffusers.placement import Offload, plan_placement
from evals.sources.diffusers.runner import load_pipeline
from evals.sources.diffusers.source import create_pipeline_source
from tests import tiny_pipelines
from tests.evals.helpers import load_and_observe

COMMIT = "a" * 40
SMALL = {"steps": 3, "height": 32, "width": 32}
FLUX_1 = {"transformer": 23.8 * GB, "text_encoder_2": 9.5 * GB, "vae": 0.2 * GB}
# Most tiny autoencoders don't downsample, so attention takes most of the time unless images and prompts are short.
SHORT_SEQUENCES = {"height": 16, "width": 16, "max_sequence_length": 32}
EXTRA_SETTINGS = {
    "sdxl": {"height": 16, "width": 16},
    **dict.fromkeys(["sd3", "flux", "qwen_image"], SHORT_SEQUENCES),
    **dict.fromkeys(["flux2_klein", "z_image"], SHORT_SEQUENCES | {"cfg": 3}),
    "sana": {"max_sequence_length": 32, "use_resolution_binning": False},  # Its sizes are multiples of 32.
    **dict.fromkeys(["pixart", "prx"], {"use_resolution_binning": False}),
}
OFFLOAD_MODES = [Offload.MODEL, Offload.SEQUENTIAL]


@pytest.fixture(scope="module")
def repositories(tmp_path_factory, tiny_run):
    """A pipeline with its weights in three copies, one with only fp16 weights, one with its own code, and a LoRA."""
    root = tmp_path_factory.mktemp("repositories")
    export.main(export.Options(out=root / "aurora", run=tiny_run))
    pipeline = tiny_pipelines.build_stable_diffusion()
    pipeline.save_pretrained(root / "sd")
    torch.save(pipeline.unet.state_dict(), root / "sd/unet/diffusion_pytorch_model.bin")
    for name in ("sd", "half"):
        pipeline.to(torch.float16).save_pretrained(root / name, variant="fp16")
    (root / "sd/single-file.safetensors").write_text("unused")
    (root / "sd/vae_decoder").mkdir()  # diffusers doesn't download a directory that the index omits.
    (root / "sd/vae_decoder/config.json").write_text("{}")
    (root / "style/older").mkdir(parents=True)
    for value, file in enumerate(["style.safetensors", "older/style.safetensors"]):
        save_file({"unet.layer.lora_A.weight": torch.tensor([value])}, root / "style" / file)
    return {f"owner/{directory.name}": (COMMIT, directory) for directory in root.iterdir()}


@pytest.fixture
def list_downloads(repositories, tmp_path, monkeypatch):
    """Serve the repositories on loopback, and yield a function that lists the downloaded weights."""
    cache = tmp_path / "cache"
    with serve_hub(repositories) as url:
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        yield lambda: sorted(
            str(path).partition(f"{COMMIT}/")[2] for path in cache.rglob("*") if path.suffix in (".safetensors", ".bin")
        )


def set_free_memory(monkeypatch, gpu, host):
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: host if device == "cpu" else gpu)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "variant"), [("owner/sd", None), ("owner/half", "fp16")])
def test_only_used_weights_are_downloaded(list_downloads, monkeypatch, name, variant):
    source = create_pipeline_source(name, SMALL, "cpu", False)
    suffix = f"{variant}.safetensors" if variant else "safetensors"
    stems = ["text_encoder/model", "unet/diffusion_pytorch_model", "vae/diffusion_pytorch_model"]
    assert list_downloads() == [f"{stem}.{suffix}" for stem in stems]
    assert (source.record.revision, source.record.variant) == (COMMIT, variant)
    assert source.record.sha256 == hash_json([COMMIT, variant] if variant else COMMIT)
    assert len(source.load_model(1).generate(["a dog"], [0])) == 1

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert create_pipeline_source(name, SMALL, "cpu", False).key == source.key


@pytest.mark.slow
def test_partial_cache_works_offline(list_downloads, monkeypatch):
    huggingface_hub.snapshot_download("owner/sd", ignore_patterns=["vae_decoder/*", "*.fp16.*", "*.bin"])
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert len(create_pipeline_source("owner/sd", SMALL, "cpu", False).load_model(1).generate(["a dog"], [0])) == 1


def test_gated_repository_error_explains_login(monkeypatch):
    def raise_gated_error(*_, **__):
        raise GatedRepoError("401", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", raise_gated_error)
    with pytest.raises(InputError, match="is gated. .*hf auth login"):
        create_pipeline_source("owner/gated", {}, "cpu", False)


def test_custom_pipeline_checksum_matches_local_copy(list_downloads, repositories):
    with pytest.raises(InputError, match="--trust-remote-code"):
        create_pipeline_source("owner/aurora", {}, "cpu", False)
    assert not list_downloads()
    local = create_pipeline_source(str(repositories["owner/aurora"][1]), {}, "cpu", True)
    assert create_pipeline_source("owner/aurora", {}, "cpu", True).record.sha256 == local.record.sha256


def test_swapping_weight_files_changes_checksum():
    tiny_pipelines.build_stable_diffusion().save_pretrained("sd")
    loaded = Path("sd/unet/diffusion_pytorch_model.safetensors")
    unused_copy = loaded.with_name("tuned.safetensors")
    save_file({name: 2 * tensor for name, tensor in load_file(loaded).items()}, unused_copy)
    before = create_pipeline_source("sd", {}, "cpu", False).sha256
    loaded.rename(loaded.with_suffix(".old.safetensors"))
    unused_copy.rename(loaded)
    assert create_pipeline_source("sd", {}, "cpu", False).sha256 != before


def test_one_copy_of_each_component_is_used():
    shards = [f"transformer/diffusion_pytorch_model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    unused = ["transformer/diffusion_pytorch_model.safetensors", "vae/openvino_model.bin", "other/model.safetensors"]
    expected = [*shards, "vae/diffusion_pytorch_model.bin"]
    assert select_weight_files([*unused, *expected], ["transformer", "vae"], None) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", ["owner/sd", "owner/half"])
@pytest.mark.parametrize(("dtype", "itemsize"), [("float32", 4), ("bfloat16", 2)])
def test_memory_is_checked_before_download(list_downloads, repositories, monkeypatch, name, dtype, itemsize):
    files = repositories["owner/half"][1].glob("*/*.safetensors")
    size = itemsize * sum(tensor.numel() for file in files for tensor in load_file(file).values())
    set_free_memory(monkeypatch, 0, size - 1)
    with pytest.raises(InputError, match="host's memory"):
        create_pipeline_source(name, {"dtype": dtype}, "cpu", False)
    assert not list_downloads()
    set_free_memory(monkeypatch, 0, size)
    assert create_pipeline_source(name, {"dtype": dtype}, "cpu", False).plan_loading().weight_bytes == size


def test_validation_errors_precede_download(list_downloads, monkeypatch):
    with pytest.raises(InputError, match="doesn't take"):
        create_pipeline_source("owner/sd", {"hieght": 8}, "cpu", False)
    with pytest.raises(InputError, match="Revision"):
        create_pipeline_source("owner/sd", {}, "cpu", False, "v2")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=20_000))
    with pytest.raises(InputError, match="HF_HUB_CACHE"):
        create_pipeline_source("owner/sd", {}, "cpu", False)
    assert not list_downloads()


def test_non_pipeline_error_has_hint(list_downloads, repositories):
    directory = repositories["owner/sd"][1]
    with pytest.raises(InputError, match="from_single_file"):
        create_pipeline_source(str(directory / "single-file.safetensors"), {}, "cpu", False)
    with pytest.raises(InputError, match="can't save GGUF.*--generator"):
        create_pipeline_source("model.gguf", {}, "cpu", False)
    with pytest.raises(InputError, match="add --lora owner/style"):
        create_pipeline_source("owner/style", {}, "cpu", False)
    with pytest.raises(InputError, match="no revision"):
        create_pipeline_source(str(directory), {}, "cpu", False, "main")
    assert not list_downloads()


@pytest.mark.parametrize("file", ["", "/style.safetensors", "/older", "/older/style.safetensors"])
def test_hub_lora_downloads_only_its_file(list_downloads, repositories, file):
    def get_record(lora):
        return create_pipeline_source(str(repositories["owner/sd"][1]), {}, "cpu", False, lora=lora).record

    first = get_record(Lora(f"owner/style{file}", 0.5))
    assert list_downloads() == ["older/style.safetensors" if "older" in file else "style.safetensors"]
    assert first.lora.revision == COMMIT
    assert get_record(Lora(first.lora.name, first.lora.scale, first.lora.revision)) == first


def test_unknown_dtype_is_rejected(repositories):
    _, directory = repositories["owner/sd"]
    with pytest.raises(InputError, match="float32, bfloat16, float16, not 'fp16'"):
        create_pipeline_source(str(directory), {"dtype": "fp16"}, "cpu", False)


def test_default_dtype_depends_on_device_and_model(repositories, monkeypatch):
    def get_dtype(directory, device, capability, **overrides):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        return create_pipeline_source(str(directory), overrides, device, True).record.settings["dtype"]

    directory = repositories["owner/sd"][1]
    assert get_dtype(directory, "cuda", (8, 0)) == "bfloat16"
    assert get_dtype(directory, "cuda", (8, 0), dtype="float16") == "float16"
    assert get_dtype(directory, "cuda", (7, 5)) == get_dtype(directory, "cpu", (8, 0)) == "float32"
    assert get_dtype(repositories["owner/aurora"][1], "cuda", (8, 0)) == "float32"


def test_components_are_cast_and_moved_individually(repositories, monkeypatch):
    source = create_pipeline_source(str(repositories["owner/sd"][1]), {}, "cpu", False)
    moved = []

    def to(model, *arguments, **_):
        if arguments == ("cuda",):
            moved.append({weight.dtype for weight in model.parameters()})
        return model

    monkeypatch.setattr(torch.nn.Module, "to", to)
    monkeypatch.setattr(placement.Placement, "move_pipeline", lambda *_: None)
    load_pipeline(source.files, torch.bfloat16, placement.Placement("cuda", Offload.NONE, 0), None)
    assert moved == [{torch.bfloat16}] * 3


@pytest.mark.parametrize(
    ("gpu", "offloads", "expected"),
    [
        (80, OFFLOAD_MODES, Offload.NONE),
        (40, OFFLOAD_MODES, Offload.NONE),
        (34, OFFLOAD_MODES, Offload.MODEL),  # The weights alone would fit, but no image.
        (34, [Offload.SEQUENTIAL], Offload.SEQUENTIAL),
        (24, OFFLOAD_MODES, Offload.SEQUENTIAL),
        (24, [], Offload.NONE),
    ],
)
def test_fastest_feasible_placement_is_chosen(monkeypatch, caplog, gpu, offloads, expected):
    set_free_memory(monkeypatch, gpu * GB, 64 * GB)
    caplog.set_level("INFO")
    plan_placement("flux", FLUX_1, "cuda", offloads).log_plan()
    assert caplog.messages == [f"The weights take 33.5 GB. {expected.value}"]


def test_host_memory_is_divided_among_workers(monkeypatch):
    free_bytes = memory.get_free_bytes
    gpu = {"cuda:0": 80 * GB, "cuda:1": 32 * GB}
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: gpu.get(device) or free_bytes(device))
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(available=120 * GB))
    monkeypatch.setattr(memory, "_read_cgroup_headroom", list)
    assert plan_placement("flux", FLUX_1, "cuda:1", OFFLOAD_MODES).offload is Offload.MODEL
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert plan_placement("flux", FLUX_1, "cuda:0", OFFLOAD_MODES).offload is Offload.NONE
    with pytest.raises(InputError, match=r"33\.5 GB .* 30\.0 GB is free for each of this machine's 4 workers"):
        plan_placement("flux", FLUX_1, "cuda:1", OFFLOAD_MODES)


def load_offloaded(directory, offload, monkeypatch):
    """Load a pipeline with real offload hooks, using the CPU as the GPU. Return the model and its observation."""
    monkeypatch.setattr(placement, "_choose_offload", lambda *_: offload)
    # diffusers would pass "cpu:0". No tensor reports that device, which confuses accelerate.
    monkeypatch.setattr("accelerate.cpu_offload", lambda model, _, **options: cpu_offload(model, "cpu", **options))
    return load_and_observe(
        create_pipeline_source(str(directory), SMALL | EXTRA_SETTINGS.get(directory, {}), "cpu", False), 2
    )


def get_denoiser(model):
    return find_denoiser(model.generate.func.__self__.pipeline)


@pytest.mark.slow
@pytest.mark.parametrize("family", EXTRA_SETTINGS)
def test_offloading_preserves_pixels_and_cost(family, monkeypatch):
    getattr(tiny_pipelines, f"build_{family}")().save_pretrained(family)
    resident_model, resident_observation = load_offloaded(family, Offload.NONE, monkeypatch)
    expected = resident_model.generate(["a dog", "a cat"], [0, 1])
    for offload in OFFLOAD_MODES:
        model, observation = load_offloaded(family, offload, monkeypatch)
        assert hasattr(get_denoiser(model), "_hf_hook")
        assert model.cost.flops == resident_model.cost.flops
        assert observation.denoiser_calls == resident_observation.denoiser_calls
        for _ in range(2):  # Model offload replaces its hooks after each call.
            assert np.allclose(model.generate(["a dog", "a cat"], [0, 1]), expected, atol=1e-5)


@pytest.mark.slow
def test_out_of_memory_resets_offload_hooks(repositories, monkeypatch):
    model, _ = load_offloaded(repositories["owner/sd"][1], Offload.MODEL, monkeypatch)
    hook = get_denoiser(model)._hf_hook

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with get_denoiser(model).register_forward_hook(raise_out_of_memory), pytest.raises(torch.OutOfMemoryError):
        model.generate(["a dog"], [0])
    assert get_denoiser(model)._hf_hook is not hook


@pytest.mark.slow
def test_sequential_offload_disables_compilation(compiler, monkeypatch, caplog):
    tiny_pipelines.build_flux().save_pretrained("flux")
    monkeypatch.setitem(cost_model.COMPILE_ABOVE_FLOPS, "cpu", 1)
    sequential, _ = load_offloaded("flux", Offload.SEQUENTIAL, monkeypatch)
    model, _ = load_offloaded("flux", Offload.MODEL, monkeypatch)
    assert model.compiled and not sequential.compiled
    for seed in range(2):
        assert np.allclose(model.generate(["a dog"], [seed]), sequential.generate(["a dog"], [seed]), atol=1e-3)
    assert "compilation failed" not in caplog.text


def test_absent_component_is_not_counted(repositories):
    directory = shutil.copytree(repositories["owner/sd"][1], Path("sd"))
    shutil.copytree(directory / "vae", directory / "image_encoder")
    assert json.loads((directory / "model_index.json").read_text())["image_encoder"] == [None, None]
    assert len(create_pipeline_source("sd", {}, "cpu", False).files.weights) == 3
