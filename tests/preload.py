"""The state that the fork server prepares for all its children: the slow imports, and the stubs of conftest.py."""

import gc
from importlib import import_module

from tests import stubs

MODULE_NAMES = (
    "aurora.training.run",
    "diffusers.models.autoencoders",
    "evals.reports.output",
    "evals.study.workers",
    "geneval2.judges.packed.self_check",
    "pandas",
    "scipy.stats",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "transformers.models.qwen3_vl.modeling_qwen3_vl",
    "transformers.models.qwen3_vl.processing_qwen3_vl",
    "transformers.models.t5.modeling_t5",
)

for module_name in MODULE_NAMES:
    import_module(module_name)
stubs.shorten_sample_grids().start()
stubs.stub_plots().start()
gc.freeze()  # A collection in a child would otherwise traverse every imported object, and copy its page.
