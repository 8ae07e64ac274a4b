"""The benchmark registry. To add a benchmark, subclass `Benchmark` and add an instance to BENCHMARKS."""

from aurora.common.errors import InputError
from geneval2.benchmarks.base import Benchmark
from geneval2.benchmarks.dpg import DPGBench
from geneval2.benchmarks.geneval2 import GenEval2
from geneval2.benchmarks.oneig import OneIGAlignment

BENCHMARKS: dict[str, Benchmark] = {
    benchmark.name: benchmark for benchmark in [GenEval2(), OneIGAlignment(), DPGBench()]
}
DEFAULT_BENCHMARK = GenEval2.name


def get_benchmark(name: str = DEFAULT_BENCHMARK) -> Benchmark:
    """Return the registered benchmark called `name`."""
    if name not in BENCHMARKS:
        raise InputError(f"The benchmark must be one of {', '.join(BENCHMARKS)}. Got {name!r}.")
    return BENCHMARKS[name]
