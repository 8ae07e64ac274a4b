"""Each number of the model card's training section, as the trainer applies it."""

from collections import Counter
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pytorch_optimizer import NorMuon as ReferenceNorMuon
from scipy import stats

from aurora.common.errors import InputError
from aurora.data.corpus import Corpus, index_captions
from aurora.data.shards import open_shard, write_shard
from aurora.networks.model import Aurora
from aurora.networks.tokenizer import BOS, EOS, MASK, PAD, encode_prompts
from aurora.training.batches import BatchLoader, corrupt_tokens, find_boosted_tokens, select_masked_tokens
from aurora.training.config import Masking, TrainConfig, build_demo_config, build_smoke_config, validate_config
from aurora.training.objective import JointObjective, sample_noise
from aurora.training.optimizers import EMA, NorMuon, build_optimizers, compute_learning_rate_scale
from tests import tiny

RECIPE = TrainConfig()
CAPTIONS = ["a cat", "three red cars to the left of a penguin", "two dogs"]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """100 images whose latents contain their index."""
    directory = tmp_path_factory.mktemp("corpus")
    write_shard(directory / "a.npz", np.arange(100).reshape(-1, 1, 1, 1) + np.zeros((8, 4, 4)), [CAPTIONS] * 100)
    shards = [open_shard(directory / "a.npz")]
    index_captions(directory / "tokens", shards, tiny.build_tokenizer(), 40)
    return Corpus(directory / "tokens", shards, 40)


def load_batch(corpus, step, size, **changes):
    config = replace(RECIPE, batch_size=size, **changes)
    loader = BatchLoader(corpus, find_boosted_tokens(tiny.build_tokenizer()), config)
    return loader.load_joint_batches(step, [slice(None)])[0]


def test_defaults_match_model_card():
    assert (RECIPE.steps, RECIPE.batch_size, RECIPE.clip_norm, RECIPE.emas) == (
        235_000,
        512,
        1.0,
        (0.999, 0.9995, 0.9998),
    )
    stage = RECIPE.pretraining
    text = RECIPE.model.text_encoder
    assert (stage.steps, stage.batch_size, stage.masking.rate, stage.masking.mean_span) == (16_000, 1024, 0.25, 2.5)
    assert (text.vocab_size, text.max_tokens) == (16_384, 192)
    assert (RECIPE.alignment.student_block, RECIPE.alignment.teacher_block) == (6, 16)
    assert (RECIPE.text.mlm_weight, RECIPE.text.masking.rate) == (0.05, 0.15)


def test_schedules_match_model_card():
    steps = [0, 1499, 2999, 188_000, 211_500, 235_000]
    rates = [
        compute_learning_rate_scale(step, RECIPE.steps, RECIPE.warmup_steps, RECIPE.decay_fraction) for step in steps
    ]
    assert rates == pytest.approx([1 / 3000, 0.5, 1, 1, 0.5, 0])
    steps = [0, 1999, 2000, 90_000, 120_000, 150_000, 234_999]
    assert [RECIPE.alignment.get_weight(step) for step in steps] == pytest.approx([0, 0, 0.2, 0.2, 0.1, 0, 0])
    assert [RECIPE.text.is_frozen(step) for step in (0, 2999, 3000)] == [True, True, False]
    assert [step for step in range(3010) if RECIPE.text.has_mlm(step)] == [3000, 3004, 3008]


def test_scale_to_steps_keeps_proportions():
    tenth = RECIPE.scale_to_steps(23_500)
    assert (tenth.steps, tenth.warmup_steps, tenth.pretraining.steps, tenth.text.frozen_steps) == (
        23_500,
        300,
        1600,
        300,
    )
    assert (tenth.alignment.start, tenth.alignment.anneal_from, tenth.alignment.anneal_to) == (200, 9000, 15_000)
    assert RECIPE.scale_to_steps(RECIPE.steps) == RECIPE


def test_invalid_settings_are_named():
    for preset in (RECIPE, build_demo_config(), build_smoke_config()):
        validate_config(preset)
    for name, value in {
        "null_prompts": 10,
        "batch_size": 0,
        "muon_lr": float("nan"),
        "emas": (1.0,),
        "seed": -1,
    }.items():
        with pytest.raises(InputError, match=name):
            validate_config(replace(RECIPE, **{name: value}))


def test_sampling_rates_match_model_card(corpus):
    batch = load_batch(corpus, 3000, 40_000)
    lengths = Counter((batch.ids != PAD).sum(1).tolist())
    fractions = [lengths[len(ids)] / 40_000 for ids in encode_prompts(tiny.build_tokenizer(), CAPTIONS[1:2], 40)]
    assert fractions == pytest.approx([0.8], abs=0.01)
    _, counts = np.unique(batch.ids, axis=0, return_counts=True)
    assert sorted(counts / 40_000) == pytest.approx([0.1, 0.1, 0.8], abs=0.01)
    assert batch.dropped.mean() == pytest.approx(0.1, abs=0.005)
    assert stats.kstest(batch.t, lambda t: 0.9 * stats.norm.cdf(np.log(t / (1 - t))) + 0.1 * t).statistic < 0.007
    assert (batch.t < 0.05).mean() == pytest.approx(0.0065, abs=0.0015)  # 0.0016 without the uniform part
    assert stats.kstest((batch.t - batch.teacher_t)[batch.t > 0.2], "uniform", (0, 0.2)).statistic < 0.01
    assert batch.teacher_t.min() == 0 and len(set(batch.noise_seeds)) == 40_000
    is_unboosted = (batch.ids > MASK) & ~find_boosted_tokens(tiny.build_tokenizer())[batch.ids]
    assert batch.masked.selected[is_unboosted].mean() == pytest.approx(0.15, abs=0.005)


def test_each_epoch_is_a_new_permutation(corpus):
    image_indices = np.concatenate([load_batch(corpus, step, 40).latents[:, 0, 0, 0] for step in range(5)]).reshape(
        2, 100
    )
    assert (np.sort(image_indices) == np.arange(100)).all() and (image_indices[0] != image_indices[1]).any()
    assert (load_batch(corpus, 0, 40, seed=1).latents[:, 0, 0, 0] != image_indices[0, :40]).any()


def test_masking_uses_spans_and_boosts_listed_words():
    tokenizer = tiny.build_tokenizer()
    rng = np.random.default_rng(0)
    boosted = find_boosted_tokens(tokenizer)
    words = {
        word: boosted[tokenizer.token_to_id(f"Ġ{word}")] for word in ("three", "left", "red", "metal", "the", "and")
    }
    assert [word for word in words if not words[word]] == ["the", "and"]
    ids = np.full((500, 192), tokenizer.token_to_id("Ġthe"))
    ids[250:, ::2] = tokenizer.token_to_id("Ġred")
    ids[:, 0] = BOS
    ids[:, -2] = EOS
    ids[:, -1] = PAD
    selected = select_masked_tokens(rng, ids, boosted, Masking(0.25))
    assert not selected[:, [0, -2, -1]].any()
    assert selected[:250, 1:-2].mean() == pytest.approx(0.25, abs=0.01)
    assert selected[boosted[ids]].mean() == pytest.approx(0.5, abs=0.015)
    span_lengths = [len(list(span)) for is_selected, span in groupby(selected[:250].ravel()) if is_selected]
    assert np.mean(span_lengths) == pytest.approx(2.5, abs=0.1)
    corrupted = corrupt_tokens(rng, ids, selected, 400)
    assert (corrupted[~selected] == ids[~selected]).all()
    assert [(corrupted == x)[selected].mean() for x in (MASK, ids)] == pytest.approx([0.8, 0.1], abs=0.01)


def test_loss_matches_per_sample_reference(corpus, monkeypatch):
    monkeypatch.setattr("aurora.training.objective.GROUP_TOKENS", {"cpu": 100})
    config = replace(RECIPE, alignment=replace(RECIPE.alignment, student_block=1, teacher_block=3))
    model = tiny.build_model()
    teacher = tiny.build_model(seed=1).denoiser
    objective = JointObjective(model, teacher, config)
    batch = load_batch(corpus, 120_000, 8, null_prompts=0.3)
    batch = batch._replace(latents=batch.latents / 50)
    assert 0 < batch.dropped.sum() < 8
    losses = objective(batch, 120_000)
    outputs = {}
    for name, block in {"student": model.denoiser.blocks[0], "teacher": teacher.blocks[2]}.items():
        block.register_forward_hook(lambda _, __, out, name=name: outputs.update({name: out}))

    flow = []
    alignment = []
    mlm = []
    encoder = model.text_encoder
    for row in range(8):
        is_token = batch.ids[row] != PAD
        ids, corrupted = (torch.tensor(each[row, is_token])[None] for each in (batch.ids, batch.masked.ids))
        text = encoder.null_prompt[None] if batch.dropped[row] else encoder(ids, ids != PAD)
        z = torch.tensor(batch.latents[row : row + 1]).float()
        noise = sample_noise(batch.noise_seeds[row : row + 1], z)
        velocity, _ = (
            network((1 - t) * z + t * noise, torch.tensor([t]), network.encode_context(text))
            for network, t in ((model.denoiser, float(batch.t[row])), (teacher, float(batch.teacher_t[row])))
        )
        flow.append((velocity - (noise - z)).square().mean())
        pair = (F.layer_norm(x, [32]) for x in (objective.projector(outputs["student"]), outputs["teacher"]))
        alignment.append(F.smooth_l1_loss(*pair, beta=0.05))
        errors = F.cross_entropy(
            encoder.compute_token_logits(encoder(corrupted, ids != PAD))[0], ids[0], reduction="none"
        )
        mlm.append(errors[batch.masked.selected[row, is_token]])
    expected = {
        "flow": torch.stack(flow).mean(),
        "alignment": torch.stack(alignment).mean(),
        "mlm": torch.cat(mlm).mean(),
    }
    expected["loss"] = expected["flow"] + 0.1 * expected["alignment"] + 0.05 * expected["mlm"]
    torch.testing.assert_close({name: losses[name] for name in expected}, expected)
    losses["loss"].backward()
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_parameter_groups_match_model_card():
    with torch.device("meta"):
        objective = JointObjective(Aurora(), Aurora().denoiser, RECIPE)
    muon, adam = build_optimizers(objective, RECIPE, RECIPE.text.lr_scale)
    assert (muon.defaults["momentum"], adam.defaults["betas"]) == (0.95, (0.9, 0.95))
    groups = {}
    grouped_names = []
    for kind, optimizer in {"muon": muon, "adam": adam}.items():
        for group in optimizer.param_groups:
            grouped_names += group["param_names"]
            short_names = {".".join(p for p in name.split(".")[1:] if not p.isdigit()) for name in group["param_names"]}
            groups[kind, group["lr"], group["weight_decay"]] = short_names
    assert sorted(grouped_names) == sorted(name for name, _ in objective.named_parameters())

    def expand_names(prefix, text, suffix=""):
        return {f"{prefix}.{name}{suffix}" for name in text.split()}

    hidden = "attn.qkv attn.out mlp.in_proj mlp.out_proj"
    norms = "norm1 norm2 norm3 attn.q_norm attn.k_norm cross.q_norm cross.k_norm"
    assert groups == {
        ("muon", 1e-3, 0.01): expand_names("denoiser.blocks", f"{hidden} cross.q cross.kv cross.out", ".weight")
        | expand_names("denoiser", "time_mlp pool_mlp ada", ".weight"),
        ("muon", 5e-4, 0.01): expand_names("text_encoder.blocks", hidden, ".weight"),
        ("adam", 3e-4, 0.01): expand_names("denoiser", "patch_in patch_out", ".weight")
        | {"weight"},  # The projector's.
        ("adam", 3e-4, 0): expand_names("denoiser.blocks", f"{norms} mlp.conv", ".weight")
        | expand_names("denoiser", "time_mlp pool_mlp ada patch_out", ".bias")
        | expand_names("denoiser", "blocks.mod_table out_table skip_gates norm.weight")
        | {"bias"},
        ("adam", 2.5e-4, 0): {"text_encoder.token_embedding.weight"},
        ("adam", 1.5e-4, 0.01): {"text_encoder.mlm_head.weight"},
        ("adam", 1.5e-4, 0): expand_names(
            "text_encoder", "null_prompt norm.weight blocks.norm1.weight blocks.norm2.weight"
        ),
    }


def test_normuon_matches_reference_implementation():
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(8, 24), (8, 24), (24, 8)]]
    actual, expected = ([torch.nn.Parameter(value.clone()) for value in start] for _ in range(2))
    settings = {"lr": 0.01, "weight_decay": 0.1}
    reference = ReferenceNorMuon(
        [{"params": expected, "use_muon": True}], nesterov=False, update_scale="match_rms", **settings
    )
    optimizer = NorMuon(actual, **settings)
    for _ in range(5):
        for parameter, reference_parameter in zip(actual, expected, strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference_parameter.grad = parameter.grad.clone()
        optimizer.step()
        reference.step()
    for parameter, reference_parameter, value in zip(actual, expected, start, strict=True):
        # The tolerance is wide, because the reference iterates in bfloat16.
        assert (parameter - reference_parameter).norm() < 0.03 * (reference_parameter - value).norm()


def test_ema_is_bias_corrected():
    layer = torch.nn.Linear(1, 1, bias=False)
    ema = EMA(layer, 0.9)
    for step, value in enumerate([1.0, 2.0, 3.0], start=1):
        layer.weight.data.fill_(value)
        ema.update_average(layer, step)
    assert ema.model.weight.item() == pytest.approx(np.average([1, 2, 3], weights=[0.81, 0.9, 1]))
