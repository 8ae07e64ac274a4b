"""Compare the full-size trainer with a plain loop, and time its data loader, on random shards in the real format."""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aurora.common.devices import use_autocast
from aurora.common.distributed import DistributedContext
from aurora.data.dataset import open_dataset
from aurora.data.shards import format_shard_name, write_shard
from aurora.networks.tokenizer import PAD
from aurora.training.batches import Batch, prefetch_steps
from aurora.training.config import TrainConfig, build_smoke_config
from aurora.training.micro_batch import estimate_joint_activations, estimate_micro_batch
from aurora.training.objective import sample_noise
from aurora.training.optimizers import NorMuon, build_optimizers
from aurora.training.run import RuntimeOptions, set_up_training
from aurora.training.stages import JointStage, TrainingSetup
from aurora.training.trainer import Trainer
from benchmarks.models import perturb_weights
from benchmarks.timing import (
    OPTIMIZED_LABEL,
    PartConfig,
    PartResult,
    Timing,
    check_compiled,
    check_difference,
    count_flops,
    time_call,
)

DEFAULT_CONFIG = TrainConfig()
PLAIN_LABEL = "Eager, padded, per-matrix optimizer"
FIRST_STEP = 4000  # All losses are active, and exactly one of the next four steps has the masked-language loss.


def write_random_shards(directory: Path, shard_count: int, images_per_shard: int) -> None:
    """Write shards whose images have one caption with a median of 130 words, and one or two with a median of 40."""
    rng = np.random.default_rng(0)
    words = np.array(["".join(rng.choice(list("abcdefghij"), 4)) for _ in range(9000)])
    latents = rng.standard_normal((images_per_shard, *DEFAULT_CONFIG.model.denoiser.latent_shape), np.float32)

    def make_caption(median_length: int) -> str:
        return " ".join(rng.choice(words, int(median_length * rng.lognormal(0, 0.4))))

    for shard in range(shard_count):
        median_lengths = [[130, 40, 40][: rng.choice([2, 3], p=[0.3, 0.7])] for _ in latents]
        captions = [[make_caption(length) for length in lengths] for lengths in median_lengths]
        write_shard(directory / format_shard_name("random", shard, shard_count), latents, captions)


class PlainLoop:
    """The trainer's recipe without its optimizations: eager, captions padded to 192, and NorMuon on each matrix."""

    def __init__(self, trainer: Trainer, config: TrainConfig) -> None:
        self.config = config
        self.device = trainer.world.device
        self.objective: Any = copy.deepcopy(trainer.objective)  # Only its modules are used. A copy is uncompiled.
        self.emas = [copy.deepcopy(ema.model) for ema in trainer.emas]
        muon, adam = build_optimizers(self.objective, config, config.text.lr_scale)
        matrices = [{**group, "params": [p]} for group in muon.param_groups for p in group["params"]]
        self.optimizers = [NorMuon(matrices), adam]

    def compute_loss(self, batch: Batch) -> Tensor:
        model = self.objective.model
        teacher = self.emas[0].denoiser
        settings = self.config.alignment
        latents, ids, dropped, t, teacher_t = (torch.from_numpy(array).to(self.device) for array in batch[:5])
        latents = latents.float()
        encoder = model.text_encoder
        noise = sample_noise(batch.noise_seeds, latents)
        mask = (ids != PAD) | dropped[:, None]
        text = torch.where(dropped[:, None, None], encoder.null_prompt, encoder(ids, ids != PAD))
        with torch.no_grad():
            noisy = torch.lerp(latents, noise, teacher_t.view(-1, 1, 1, 1))
            target = teacher.compute_features(
                settings.teacher_block, noisy, teacher_t, teacher.encode_context(text, mask)
            )
        noisy = torch.lerp(latents, noise, t.view(-1, 1, 1, 1))
        velocity, features = model.denoiser.forward_with_features(
            settings.student_block, noisy, t, model.denoiser.encode_context(text, mask)
        )
        flow_loss = F.mse_loss(velocity.float(), noise - latents)
        alignment_loss = self.objective.aligner.compute_loss(features, target)
        loss = (flow_loss + settings.weight * alignment_loss) * len(ids) / batch.global_batch_size
        if batch.masked:
            masked_ids, targets, is_target = (torch.from_numpy(array).to(self.device) for array in batch.masked[:3])
            logits = encoder.compute_token_logits(encoder(masked_ids, masked_ids != PAD)[is_target]).float()
            mlm = F.cross_entropy(logits, targets[is_target], reduction="sum") / batch.masked.global_token_count
            loss = loss + self.config.text.mlm_weight * mlm
        return loss

    def accumulate_gradients(self, batches: list[Batch]) -> dict[str, float]:
        total = torch.zeros((), device=self.device)
        for batch in batches:
            with use_autocast(self.device):
                loss = self.compute_loss(batch)
            loss.backward()
            total += loss.detach()
        norm = torch.nn.utils.clip_grad_norm_(self.objective.parameters(), self.config.clip_norm)
        return {"loss": total.item(), "gradient_norm": norm.item()}

    @torch.no_grad()
    def apply_gradients(self, learning_rate_scale: float) -> None:
        for optimizer in self.optimizers:
            optimizer.step()
        for ema, decay in zip(self.emas, self.config.emas, strict=True):
            for average, parameter in zip(ema.parameters(), self.objective.model.parameters(), strict=True):
                average.lerp_(parameter, 1 - decay)


def _measure_loader_rate(setup: TrainingSetup, steps: int) -> float:
    loader = copy.copy(setup.training)
    loader.config = replace(loader.config, batch_size=DEFAULT_CONFIG.batch_size)
    batches = prefetch_steps(
        lambda step: loader.load_joint_batches(step, [slice(None)]), range(FIRST_STEP, FIRST_STEP + steps)
    )
    return steps * DEFAULT_CONFIG.batch_size / time_call(lambda: sum(1 for _ in batches))[0]


def _time_update(trainer: Trainer | PlainLoop, repeats: int) -> float:
    """Apply the same gradients `repeats` times, and return the seconds of the last update."""
    gradients = [parameter.grad for parameter in trainer.objective.parameters()]
    for _ in range(repeats):
        for parameter, gradient in zip(trainer.objective.parameters(), gradients, strict=True):
            parameter.grad = gradient
        seconds, _ = time_call(trainer.apply_gradients, 1.0)
    return seconds


def _compare_trainers(part_config: PartConfig, setup: TrainingSetup) -> PartResult:
    config = setup.training.config
    stage = JointStage(replace(setup, compile=not part_config.small))
    optimized = stage.trainer
    plain = PlainLoop(optimized, config)
    trainers: dict[str, Trainer | PlainLoop] = {OPTIMIZED_LABEL: optimized, PLAIN_LABEL: plain}
    optimized.global_step = FIRST_STEP + 1  # This step has no masked-language loss.
    small_batch = setup.training.load_joint_batches(FIRST_STEP + 1, [slice(4)])
    flops_per_sample = count_flops(lambda: optimized.accumulate_gradients(small_batch)) / 4

    # Eager code needs more memory per sample, so the plain loop may get smaller micro-batches.
    activations = estimate_joint_activations(config.model)
    eager_limit = estimate_micro_batch(setup.model, activations, config.emas, setup.world.device, compiled=False)
    micro_batches = {
        OPTIMIZED_LABEL: stage.get_local_slices(),
        PLAIN_LABEL: setup.world.split_micro_batches(config.batch_size, eager_limit),
    }
    seconds: dict[str, list[float]] = {label: [] for label in trainers}
    difference = 0.0
    for step in [FIRST_STEP - 4, *range(FIRST_STEP, FIRST_STEP + 4)]:  # The first step compiles and warms up.
        optimized.global_step = step
        results = {}
        for label, trainer in trainers.items():
            trainer.objective.zero_grad()
            batches = setup.training.load_joint_batches(step, micro_batches[label])
            elapsed, results[label] = time_call(trainer.accumulate_gradients, batches)
            seconds[label].append(elapsed)
        errors = [abs(results[OPTIMIZED_LABEL][key] / value - 1) for key, value in results[PLAIN_LABEL].items()]
        difference = max(difference, *errors)
    check_compiled(part_config, stage.main_network)
    check_difference(PLAIN_LABEL, difference, 0.03 if part_config.is_gpu else 1e-4)

    update_repeats = 3 if part_config.is_gpu else 1  # A GPU's first update allocates memory and selects kernels.
    update_seconds = {label: _time_update(trainer, update_repeats) for label, trainer in trainers.items()}
    full_batch_size = DEFAULT_CONFIG.batch_size
    optimized_seconds, plain_seconds = (
        fmean(seconds[label][1:]) * full_batch_size / config.batch_size + update_seconds[label] for label in trainers
    )
    workload = f"Train one step of {full_batch_size} samples"
    if config.batch_size < full_batch_size:
        workload += f", extrapolated from {config.batch_size}"
    flops = flops_per_sample * full_batch_size
    timings = [
        Timing(workload, OPTIMIZED_LABEL, optimized_seconds, seconds[OPTIMIZED_LABEL][0], flops),
        Timing(workload, PLAIN_LABEL, plain_seconds, seconds[PLAIN_LABEL][0], None, difference),
    ]
    figures = {
        "plain": plain_seconds / optimized_seconds,
        "samples": full_batch_size / optimized_seconds,
        "update": update_seconds[OPTIMIZED_LABEL] / optimized_seconds,
    }
    return PartResult(figures, timings)


def benchmark_training(part_config: PartConfig) -> PartResult:
    config = replace(DEFAULT_CONFIG, batch_size=part_config.select_size(4, 4, DEFAULT_CONFIG.batch_size))
    if part_config.small:
        alignment = replace(DEFAULT_CONFIG.alignment, student_block=1, teacher_block=3)
        config = replace(config, model=build_smoke_config().model, alignment=alignment)
    with tempfile.TemporaryDirectory() as directory:
        # Loading time grows with the shards per batch, and in the real data nearly every sample is in another shard.
        write_random_shards(Path(directory), *((2, 64) if part_config.small else (600, 12)))
        world = DistributedContext(part_config.device)
        setup = set_up_training(config, open_dataset(directory), Path(directory, "run"), RuntimeOptions(), None, world)
        perturb_weights(setup.model)
        loader_rate = _measure_loader_rate(setup, 2 if part_config.small else 40)
        result = _compare_trainers(part_config, setup)
    return replace(result, figures=result.figures | {"loader": loader_rate})
