"""Infer what release 0.1.0 didn't record in its training runs and shards: whether the images were synthetic.

Exports need no migration, because each contains its own code.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from aurora.networks.config import CELL_CODEC

# The checksum of the demo weights that release 0.1.0 bundled.
DEMO_WEIGHTS_SHA256 = "cc0f5c483c3aa25e4c0acc53d196d0be91d9b2bbfd55882660cf0b8f2d577218"


def are_demo_shards(names: Iterable[str]) -> bool:
    """Return whether any shard has a file name that scripts/train_demo.py generates."""
    return any(re.search(r"scenes-\d{5}-of-00101\.npz$", name) for name in names)


def infer_trained_on_synthetic(codec: str, settings: Mapping[str, Any]) -> bool:
    """Infer a missing `drawn_scenes` key of model.json from the run's codec and training.json."""
    if codec != CELL_CODEC:
        return False
    if not settings:  # The data is unknown, so the model keeps the notice that release 0.1.0 gave it.
        return True
    init = settings.get("init")
    is_initialized_from_demo = isinstance(init, dict) and init.get("sha256") == DEMO_WEIGHTS_SHA256
    return is_initialized_from_demo or are_demo_shards(settings.get("data") or ())
