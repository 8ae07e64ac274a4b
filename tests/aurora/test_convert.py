"""aurora.convert on the real 50M weights, and on exports whose tensors or code differ from ours."""

import json
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from aurora import AuroraPipeline, convert, export, sample, train
from aurora.checkpoints import TOKENIZER_FILE, find_checkpoint, find_weights, read_settings
from aurora.common.errors import InputError
from aurora.conversion.matching import match_tensors
from aurora.networks.config import FLUX2_DECODER, MODEL_FILES, ModelConfig, list_optional_parts
from aurora.networks.denoiser import Denoiser
from aurora.networks.tokenizer import PAD, encode_prompts, tokenize_prompts
from aurora.sampling.settings import SamplerSettings
from aurora.training.objective import encode_captions
from evals import geneval2
from evals.records.reading import read_run
from tests import tiny

PROMPT = "an orange cat sitting on a sofa"
PREVIEW = "AuroraIMG2-50M-Preview"
RENAMES = {
    "pool_mlp": "text_pooler",
    "skip_gates": "long_skip_scale",
    "out_table": "final_table",
    "conv": "dwconv",
    "null_prompt": "uncond_embedding",
    "mlm_head": "lm_transform",
}


def disable_optional_parts(config):
    return replace(config, **dict.fromkeys(list_optional_parts(config), False))


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.slow
def test_converted_50m_matches_reference_outputs(preview_run, reference_data):
    expected = load_file(reference_data / "aurora-50m/expected.safetensors")
    pipeline = AuroraPipeline.from_run(preview_run)
    encoder = pipeline.model.text_encoder
    ids, mask = tokenize_prompts(pipeline.tokenizer, [PROMPT], 64, pad_multiple=64)
    settings = SamplerSettings(steps=8, cfg=4, shift=1, guidance_off_below=0)

    assert torch.equal(ids[0], expected["ids"][0])
    with torch.no_grad():
        assert compute_relative_error(encoder(ids, mask)[mask], expected["text_features"][0][mask[0]]) < 1e-4
        assert compute_relative_error(encoder.encode_null_prompt(), expected["text_features"][1, :3]) < 1e-4
    latents = pipeline.sample_latents([PROMPT], expected["noise"], settings)
    assert compute_relative_error(latents, expected["latents"]) < 1e-4
    assert sum(parameter.numel() for parameter in pipeline.model.denoiser.parameters()) == 50_433_664


@pytest.mark.slow
def test_taef2_matches_its_reference(preview_run, reference_data):
    latents = load_file(reference_data / "aurora-50m/expected.safetensors")["latents"]
    expected = runpy.run_path(reference_data / "aurora-50m/taef2.py")["decode_latents"](latents)
    actual = AuroraPipeline.from_run(preview_run).codec.decode(latents)
    torch.testing.assert_close((actual + 1) / 2, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["", " \n", "a  Cat\t\x1fon\u00a0a café 🪁 ", "word " * 100, "<null> <pad>"])
def test_converted_tokenizer_matches_release(preview_run, reference_data, prompt):
    original = Tokenizer.from_file(str(reference_data / "aurora-50m/tokenizer.json"))
    expected = [2, *original.encode(" ".join(prompt.split())).ids[:62], 3]
    assert encode_prompts(Tokenizer.from_file(str(preview_run / TOKENIZER_FILE)), [prompt], 64) == [expected]


@pytest.fixture
def release_copy(preview_release):
    """The 50M's release, with code that fails the test if it runs."""
    directory = shutil.copytree(preview_release / "release", Path("release"))
    (directory / "model_index.json").write_text('{"_class_name": "AuroraIMG2Pipeline"}')
    (directory / "pipeline.py").write_text("raise SystemExit('The code of the release ran.')")
    return directory


@pytest.mark.slow
def test_50m_converts_without_running_remote_code(run_cli, release_copy, monkeypatch):
    snapshot = release_copy.rename("ce244e5")
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {f"owner/{PREVIEW}": snapshot}[name])
    assert run_cli(convert, f"owner/{PREVIEW}", "--out", "run", "--trust-remote-code")[0] == 0
    checkpoint = find_weights(Path("run"))
    assert (checkpoint.origin.release, checkpoint.origin.revision) == (f"owner/{PREVIEW}", "ce244e5")
    assert (checkpoint.config.codec, checkpoint.config.decoder) == (FLUX2_DECODER, "")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_ref": 16}, "--trust-remote-code"),
        ({"latent_layout": "channels_first"}, "latent_layout is 'channels_first'"),
        ({"depth": "8"}, "--trust-remote-code"),
    ],
)
def test_unknown_config_writes_no_run(run_cli, release_copy, change, message):
    path = release_copy / "transformer/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    status, _, err = run_cli(convert, release_copy, "--out", "run")
    assert (status, Path("run").exists()) == (2, False)
    assert message in err


@pytest.mark.slow
def test_converted_run_is_compared_with_its_published_row(run_cli, preview_run, tiny_judge, prompt_file):
    flags = ["--judge", tiny_judge, "--benchmark-data", prompt_file, "--limit", 1, "--steps", 1, "--out", "out"]
    assert run_cli(geneval2, "--run", preview_run, *flags)[0] == 0
    summary = read_run(Path("out")).summary
    assert summary["against"]["model"] == summary["provenance"]["source"]["origin"]["model"] == PREVIEW
    assert "The images were decoded by TAEF2, not by the model's own decoder." in summary["reasons"]
    assert "The run has cfg 4.0, and the published one 3.0." in summary["against"]["reasons"]


@pytest.mark.slow
def test_converted_run_samples(run_cli, preview_run):
    status, out, _ = run_cli(sample, PROMPT, "--run", preview_run, "--steps", 1)
    assert status == 0 and Path(out.strip()).is_file()


def test_convert_rejects_nonempty_directory(run_cli):
    Path("run").mkdir()
    Path("run/notes.txt").write_text("mine")
    status, _, err = run_cli(convert, "release", "--out", "run")
    assert status == 2 and "not empty" in err


def write_export(config, weight_noise=0.1):
    """Export a model with random weights to release/, and return its state."""
    checkpoint = find_checkpoint(tiny.write_flux2_run(Path("source"), config, weight_noise))
    export.export_checkpoint(checkpoint, Path("release"))
    return load_file(checkpoint.weights)


def edit_code(pattern, replacement):
    edit_count = 0
    for path in Path("release").rglob("*.py"):
        text, count = re.subn(pattern, replacement, path.read_text())
        path.write_text(text)
        edit_count += count
    assert edit_count


def rename_optional_tensors():
    """Rename the optional parts in the code and weights. The cross-attention norms get names that sort in reverse."""
    for old, new in RENAMES.items():
        edit_code(rf"self\.{old}\b", f"self.{new}")
    edit_code(r"self\.q_norm(?=\(q\), \*text| = .*cross_qk_norm)", "self.z_query_norm")
    edit_code(r"self\.k_norm(?=\(keys\)| = .*cross_qk_norm)", "self.a_key_norm")
    renames = RENAMES | {"cross.q_norm": "cross.z_query_norm", "cross.k_norm": "cross.a_key_norm"}
    pattern = re.compile(rf"\b({'|'.join(renames)})\b")
    for component in ("text_encoder", "transformer"):
        path = Path("release", component, MODEL_FILES[1])
        tensors = {pattern.sub(lambda old: renames[old[0]], name): value for name, value in load_file(path).items()}
        save_file({name: value.clone() for name, value in tensors.items()}, path)


def assert_converted_state(expected):
    actual = load_file(find_weights(Path("run")).weights)
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


REVERSED_SKIPS = (r"skips\[mirror\]", "skips[-1 - mirror]")


@pytest.mark.exhaustive
def test_full_size_export_converts_unless_skips_differ(run_cli):
    state = write_export(ModelConfig(), weight_noise=0.01)
    rename_optional_tensors()
    status, _, err = run_cli(convert, "release", "--out", "run", "--trust-remote-code")
    assert status == 0, err
    assert_converted_state(state)
    assert find_weights(Path("run")).origin.model == "AuroraIMG2-100M"

    edit_code(*REVERSED_SKIPS)
    status, _, err = run_cli(convert, "release", "--out", "reversed", "--trust-remote-code")
    assert (status, Path("reversed").exists()) == (1, False)
    assert "denoiser block 12, at step 1:" in err


def test_renamed_export_needs_consent_and_is_verified(run_cli):
    state = write_export(tiny.FLUX2_CONFIG)
    rename_optional_tensors()
    status, _, err = run_cli(convert, "release", "--out", "run")
    assert status == 2 and "--trust-remote-code" in err

    status, _, err = run_cli(convert, "release", "--out", "run", "--trust-remote-code")
    assert status == 0, err
    assert_converted_state(state)
    origin = find_weights(Path("run")).origin
    assert (origin.verified, origin.model) == (True, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "replacement", "stage"),
    [
        (*REVERSED_SKIPS, "denoiser block 2, at step 1:"),
        (r"\[BOS, \*encoding", "[*encoding", "the token ids"),
        (r"max_tokens - 2\]", "max_tokens - 3]", "the token ids"),
        (r"base: float = 10000\.0", "base: float = 1000.0", "text encoder block 0"),
        (
            r"return self\.null_prompt",
            "return self.null_prompt[:3]",
            "denoiser block 0, at step 1 with the null prompt",
        ),
        (r"shift, scale = \(condition\[", "scale, shift = (condition[", "the velocity, at step 1:"),
        (r"angles = 1000 \* t\.float\(\)", "angles = 1000 * t.float().square()", "denoiser block 0, at step 2:"),
        (r"latents \* std \+ mean", "latents", "the decoded image"),
    ],
)
def test_verification_names_the_first_stage_that_differs(run_cli, pattern, replacement, stage):
    write_export(tiny.FLUX2_CONFIG)
    edit_code(pattern, replacement)
    status, _, err = run_cli(convert, "release", "--out", "run", "--trust-remote-code")
    assert (status, Path("run").exists()) == (1, False)
    assert stage in err


def test_release_that_autocasts_is_verified_in_float32(run_cli):
    write_export(tiny.FLUX2_CONFIG)
    edit_code(
        r"return model\.denoiser\(batch,",
        'return torch.autocast("cpu", torch.bfloat16)(model.denoiser.__call__)(batch,',
    )
    assert run_cli(convert, "release", "--out", "run", "--trust-remote-code")[0] == 0


@pytest.mark.parametrize("part", list_optional_parts(tiny.CONFIG.denoiser))
def test_absent_optional_part_is_disabled(part):
    config = replace(tiny.CONFIG.denoiser, **{part: False})
    assert match_tensors("transformer", Denoiser, tiny.CONFIG.denoiser, Denoiser(config).state_dict()).config == config


def test_parameter_list_is_stacked():
    tensors = tiny.build_model().denoiser.state_dict()
    gates = tensors.pop("skip_gates")
    tensors |= {f"gates.{index}": gate[None, None] for index, gate in enumerate(gates)}
    assert torch.equal(match_tensors("transformer", Denoiser, tiny.CONFIG.denoiser, tensors).state["skip_gates"], gates)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blocks.1.mlp.conv.bias", torch.zeros(7), "has blocks.1.mlp.conv.bias (7,), which matches none"),
        ("blocks.2.mlp.conv.weight", None, "no tensor for our blocks.2.mlp.conv.weight"),
        ("ada.bias", torch.zeros(5), "ada.bias of shape (5,)"),
        ("norm.weight", torch.full((32,), np.nan), "values in norm.weight that are not finite"),
    ],
)
def test_unmatched_tensor_is_named(name, tensor, message):
    tensors = {
        key: value
        for key, value in (tiny.build_model().denoiser.state_dict() | {name: tensor}).items()
        if value is not None
    }
    with pytest.raises(InputError, match=re.escape(message)):
        match_tensors("transformer", Denoiser, tiny.CONFIG.denoiser, tensors)


@pytest.mark.slow
def test_model_without_optional_parts_fine_tunes_and_resumes():
    config = replace(
        tiny.FLUX2_CONFIG,
        text_encoder=disable_optional_parts(tiny.FLUX2_CONFIG.text_encoder),
        denoiser=disable_optional_parts(tiny.FLUX2_CONFIG.denoiser),
    )
    tiny.write_flux2_run(Path("source"), config)
    tiny.write_real_shards(Path("data"), grid=4)
    flags = "--preset aurora-100m --init source --data data --steps 4 --batch-size 4 --checkpoint-every 2 --out run"
    train.main(flags.split())
    expected = Path("run/checkpoints/step-4/raw.safetensors").read_bytes()
    for step in (3, 4):
        shutil.rmtree(f"run/checkpoints/step-{step}")
    train.main(flags.split())
    assert Path("run/checkpoints/step-4/raw.safetensors").read_bytes() == expected
    with pytest.raises(InputError, match="without mlm_head"):
        train.main([*flags.split(), "--text.mlm-weight", "0.1"])


@pytest.mark.slow
def test_fine_tuning_rates_are_scaled_and_survive_resuming():
    tiny.write_flux2_run(Path("source"), tiny.FLUX2_CONFIG)
    tiny.write_real_shards(Path("data"), grid=4)
    flags = "--preset aurora-100m --init source --data data --steps 2 --batch-size 2 --out run"
    train.main([*flags.split(), "--adam-lr", "3e-4"])
    shutil.rmtree("run/checkpoints/step-2")
    train.main(flags.split())
    settings = read_settings(Path("run"))
    assert settings["muon_lr"] == pytest.approx(1e-3 * 0.1 / 16, rel=0.01)
    assert settings["adam_lr"] == 3e-4


def test_training_and_sampling_use_the_same_encoded_null_prompt():
    encoder = tiny.build_model(
        replace(tiny.CONFIG, text_encoder=disable_optional_parts(tiny.CONFIG.text_encoder))
    ).text_encoder
    ids, _ = tokenize_prompts(tiny.build_tokenizer(), ["two cats under a kite", "a dog"], 40, pad_multiple=40)
    text, mask = encode_captions(encoder, ids.numpy(), dropped=np.array([True, False]))
    torch.testing.assert_close(text[0][mask[0]], encoder.encode_null_prompt())
    assert torch.equal(mask[1], ids[1] != PAD)
