import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
import torch

from aurora import AuroraPipeline, export
from aurora.checkpoints import DEMO_RUN
from aurora.common.errors import InputError
from aurora.sampling.bundler import bundle_source
from tests import tiny

PROMPTS = ["three red cars  to the left of a penguin", "Café <pad>"]
QUICK_START = f"""
import importlib.util, sys
import numpy as np, torch
from diffusers import DiffusionPipeline

assert importlib.util.find_spec("aurora") is None
for name in sys.argv[1:]:
    for dtype in (None, torch.bfloat16):
        pipe = DiffusionPipeline.from_pretrained(name, custom_pipeline=name, trust_remote_code=True, torch_dtype=dtype)
        generator = torch.Generator(device="cpu").manual_seed(0)
        images = pipe.to("cpu")(prompt={PROMPTS}, num_inference_steps=4, guidance_scale=4.0, generator=generator).images
        np.save(f"{{name}}-{{dtype}}.npy", np.stack(images))
"""


@pytest.mark.slow
def test_export_matches_native_pipeline_without_this_package(tmp_path):
    flux = tiny.write_flux2_run(tmp_path / "flux")
    expected = {}
    for name, run in {"demo": DEMO_RUN, "flux2": flux}.items():
        export.main(export.Options(out=Path(name), run=run))
        generator = torch.Generator().manual_seed(0)
        expected[name] = np.stack(AuroraPipeline.from_run(run)(PROMPTS, 4, generator=generator).images)
    shutil.rmtree(flux)

    Path("libraries").mkdir()  # Every installed package except this one.
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "aurora" not in path.name:
            Path("libraries", path.name).symlink_to(path)
    environment = os.environ | {"PYTHONPATH": "libraries", "HF_MODULES_CACHE": str(tmp_path / "modules")}
    subprocess.run([sys.executable, "-S", "-c", QUICK_START, *expected], check=True, env=environment)
    for name, images in expected.items():
        assert images.std() > 5 and np.array_equal(np.load(f"{name}-None.npy"), images)
        assert abs(np.load(f"{name}-torch.bfloat16.npy") - images.astype(int)).mean() < 5
    weights = {path.parent.name for path in Path("flux2").glob("*/diffusion_pytorch_model.safetensors")}
    assert weights == {"text_encoder", "transformer", "vae"}


@pytest.mark.parametrize(
    "class_name",
    ["AuroraIMG2Pipeline", "AuroraTextEncoder", "AuroraTransformer", "AuroraCellCodec", "AuroraTaef2Decoder"],
)
def test_bundle_contains_only_inference_code(class_name):
    source = bundle_source(export.EXPORTED_MODULE, class_name)
    definitions = [node for node in ast.parse(source).body if not isinstance(node, ast.Import | ast.ImportFrom)]
    names = [getattr(node, "name", None) or ast.unparse(getattr(node, "targets", [node])[0]) for node in definitions]
    assert class_name in names
    assert len(set(names)) == len(names), "Two modules define the same name."
    assert not re.search(r"(from|import) aurora\b|compile_blocks|_call_impl|train_tokenizer|logging", source)


def test_export_rejects_nonempty_directory():
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="not empty"):
        export.main(export.Options(out=Path("out")))
