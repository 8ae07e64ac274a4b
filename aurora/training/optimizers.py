"""The optimizers, their parameter groups and learning-rate schedule, and moving averages of the weights."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from aurora.common.devices import get_compute_dtype
from aurora.training.config import TrainConfig

PROJECTIONS = ("patch_in", "patch_out", "mlm_head", "projector")  # Linear layers that AdamW trains.


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Run five Newton-Schulz steps on a batch, in bfloat16 where that is fast."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-7)).to(get_compute_dtype(x.device))
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)  # b·G + c·G²
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)  # a·X + (b·G + c·G²)·X
    return (x.mT if is_tall else x).to(matrices.dtype)


class NorMuon(torch.optim.Optimizer):
    """NorMuon (arXiv 2510.05491). Matrices of the same shape are orthogonalized as one batch."""

    def __init__(self, params: Iterable[Any], lr: float = 1e-3, weight_decay: float = 0) -> None:
        super().__init__(params, {"lr": lr, "momentum": 0.95, "beta2": 0.95, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._update_parameters(parameters, group)

    def _update_parameters(self, parameters: list[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state.update(momentum=torch.zeros_like(parameter), row_square=parameter.new_zeros(len(parameter), 1))
        momenta = [state["momentum"] for state in states]
        row_squares = [state["row_square"] for state in states]  # The running mean square of each row's update.

        torch._foreach_lerp_(momenta, [parameter.grad for parameter in parameters], 1 - group["momentum"])
        update = orthogonalize_matrices(torch.stack(momenta))  # (matrices, rows, columns)
        torch._foreach_lerp_(row_squares, update.square().mean(-1, keepdim=True).unbind(), 1 - group["beta2"])
        update = update / (torch.stack(row_squares).sqrt() + 1e-10)
        # The paper's scale, 0.2·√(mn)/‖Ô‖: an update with AdamW's typical root mean square.
        update *= 0.2 * update[0].numel() ** 0.5 / update.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-10)
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, update.unbind(), alpha=-group["lr"])


def build_optimizers(trained: nn.Module, config: TrainConfig, text_scale: float) -> list[torch.optim.Optimizer]:
    """Return NorMuon for the hidden matrices, and AdamW for the embedding, projections, norms, tables and biases."""
    matrices = {f"{name}.weight" for name, module in trained.named_modules() if isinstance(module, nn.Linear)}
    muon_groups: dict[tuple[float, float], dict[str, Any]] = {}  # Keyed by learning rate and weight decay.
    adam_groups: dict[tuple[float, float], dict[str, Any]] = {}
    for name, parameter in trained.named_parameters():
        path = set(name.split("."))
        is_hidden_matrix = name in matrices and path.isdisjoint(PROJECTIONS)
        adam_lr = config.embedding_lr if "token_embedding" in path else config.adam_lr
        lr = config.muon_lr if is_hidden_matrix else adam_lr
        if "text_encoder" in path:
            lr *= text_scale
        decay = config.weight_decay if name in matrices else 0.0
        groups = muon_groups if is_hidden_matrix else adam_groups
        group = groups.setdefault((lr, decay), {"params": [], "lr": lr, "peak_lr": lr, "weight_decay": decay})
        group["params"].append((name, parameter))
    return [NorMuon(muon_groups.values()), torch.optim.AdamW(adam_groups.values(), betas=(0.9, 0.95), fused=True)]


def compute_learning_rate_scale(step: int, steps: int, warmup_steps: int, decay_fraction: float) -> float:
    """Return the learning rate as a fraction of its peak: warm-up, constant, then linear decay. Steps count from 0."""
    warmup = (step + 1) / max(1, warmup_steps)
    decay = (steps - step) / max(1, decay_fraction * steps)
    return min(1.0, warmup, decay)


class EMA[M: nn.Module]:
    """An EMA with bias correction, as in Adam, so that the random initial weights contribute nothing to it."""

    def __init__(self, model: M, decay: float) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False)  # A copy of a compiled module is uncompiled.
        self.decay = decay
        self.name = f"ema{decay}"

    @torch.no_grad()
    def update_average(self, model: nn.Module, step: int) -> None:
        """Average in the weights after `step` optimizer steps, counted from 1."""
        weight = (1 - self.decay) / (1 - self.decay**step)
        torch._foreach_lerp_(tuple(self.model.parameters()), tuple(model.parameters()), weight)
