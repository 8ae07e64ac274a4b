"""The losses of both stages. Each is scaled so that its sum over the micro-batches is the global batch's mean."""

import math
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from aurora.common.devices import disable_cudnn_attention
from aurora.networks.backbone import Backbone
from aurora.networks.model import Aurora
from aurora.networks.text_encoder import FrozenTextEncoder, TextEncoder
from aurora.networks.tokenizer import PAD
from aurora.training.batches import Batch, MaskedText
from aurora.training.config import TrainConfig

Encoder = TextEncoder | FrozenTextEncoder
Losses = dict[str, Tensor]  # "loss" is minimized, and the others are only logged.
ALIGNMENT_BETA = 0.05  # The threshold of the smooth L1 loss.
# Captions are encoded in groups of similar length. Below this many padded tokens, a group's overhead dominates.
GROUP_TOKENS = {"cpu": 512, "cuda": 8192}
MAX_GROUPS = 4


def _to_device(module: nn.Module, array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array)).to(next(module.parameters()).device, non_blocking=True)


def _encode_groups(encoder: Encoder, ids: np.ndarray, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Encode `rows` of `ids` in groups of similar length, so that each is padded only to its longest caption.

    Yields each group's rows and their features, (rows, tokens, width).
    """
    lengths = (ids != PAD).sum(1)
    padded_tokens = len(rows) * ids.shape[1]
    group_count = math.ceil(padded_tokens / GROUP_TOKENS[next(encoder.parameters()).device.type])
    group_count = min(max(group_count, 1), MAX_GROUPS)
    rows_by_length = rows[np.argsort(lengths[rows], kind="stable")]
    for group in np.array_split(rows_by_length, group_count):
        if len(group):
            # Pad to a multiple of 8, which fused attention kernels require.
            length = math.ceil(lengths[group].max() / 8) * 8
            tokens = _to_device(encoder, ids[group, :length])
            with disable_cudnn_attention():  # The groups have over a hundred distinct shapes.
                features = encoder(tokens, tokens != PAD)
            yield group, features


def encode_captions(encoder: Encoder, ids: np.ndarray, dropped: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return features (batch, max_tokens, width) and their mask. A dropped caption gets the null prompt's features."""
    max_tokens = encoder.config.max_tokens
    null = encoder.encode_null_prompt()
    text = F.pad(null, (0, 0, 0, max_tokens - len(null))).repeat(len(ids), 1, 1)
    for rows, features in _encode_groups(encoder, ids, np.flatnonzero(~dropped)):
        text[_to_device(encoder, rows), : features.shape[1]] = features
    mask = np.where(dropped[:, None], np.arange(max_tokens) < len(null), ids != PAD)
    return text, _to_device(encoder, mask)


def compute_mlm_losses(encoder: TextEncoder, batch: MaskedText) -> Losses:
    """Return the masked-token loss and accuracy. Logits are computed for the selected tokens only."""
    features = []
    targets = []
    for rows, encoded in _encode_groups(encoder, batch.ids, np.arange(len(batch.ids))):
        row, position = np.nonzero(batch.selected[rows])
        features.append(encoded[_to_device(encoder, row), _to_device(encoder, position)])
        targets.append(batch.targets[rows[row], position])
    logits = encoder.compute_token_logits(torch.cat(features)).float()
    target = _to_device(encoder, np.concatenate(targets))
    total = max(1, batch.global_token_count)
    return {
        "mlm": F.cross_entropy(logits, target, reduction="sum") / total,
        "mlm_accuracy": (logits.argmax(-1) == target).sum() / total,
    }


def sample_noise(seeds: np.ndarray, like: Tensor) -> Tensor:
    """Sample noise with the shape and device of `like`, from one seed for each sample."""
    noise = torch.empty_like(like)
    generator = torch.Generator(like.device)
    for row, seed in zip(noise, seeds.tolist(), strict=True):
        row.normal_(generator=generator.manual_seed(seed))
    return noise


def compute_flow_losses(
    model: Aurora, batch: Batch, is_text_frozen: bool = False, aligner: "Aligner | None" = None
) -> Losses:
    """Return the flow-matching loss, and the alignment loss if `aligner` is set.

    The denoiser predicts ε − z from z_t = (1 − t)·z + t·ε.
    """
    denoiser = model.denoiser
    batch_fraction = len(batch.ids) / batch.global_batch_size
    with torch.set_grad_enabled(torch.is_grad_enabled() and not is_text_frozen):
        text, mask = encode_captions(model.text_encoder, batch.ids, batch.dropped)
    latents = _to_device(denoiser, batch.latents).float()
    noise = sample_noise(batch.noise_seeds, latents)

    def build_inputs(network: Backbone, times: np.ndarray) -> tuple[Any, ...]:
        t = _to_device(network, times)
        noisy = torch.lerp(latents, noise, t[:, None, None, None])
        return noisy, t, network.encode_context(text, mask)

    losses = {}
    if aligner:
        with torch.no_grad():
            teacher_inputs = build_inputs(aligner.teacher, batch.teacher_t)
            target = aligner.teacher.compute_features(aligner.teacher_block, *teacher_inputs)
        velocity, features = denoiser.forward_with_features(aligner.student_block, *build_inputs(denoiser, batch.t))
        losses["alignment"] = batch_fraction * aligner.compute_loss(features, target)
    else:
        velocity = denoiser(*build_inputs(denoiser, batch.t))
    return {"flow": batch_fraction * F.mse_loss(velocity.float(), noise - latents), **losses}


class Aligner:
    """Aligns an early block's features with those of a later block in the EMA, whose input is less noisy."""

    def __init__(self, teacher: Backbone, config: TrainConfig) -> None:
        width = teacher.config.width
        self.teacher = teacher
        self.student_block = config.alignment.student_block
        self.teacher_block = config.alignment.teacher_block
        self.projector = nn.Sequential(nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def compute_loss(self, student: Tensor, teacher: Tensor) -> Tensor:
        projected = self.projector(student)
        prediction = F.layer_norm(projected.float(), projected.shape[-1:])
        target = F.layer_norm(teacher.float(), teacher.shape[-1:])
        return F.smooth_l1_loss(prediction, target, beta=ALIGNMENT_BETA)


class TextObjective(nn.Module):
    """Stage 1's loss: masked-token prediction."""

    def __init__(self, text_encoder: TextEncoder) -> None:
        super().__init__()
        self.text_encoder = text_encoder

    def forward(self, batch: MaskedText, step: int) -> Losses:
        return self.compute_worst_case_losses(batch)

    def compute_worst_case_losses(self, batch: MaskedText) -> Losses:
        """Return the losses of the step that needs the most memory. In this stage, all steps do the same work."""
        losses = compute_mlm_losses(self.text_encoder, batch)
        return {"loss": losses.pop("mlm"), **losses}


class JointObjective(nn.Module):
    """Stage 2's loss. Its parameters are the model's and the projector's. The teacher belongs to an EMA."""

    def __init__(self, model: Aurora, teacher: Backbone, config: TrainConfig) -> None:
        super().__init__()
        self.model = model
        self.config = config
        self.aligner = Aligner(teacher, config)
        self.projector = self.aligner.projector

    def forward(self, batch: Batch, step: int) -> Losses:
        return self._compute_losses(batch, self.config.text.is_frozen(step), self.config.alignment.get_weight(step))

    def compute_worst_case_losses(self, batch: Batch) -> Losses:
        """Return the losses with every term that the run ever enables, which needs the most memory."""
        config = self.config
        weight = config.alignment.weight if config.alignment.start < config.steps else 0.0
        return self._compute_losses(batch, config.text.is_frozen(config.steps - 1), weight)

    def _compute_losses(self, batch: Batch, is_text_frozen: bool, alignment_weight: float) -> Losses:
        losses = compute_flow_losses(self.model, batch, is_text_frozen, self.aligner if alignment_weight else None)
        if batch.masked:
            losses |= compute_mlm_losses(cast(TextEncoder, self.model.text_encoder), batch.masked)
        loss = losses["flow"] + alignment_weight * losses.get("alignment", 0)
        loss = loss + self.config.text.mlm_weight * losses.get("mlm", 0)
        return {"loss": loss, **losses}
