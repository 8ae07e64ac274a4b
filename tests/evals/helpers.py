"""Helpers that the tests of diffusers pipelines share."""

from pathlib import Path

import numpy as np
from PIL import Image

from aurora.common.distributed import DistributedContext
from evals.records.reading import read_run


def read_pixels(run_directory):
    """Return all of a run's images as one integer array."""
    return np.array([Image.open(path) for paths in read_run(Path(run_directory)).images for path in paths], int)


def load_and_observe(source, image_count=1):
    """Load a pipeline as a run would. Return the loaded model and the observation that the run would store."""
    source.start_run(Path("observed"), [], DistributedContext())
    model = source.load_model(image_count)
    return model, source.get_observed_record(Path("observed")).observed
