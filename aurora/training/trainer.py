"""One optimizer step over micro-batches and processes, and all the state that the next step depends on."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from aurora.checkpoints import RESUME_STATE, get_step_directory
from aurora.common.devices import use_autocast
from aurora.common.distributed import DistributedContext
from aurora.common.errors import CheckFailed, InputError
from aurora.networks.model import save_states
from aurora.training.config import TrainConfig
from aurora.training.objective import JointObjective, TextObjective
from aurora.training.optimizers import EMA, build_optimizers

_DIVERGENCE_NOTE = "The saved checkpoints are from earlier steps."


class Trainer:
    def __init__(
        self,
        objective: TextObjective | JointObjective,
        model: nn.Module,
        emas: Sequence[EMA],
        config: TrainConfig,
        text_scale: float,
        world: DistributedContext,
    ) -> None:
        """`model` is the part of `objective` that is saved as weights, and averaged."""
        self.objective = objective.to(world.device)
        self.model = model
        self.emas = emas
        self.clip_norm = config.clip_norm
        self.world = world
        self.optimizers = build_optimizers(objective, config, text_scale)
        self.global_step = 0

    @cached_property
    def _ddp(self) -> DistributedDataParallel | None:
        """The DDP wrapper. It is created at the first real step, so that its gradient hooks skip the memory probe."""
        if self.world.size == 1:
            return None
        # Which parameters have a gradient changes from step to step.
        return DistributedDataParallel(self.objective, find_unused_parameters=True)

    def accumulate_gradients(self, batches: Sequence[Any]) -> dict[str, float]:
        """Store the global batch's clipped gradient in the parameters, and return its losses."""
        totals: dict[str, Tensor] = {}
        for batch in batches:
            is_last = batch is batches[-1]  # Gradients are all-reduced only with the last micro-batch.
            with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
                with use_autocast(self.world.device):
                    losses = (self._ddp or self.objective)(batch, self.global_step)
                # DDP averages over processes, but these losses must be summed.
                (losses["loss"] * self.world.size).backward()
            totals = {name: value.detach() + totals.get(name, 0) for name, value in losses.items()}
        norm = torch.nn.utils.clip_grad_norm_(self.objective.parameters(), self.clip_norm)
        global_totals = self.world.all_reduce_sum(torch.stack(list(totals.values())))
        values = torch.cat([global_totals, norm[None]]).tolist()
        if not all(map(math.isfinite, values)):
            raise CheckFailed(
                f"The loss or its gradient is not finite at step {self.global_step + 1}. {_DIVERGENCE_NOTE}"
            )
        return dict(zip([*totals, "gradient_norm"], values, strict=True))

    def apply_gradients(self, learning_rate_scale: float) -> None:
        """Apply the gradient, with the peak learning rates multiplied by `learning_rate_scale`."""
        self._step_optimizers(learning_rate_scale)
        self.objective.zero_grad()
        self.global_step += 1
        for ema in self.emas:
            ema.update_average(self.model, self.global_step)

    def _step_optimizers(self, learning_rate_scale: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate_scale * group["peak_lr"]
            optimizer.step()

    def probe_update(self) -> None:
        """Run an update that changes no weight, so that every gradient and all optimizer state are allocated."""
        for parameter in self.objective.parameters():
            parameter.grad = torch.zeros_like(parameter)
        self._step_optimizers(0.0)

    def probe_backward(self, batch: Any) -> None:
        """Run a forward and backward pass with every loss enabled, in this process only."""
        with use_autocast(self.world.device):
            loss = self.objective.compute_worst_case_losses(batch)["loss"]
        loss.backward()

    def reset_after_probe(self) -> None:
        """Drop all gradients and optimizer state, which restores the trainer's state from before the probe."""
        self.objective.zero_grad()
        for optimizer in self.optimizers:
            optimizer.state.clear()

    def _get_saved_modules(self) -> dict[str, nn.Module]:
        return {"raw": self.model} | {ema.name: ema.model for ema in self.emas}

    def _get_training_only_parameters(self) -> dict[str, Tensor]:
        """Return the parameters outside the model, such as the alignment projector's."""
        model_parameters = set(self.model.parameters())
        return {name: value.data for name, value in self.objective.named_parameters() if value not in model_parameters}

    def save_checkpoint(self, directory: Path) -> None:
        if not all(parameter.isfinite().all() for parameter in self.objective.parameters()):
            raise CheckFailed(f"The weights are not finite after step {self.global_step}. {_DIVERGENCE_NOTE}")
        state = self._get_training_only_parameters()
        for name, parameter in self.objective.named_parameters():
            for optimizer in self.optimizers:
                state |= {f"{name}:{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
        weights = {name: module.state_dict() for name, module in self._get_saved_modules().items()}
        save_states(get_step_directory(directory, self.global_step), weights | {RESUME_STATE: state})

    def load_checkpoint(self, directory: Path, step: int) -> None:
        checkpoint = get_step_directory(directory, step)
        parameters = dict(self.objective.named_parameters())
        optimizer_by_parameter: dict[Tensor, torch.optim.Optimizer] = {}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                optimizer_by_parameter |= dict.fromkeys(group["params"], optimizer)
        try:
            for name, module in self._get_saved_modules().items():
                module.load_state_dict(load_file(checkpoint / f"{name}.safetensors"))
            state = load_file(checkpoint / f"{RESUME_STATE}.safetensors")
            for name, value in self._get_training_only_parameters().items():
                value.copy_(state.pop(name))
            for entry, value in state.items():
                name, key = entry.split(":")
                parameter = parameters[name]
                optimizer_by_parameter[parameter].state[parameter][key] = value.to(self.world.device, copy=True)
        except (OSError, SafetensorError, RuntimeError, KeyError, ValueError) as error:
            raise InputError(
                f"Cannot resume from {checkpoint}: {str(error)[:300]}\n"
                "Remove that directory to resume from the previous checkpoint, or start a new run from it with --init."
            ) from error
        self.global_step = step
