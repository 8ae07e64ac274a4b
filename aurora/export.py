"""Write a checkpoint as a diffusers directory in the release's layout. It loads without this package."""

import logging
import shlex
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from aurora.checkpoints import (
    DECODER_KEY,
    DEMO_RUN,
    NOTICE_KEY,
    TOKENIZER_FILE,
    TRAINED_ON_BENCHMARK_KEY,
    Checkpoint,
    CheckpointFlags,
    find_checkpoint,
    read_settings,
)
from aurora.common.cli import run_command
from aurora.common.errors import InputError
from aurora.common.files import copy_file, write_atomically, write_file, write_json
from aurora.common.records import flatten_settings
from aurora.networks.config import MODEL_FILES, serialize_config
from aurora.networks.pretrained import is_taef2
from aurora.sampling.bundler import bundle_source
from aurora.sampling.settings import SamplerSettings

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
PIPELINE_CLASS = "AuroraIMG2Pipeline"
EXPORTED_MODULE = "aurora.sampling.exported"
_CARD_TEMPLATE = """\
---
library_name: diffusers
pipeline_tag: text-to-image
---

# A text-to-image model with Aurora's architecture

{notice}A flow-matching diffusion transformer with its own text encoder, exported by aurora-geneval2. \
These are the `{weights}` weights of step {step:,}.

## Usage

The model's code is in this directory. It needs torch, diffusers and transformers.

```python
from diffusers import DiffusionPipeline

name = {name!r}  # This directory, or its OWNER/NAME on the Hub.
pipe = DiffusionPipeline.from_pretrained(name, custom_pipeline=name, trust_remote_code=True)
pipe("two red cars", num_inference_steps={steps}, guidance_scale={cfg}).images[0].save("cars.png")
```

## GenEval 2 results

<!-- geneval2:headline -->
Not measured yet. `geneval2 model_card` fills in these sections.
<!-- /geneval2:headline -->

### By skill (atom level)

<!-- geneval2:skills -->
<!-- /geneval2:skills -->

### By atomicity (GM)

<!-- geneval2:atomicity -->
<!-- /geneval2:atomicity -->

## Recipe

{history}

```text
{recipe}
```
"""


@dataclass(frozen=True, kw_only=True)
class Options(CheckpointFlags):
    out: Path
    """A new or empty directory."""


def _describe_training(checkpoint: Checkpoint) -> str:
    settings = flatten_settings(read_settings(checkpoint.run_directory))
    if checkpoint.origin:
        return f"These weights were converted from {checkpoint.origin.release}, whose license applies."
    if not settings:
        return "The training recipe wasn't stored with these weights. These are the model's sizes."
    shard_count = sum(name.startswith("data.") for name in settings)
    sentences = [f"Data shards, including held-out ones: {shard_count:,}."]
    if "init.step" in settings:
        sentences.append(f"Training began from another run's weights of step {settings['init.step']}.")
    if "extends.step" in settings:
        sentences.append(f"The run extends a shorter one from step {settings['extends.step']}.")
    return " ".join([*sentences, "These are the settings of `aurora.train`."])


def render_model_card(checkpoint: Checkpoint, name: str) -> str:
    stored = read_settings(checkpoint.run_directory)
    recipe = {key: value for key, value in stored.items() if key not in ("data", "init", "extends")}
    settings = flatten_settings(recipe | {"model": serialize_config(checkpoint.config)})
    for key in settings.keys() & {"model.codec", "model.decoder"}:
        if Path(settings[key]).is_absolute():  # The card is for publishing, so it shows no local path.
            settings[key] = Path(settings[key]).name
    return _CARD_TEMPLATE.format(
        notice=f"> **{checkpoint.notice}**\n\n" if checkpoint.notice else "",
        weights=checkpoint.name,
        step=checkpoint.step,
        name=name,
        steps=SamplerSettings.steps,
        cfg=SamplerSettings.cfg,
        history=_describe_training(checkpoint),
        recipe="\n".join(f"{key}: {value}" for key, value in settings.items() if value != ""),
    )


def export_checkpoint(checkpoint: Checkpoint, output_directory: Path) -> None:
    """Write the weights, the inference code and a model card to `output_directory`, atomically."""
    from safetensors.torch import save_file

    from aurora.sampling.pipeline import AuroraPipeline

    if output_directory.exists() and (not output_directory.is_dir() or any(output_directory.iterdir())):
        raise InputError(f"{output_directory} is not empty. Choose another --out.")
    config = checkpoint.config
    if config.denoiser.backbone != "aurora" or config.text_encoder.pretrained:
        raise InputError("The release's layout supports only Aurora's denoiser and text encoder.")
    pipeline = AuroraPipeline.from_checkpoint(checkpoint)
    # The components whose code is bundled, each with its class in EXPORTED_MODULE, its module and its config.
    components = {
        "text_encoder": ("AuroraTextEncoder", pipeline.model.text_encoder, asdict(config.text_encoder)),
        "transformer": ("AuroraTransformer", pipeline.model.denoiser, asdict(config.denoiser)),
    }
    if checkpoint.has_cell_codec:
        components["vae"] = ("AuroraCellCodec", pipeline.codec, {})
    elif is_taef2(checkpoint.decoder):
        components["vae"] = ("AuroraTaef2Decoder", pipeline.codec, {})
    marks = {
        NOTICE_KEY: checkpoint.notice,
        DECODER_KEY: checkpoint.substitute_decoder,
        TRAINED_ON_BENCHMARK_KEY: checkpoint.trained_on_benchmark,
    }
    index = {
        "_class_name": PIPELINE_CLASS,
        "_exported_by": "aurora-geneval2",
        "_diffusers_version": version("diffusers"),
        **{key: value for key, value in marks.items() if value},
        "tokenizer": ["transformers", "PreTrainedTokenizerFast"],
    }
    with write_atomically(output_directory.resolve()) as directory:
        if "vae" not in components:
            index["vae"] = ["diffusers", type(pipeline.codec.vae).__name__]
            for file_name in MODEL_FILES:
                copy_file(checkpoint.decoder / file_name, directory / "vae" / file_name)
        config_file, weights_file = MODEL_FILES
        for name, (class_name, module, component_config) in components.items():
            index[name] = [f"aurora_{name}", class_name]
            write_file(directory / name / f"aurora_{name}.py", bundle_source(EXPORTED_MODULE, class_name))
            write_json(directory / name / config_file, component_config)
            save_file(module.state_dict(), directory / name / weights_file)
        write_json(directory / "model_index.json", index)
        write_file(directory / CARD_FILE, render_model_card(checkpoint, output_directory.resolve().name))
        write_file(directory / "pipeline.py", bundle_source(EXPORTED_MODULE, PIPELINE_CLASS))
        copy_file(checkpoint.run_directory / TOKENIZER_FILE, directory / "tokenizer" / TOKENIZER_FILE)


def format_next_steps(checkpoint: Checkpoint, output_directory: Path, vae: str | None) -> str:
    results = Path("runs") / f"{output_directory.resolve().name}-geneval2"
    weights = ["--run", str(checkpoint.run_directory), "--ckpt", checkpoint.name, "--step", str(checkpoint.step)]
    weights += ["--vae", vae] if vae else []
    score = ["geneval2", "run", *weights, "--out", str(results)]
    fill = ["geneval2", "model_card", "--card", str(output_directory / CARD_FILE), "--results", str(results)]
    return (
        f"To put its GenEval 2 scores in its model card:\n  {shlex.join(score)}\n  {shlex.join(fill)}\n"
        f"To upload it, after hf auth login:\n  hf upload OWNER/NAME {shlex.quote(str(output_directory))} ."
    )


def main(options: Options) -> None:
    checkpoint = find_checkpoint(options.run or DEMO_RUN, options.ckpt, options.step, options.vae)
    if checkpoint.notice:
        logger.warning(checkpoint.notice)
    export_checkpoint(checkpoint, options.out)
    print(f"Wrote {checkpoint.name} of step {checkpoint.step} to {options.out}")
    print(format_next_steps(checkpoint, options.out, options.vae))


if __name__ == "__main__":
    sys.exit(run_command(main, Options))
