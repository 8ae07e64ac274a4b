"""The two training stages in Aurora's model card: the text encoder alone, then both networks."""

import logging
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast, override

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer

from aurora.checkpoints import find_codec
from aurora.common.compilation import compile_blocks, is_compiled
from aurora.common.devices import use_autocast
from aurora.common.distributed import DistributedContext
from aurora.common.errors import InputError, RetryableError
from aurora.common.files import write_json
from aurora.common.matmul import use_onednn
from aurora.common.memory import count_parameters
from aurora.networks.codecs import Decoder, load_decoder
from aurora.networks.model import Aurora
from aurora.networks.text_encoder import TextEncoder
from aurora.sampling.pipeline import AuroraPipeline
from aurora.sampling.settings import SamplerSettings
from aurora.training.batches import Batch, BatchLoader, MaskedText
from aurora.training.config import Pretraining, TrainConfig
from aurora.training.micro_batch import estimate_joint_activations, estimate_micro_batch, estimate_text_activations
from aurora.training.objective import JointObjective, Losses, TextObjective, compute_flow_losses, compute_mlm_losses
from aurora.training.optimizers import EMA
from aurora.training.trainer import Trainer

logger = logging.getLogger(__name__)

TEXT_STAGE_DIRECTORY = "text"
GRID_PROMPTS_FILE = "samples/prompts.json"
GRID_COLUMNS = 4
GRID_SETTINGS = SamplerSettings(steps=20)
MAX_CPU_GRID_PARAMETERS = 10**7  # With a larger denoiser, 16 images take minutes on a CPU, so the grid has 2.


@dataclass(frozen=True)
class TrainingSetup:
    run_directory: Path
    model: Aurora
    tokenizer: Tokenizer
    training: BatchLoader
    held_out: BatchLoader | None
    world: DistributedContext
    micro_batch: int | None
    compile: bool
    grid_decoder: Decoder | None = None  # None means the model's decoder, which is loaded for the first grid.


class Stage(ABC):
    """The state and data that `run_stage` needs for one stage."""

    name: str
    directory: Path
    trainer: Trainer
    decay_start = 0  # This step is saved and never pruned, so that the run can be extended. 0 means no step.

    def __init__(
        self, setup: TrainingSetup, schedule: Pretraining | TrainConfig, main_network: torch.nn.Module, activations: int
    ) -> None:
        self.setup = setup
        self.steps = schedule.steps
        self.warmup_steps = schedule.warmup_steps
        self.batch_size = schedule.batch_size
        self.main_network = main_network  # The network that takes most of the stage's time.
        # Captions vary in length, and dynamic-shape kernels are tuned to the first shape that they see.
        # On a CPU that would change a resumed run's rounding, so the text encoder is compiled only on a GPU.
        if setup.compile and setup.world.device.type == "cuda" and isinstance(setup.model.text_encoder, TextEncoder):
            compile_blocks(setup.model.text_encoder.blocks, dynamic=True)
        self._activations = activations
        # The maximum samples per forward pass. It never increases, and is equal in all processes.
        self.micro_batch_limit = self.choose_micro_batch_limit()

    def choose_micro_batch_limit(self) -> int:
        """Return --micro-batch, or else the size estimated to fit in all processes. Compilation raises it."""
        setup = self.setup
        emas = setup.training.config.emas
        compiled = is_compiled(self.main_network)
        estimate = partial(estimate_micro_batch, setup.model, self._activations, emas, setup.world.device, compiled)
        return min(setup.world.all_gather(lambda: setup.micro_batch or estimate()))

    def get_local_slices(self) -> list[slice]:
        """Return this process's micro-batches, as slices of the global batch."""
        return self.setup.world.split_micro_batches(self.batch_size, self.micro_batch_limit)

    @property
    def micro_batch_size(self) -> int:
        """The largest micro-batch in any process. The batch is split evenly, so it may be below the limit."""
        worlds = [replace(self.setup.world, rank=rank) for rank in range(self.setup.world.size)]
        splits = [world.split_micro_batches(self.batch_size, self.micro_batch_limit) for world in worlds]
        return max(rows.stop - rows.start for slices in splits for rows in slices)

    def halve_micro_batch(self) -> None:
        size = self.micro_batch_size
        if size == 1:
            raise InputError(
                f"{self.name} runs out of memory on {self.setup.world.device_name} even with one sample at a time. "
                "Free some of its memory, or choose another --device or a smaller model."
            )
        self.micro_batch_limit = math.ceil(size / 2)
        if self.setup.world.is_rank_zero:
            logger.warning(f"{self.name} ran out of memory at a micro-batch of {size}. Trying {self.micro_batch_size}.")

    @abstractmethod
    def load_batches(self, step: int) -> Sequence[Any]:
        """Return a step's micro-batches for this process."""

    @abstractmethod
    def build_worst_case_batch(self, size: int) -> Any:
        """Return the micro-batch of `size` samples that needs the most memory."""

    @abstractmethod
    def compute_validation_losses(self, held_out: BatchLoader) -> dict[str, float]: ...

    def generate_sample_grid(self) -> Image.Image | None:
        return None

    def _sum_losses(self, compute_losses: Callable[[Any], Losses], batches: Sequence[Any]) -> dict[str, float]:
        totals: Counter[str] = Counter()
        with use_autocast(self.setup.world.device):
            for batch in batches:
                totals.update({name: value.item() for name, value in compute_losses(batch).items()})
        return dict(totals)


class TextStage(Stage):
    name = "Stage 1"

    def __init__(self, setup: TrainingSetup) -> None:
        config = setup.training.config
        self.encoder = cast(TextEncoder, setup.model.text_encoder)
        super().__init__(setup, config.pretraining, self.encoder, estimate_text_activations(setup.model.config))
        self.directory = setup.run_directory / TEXT_STAGE_DIRECTORY
        self.trainer = Trainer(TextObjective(self.encoder), self.encoder, [], config, 1.0, setup.world)

    @override
    def load_batches(self, step: int) -> list[MaskedText]:
        return self.setup.training.load_text_batches(step, self.get_local_slices())

    @override
    def build_worst_case_batch(self, size: int) -> MaskedText:
        return self.setup.training.build_worst_case_text(size, self.setup.training.config.pretraining.masking)

    @override
    def compute_validation_losses(self, held_out: BatchLoader) -> dict[str, float]:
        batch_size = held_out.config.pretraining.batch_size
        slices = DistributedContext().split_micro_batches(batch_size, self.micro_batch_limit)
        return self._sum_losses(partial(compute_mlm_losses, self.encoder), held_out.load_text_batches(0, slices))


class JointStage(Stage):
    name = "Stage 2"

    def __init__(self, setup: TrainingSetup) -> None:
        config = setup.training.config
        model = setup.model
        emas = [EMA(model, decay) for decay in config.emas]
        self.teacher = emas[0]  # It is also validated, and generates the sample grids.
        torch.manual_seed(config.seed)  # This seeds the alignment projector's initial weights.
        objective = JointObjective(model, self.teacher.model.denoiser, config)
        if setup.compile:
            blocks = model.denoiser.blocks + self.teacher.model.denoiser.blocks
            use_onednn(blocks)
            compile_blocks(blocks, dynamic=False)
        super().__init__(setup, config, model.denoiser, estimate_joint_activations(model.config))
        self.directory = setup.run_directory
        self.trainer = Trainer(objective, model, emas, config, config.text.lr_scale, setup.world)
        self.decay_start = config.decay_start

    @override
    def load_batches(self, step: int) -> list[Batch]:
        return self.setup.training.load_joint_batches(step, self.get_local_slices())

    @override
    def build_worst_case_batch(self, size: int) -> Batch:
        loader = self.setup.training
        tuning = loader.config.text
        text = loader.build_worst_case_text(size, tuning.masking)
        masked = text if tuning.mlm_weight > 0 and not tuning.is_frozen(self.steps - 1) else None
        latents = loader.corpus.read_latents(np.zeros(size, int))
        t = np.full(size, 0.5, np.float32)
        return Batch(latents, text.targets, np.zeros(size, bool), t, t, np.arange(size), masked, size)

    @override
    def compute_validation_losses(self, held_out: BatchLoader) -> dict[str, float]:
        slices = DistributedContext().split_micro_batches(held_out.config.batch_size, self.micro_batch_limit)
        batches = held_out.load_joint_batches(0, slices)
        return {
            f"flow_{name}": self._sum_losses(partial(compute_flow_losses, model), batches)["flow"]
            for name, model in (("raw", self.setup.model), (self.teacher.name, self.teacher.model))
        }

    @cached_property
    def _grid_pipeline(self) -> AuroraPipeline | None:
        setup = self.setup
        config = setup.model.config
        try:
            decoder = setup.grid_decoder or load_decoder(config, find_codec(self.directory, config.decoder_name))
        except (InputError, RetryableError) as error:
            logger.warning(f"No sample grids: {error}")
            return None
        return AuroraPipeline(self.teacher.model, setup.tokenizer, decoder.to(setup.world.device))

    @override
    def generate_sample_grid(self) -> Image.Image | None:
        if not self._grid_pipeline:
            return None
        setup = self.setup
        is_slow = setup.world.device.type == "cpu" and count_parameters(self.main_network) > MAX_CPU_GRID_PARAMETERS
        captions = (setup.held_out or setup.training).corpus.shards[0].read_captions()
        prompts = [texts[0] for texts in captions if texts][: 2 if is_slow else 16]
        write_json(self.directory / GRID_PROMPTS_FILE, prompts)
        images = self._grid_pipeline.generate(prompts, [0] * len(prompts), GRID_SETTINGS)
        side = images[0].width + 2
        size = (side * min(GRID_COLUMNS, len(images)), side * math.ceil(len(images) / GRID_COLUMNS))
        grid = Image.new("RGB", size, "gray")
        for index, image in enumerate(images):
            row, column = divmod(index, GRID_COLUMNS)
            grid.paste(image, (column * side + 1, row * side + 1))
        return grid
