import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.linalg import sqrtm

from evals import fid
from evals.image_quality import metrics
from tests import tiny


@given(st.integers(0, 10**6), st.integers(8, 20), st.integers(8, 20))
def test_distances_match_formulas(seed, first, second):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(first, 5))
    y = rng.normal(0.5, 2, size=(second, 5))
    a = np.cov(x.T)
    b = np.cov(y.T)
    frechet = np.sum((x.mean(0) - y.mean(0)) ** 2) + np.trace(a + b - 2 * sqrtm(a @ b).real)
    assert metrics.compute_frechet_distance(torch.tensor(x), torch.tensor(y)) == pytest.approx(frechet, rel=1e-6)

    def compute_mean_kernel(us, vs):
        return np.mean(
            [np.exp(-np.sum((u / np.hypot.reduce(u) - v / np.hypot.reduce(v)) ** 2) / 200) for u in us for v in vs]
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics, "KERNEL_CHUNK_ROWS", 7)
        measured = metrics.compute_mmd(torch.tensor(x), torch.tensor(y))
    assert measured == pytest.approx(
        1000 * (compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)), rel=1e-6
    )


@pytest.fixture
def image_directories():
    for name, seeds in {"a": [0, 1, 2], "copy": [2, 0, 1], "b": [3, 4]}.items():
        Path(name).mkdir()
        for index, seed in enumerate(seeds):
            tiny.make_image(seed, (64, 48 + 16 * (seed == 3))).save(f"{name}/{index}.PNG")


def parse_metrics(out):
    return {name: float(value) for name, value in (line.split(": ") for line in out.splitlines())}


@pytest.mark.slow
def test_custom_features_are_named_and_distinguish_sets(run_cli, image_directories):
    same, other = (
        parse_metrics(run_cli(fid, "a", name, "--features", "facebook/dinov2-small")[1]) for name in ("copy", "b")
    )
    assert list(other) == ["FD (dinov2-small)", "MMD (dinov2-small)"]
    assert all(abs(same[name]) < 0.01 < other[name] for name in other)
    Path("b/0.PNG").write_bytes(b"")
    assert "b/0.PNG" in run_cli(fid, "a", "b")[2] and "at least 2" in run_cli(fid, "a", "absent")[2]


@pytest.mark.slow
def test_defaults_are_inception_and_clip_without_fallback(run_cli, image_directories, monkeypatch):
    import transformers as hf
    from torch_fidelity import feature_extractor_inceptionv3 as inception

    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(inception, "load_state_dict_from_url", raise_connection_error)
    status, out, err = run_cli(fid, "a", "b")
    assert (status, out) == (2, "") and "--features facebook/dinov2-small" in err

    torch.manual_seed(0)
    size = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = hf.CLIPModel(hf.CLIPConfig(text_config=size, vision_config=size | {"image_size": 336, "patch_size": 14}))
    clip.save_pretrained("clip")
    (processor := hf.CLIPImageProcessor(do_resize=False, do_center_crop=False)).save_pretrained("clip")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {metrics.CLIP_MODEL: "clip"}[name])
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: {})  # it keeps its random weights
    monkeypatch.setattr(inception.FeatureExtractorInceptionV3, "load_state_dict", lambda *_: None)
    monkeypatch.setattr(metrics, "compute_frechet_distance", lambda x, _: x.shape[1])  # 2048² eigenvalues are slow
    measured = parse_metrics(run_cli(fid, "a", "b")[1])
    assert list(measured) == ["FID", "CMMD"] and measured["FID"] == 2048 and measured["CMMD"] > 0
    image = tiny.make_image(0, (336, 336))
    expected = clip.get_image_features(**processor([image], return_tensors="pt")).pooler_output
    torch.testing.assert_close(
        metrics._load_transformer(metrics.CLIP_MODEL, Path("clip"), "cpu")([image]), expected, atol=1e-4, rtol=0
    )


def test_downsampling_is_antialiased():
    stripes = Image.fromarray(np.tile(np.uint8([0, 255, 0]), (672, 224))).convert("RGB")
    embed = metrics._load_transformer("dino", metrics._resolve_model_directory("facebook/dinov2-small"), "cpu")
    large, shrunk = embed([stripes, stripes.resize((224, 224), Image.Resampling.BICUBIC)])
    assert torch.cosine_similarity(large, shrunk, dim=0) > 0.98


def test_linked_archived_and_16_bit_images_are_listed(image_directories, tmp_path, isolated_image_cache):
    assert len(fid.list_images(Path(shutil.make_archive("packed", "zip", "a")))) == 3
    Path("a/linked").symlink_to("../b")
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save("a/deep.jp2")
    assert len(fid.list_images(Path("a"))) == 6
    assert metrics.load_image(Path("a/deep.jp2")).getpixel((0, 0)) == (100, 100, 100)
