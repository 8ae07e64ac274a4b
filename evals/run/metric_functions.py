"""Computing --metric-function for each image of a run, with a cache.

A value is cached under the function's version, or else under the checksum of its code. That checksum misses the weights
that the function loads, so without a version, cached values are used only if the function reproduces a sample of them.
"""

import inspect
import logging
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from aurora.common.distributed import DistributedContext
from aurora.common.errors import InputError
from aurora.common.files import append_log_lines, read_log_lines, remove_directory
from aurora.common.hashing import hash_each_file, hash_json
from aurora.common.logs import ImageProgress
from aurora.common.records import parse_record
from aurora.common.user_code import UserFunction
from evals.records.function_metrics import summarize_values
from geneval2.benchmarks import BENCHMARKS
from geneval2.images.loading import load_image

if TYPE_CHECKING:
    from evals.records.run import Run

logger = logging.getLogger(__name__)

FLAG = "--metric-function"
CACHE_DIRECTORY = "metric_cache"
SAMPLE_SIZE = 4  # The number of cached values that a function without a version must reproduce.

FunctionReference = str | Callable[..., Any]  # A string is MODULE:FUNCTION.


class _Item(NamedTuple):
    path: Path
    prompt: str
    key: str  # Covers the image's bytes and the prompt.


@dataclass(frozen=True)
class MetricFunction:
    name: str
    function: UserFunction
    sha256: str
    has_version: bool

    def compute_value(self, item: _Item) -> float:
        result = self.function.call_isolated(load_image(item.path), item.prompt)
        # NumPy scalars, and arrays and tensors with one element, have `item`.
        value = result.item() if hasattr(result, "item") and math.prod(getattr(result, "shape", [0])) == 1 else result
        if not (isinstance(value, Real) and math.isfinite(value)):
            raise InputError(
                f"The metric function {self.name} must return one finite number, but returned {result!r:.80} for "
                f"{item.path}. Fix it, and rerun. The images and the judge's answers are saved."
            )
        return float(value)


def load_metric_functions(
    references: Sequence[FunctionReference] | Mapping[str, FunctionReference], version: str | None = None
) -> list[MetricFunction]:
    """Import and validate the functions. Each metric has its function's name, unless a mapping names it."""
    if not isinstance(references, Sequence | Mapping) or isinstance(references, str):
        raise InputError("metric_functions must be a list of functions, or a dict from names to functions.")
    if version is not None and not references:
        raise InputError(f"--metric-version has no effect without {FLAG}.")
    pairs = references.items() if isinstance(references, Mapping) else [(None, each) for each in references]
    metrics: dict[str, MetricFunction] = {}
    for explicit_name, reference in pairs:
        function = UserFunction.from_reference(reference, FLAG)
        name = function.name if explicit_name is None else explicit_name
        _validate_name(name, metrics)
        _validate_signature(function)
        sha256 = hash_json([name, function.hash_code() if version is None else version])
        metrics[name] = MetricFunction(name, function, sha256, has_version=version is not None)
    return list(metrics.values())


def _validate_name(name: object, used_names: Collection[str]) -> None:
    reserved = {key for each in BENCHMARKS.values() for key in [*each.headline_metrics, *each.metric_groups]}
    if not isinstance(name, str) or not name or "/" in name or name in reserved:
        raise InputError(f"A metric's name must be text without a slash, and not one of {sorted(reserved)}: {name!r}.")
    if name in used_names:
        raise InputError(f"Two metric functions are named {name}. Give each once, or in Python, name them in a dict.")


def _validate_signature(function: UserFunction) -> None:
    try:
        # A torch module's own signature is (*args, **kwargs), whatever its forward method takes.
        inspect.signature(getattr(function.function, "forward", function.function)).bind("image", "prompt")
    except TypeError as error:
        raise InputError(f"The metric function {function.name} must take (image, prompt): {error}.") from error


def add_function_metrics(
    run: "Run", functions: Sequence[MetricFunction], excluded_paths: Collection[Path], distributed: DistributedContext
) -> "Run":
    """Add each function's values and mean to `run`. The images at `excluded_paths` get no value."""
    if not functions:
        return run
    assert run.images, "Supplied scores have no images."
    images = [list(zip(paths, (prompt.text for prompt in run.prompts), strict=True)) for paths in run.images]
    included = [(path, prompt) for pairs in images for path, prompt in pairs if path not in excluded_paths]
    if not included:
        raise InputError(f"Every image was refused or is missing, so there is none for {FLAG}.")
    checksums = distributed.run_on_rank_zero(partial(hash_each_file, [path for path, _ in included]))
    items = [
        _Item(path, prompt, hash_json([checksum, prompt]))
        for (path, prompt), checksum in zip(included, checksums, strict=True)
    ]

    values = {}
    metrics = {}
    for function in functions:
        by_key = _compute_values(function, items, run.folder / CACHE_DIRECTORY / function.sha256[:16], distributed)
        by_image = {(item.path, item.prompt): by_key[item.key] for item in items}
        values[function.name] = [[by_image.get(pair) for pair in pairs] for pairs in images]
        metrics[function.name] = summarize_values(values[function.name], function.sha256)
    return replace(run, record=replace(run.record, function_metrics=metrics), function_values=values)


def _compute_values(
    function: MetricFunction, items: Sequence[_Item], cache_directory: Path, distributed: DistributedContext
) -> dict[str, float]:
    """Return each item's value by its key, on every rank. Each rank computes a shard of those that aren't cached."""
    if len(set(distributed.all_gather(lambda: function.sha256))) > 1:
        raise InputError(f"The workers differ in the code of the metric function {function.name}.")
    cached = distributed.run_on_rank_zero(partial(_read_valid_cache, function, items, cache_directory))
    missing = distributed.get_shard(list({item.key: item for item in items if item.key not in cached}.values()))

    def compute_shard() -> dict[str, float]:
        computed = {}
        cache_directory.mkdir(parents=True, exist_ok=True)
        progress = ImageProgress(function.name, len(missing), quiet=not (missing and distributed.is_rank_zero))
        with progress, (cache_directory / f"worker{distributed.rank}.jsonl").open("a") as file:
            for item in missing:
                computed[item.key] = function.compute_value(item)
                append_log_lines(file, [(item.key, computed[item.key])])
                progress.add_completed()
        return computed

    return cached | {key: value for shard in distributed.all_gather(compute_shard) for key, value in shard.items()}


def _read_valid_cache(function: MetricFunction, items: Sequence[_Item], directory: Path) -> dict[str, float]:
    """Return the cached values by key. Delete them instead if they may come from other weights."""
    lines = [line for path in sorted(directory.glob("*.jsonl")) for line in read_log_lines(path)]
    cached = dict(parse_record(list[tuple[str, float]], lines, directory))
    if function.has_version or not cached:
        return cached
    hits = [item for item in items if item.key in cached]
    sample = hits[:: math.ceil(len(hits) / SAMPLE_SIZE) or 1]
    if sample and all(math.isclose(function.compute_value(item), cached[item.key], rel_tol=1e-6) for item in sample):
        return cached
    if sample:
        logger.warning(
            f"{function.name} doesn't reproduce its cached values, so all are computed again. "
            "With --metric-version, they are reused without this check."
        )
    remove_directory(directory)
    return {}
