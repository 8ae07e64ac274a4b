"""The speed targets, and the tables of docs/performance.md, which are built from results/benchmarks/."""

from pathlib import Path
from typing import Any, NamedTuple

from aurora.common.files import read_json, read_text
from evals.card.markers import replace_sections
from evals.reports.blocks import Block, Table, to_markdown
from evals.reports.output import update_page

RECORDS_DIRECTORY = Path("results/benchmarks")
PAGE_PATH = Path("docs/performance.md")
# The other parts' figures are their times, or their forward passes are stubs.
COMPARISON_PARTS = ("full", "judge", "judge-1024", "vllm", "serve", "sampling", "training")
Record = dict[str, Any]


class Target(NamedTuple):
    part: str
    label: str
    figure: str
    value_format: str
    bound: float | None  # None for a figure that is only reported.
    is_upper_bound: bool = False

    def is_missed(self, record: Record) -> bool:
        value = record["figures"].get(self.figure)
        if value is None or self.bound is None:
            return False
        return not (value <= self.bound if self.is_upper_bound else value >= self.bound)

    def format_bound(self) -> str:
        if self.bound is None:
            return ""
        return f"{'≤' if self.is_upper_bound else '≥'} {self.value_format.format(self.bound)}"


RATIO = "{:.3g}×"
SECONDS = "{:.3g} s"
PERCENT = "{:.0%}"
RATE = "{:,.0f}/s"
GIGABYTES = "{:.3g} GB"
CPU_TARGETS = [
    Target("full", "8B in 4 GB: speedup over offloading", "official", RATIO, 12),
    Target("full", "MFU", "share", PERCENT, 0.85),
    Target("full", "Peak memory", "gigabytes", GIGABYTES, 4, True),
    Target("judge", "Speedup over the official loop", "official", RATIO, 4.5),
    Target("judge", "Speedup over a left-padded batch", "peer", RATIO, 2.5),
    Target("oneig", "1024²: speedup per question", "official", RATIO, 10),
    Target("oneig", "Ratio of FLOPs at full depth", "flop_ratio", RATIO, None),
    Target("vllm", "Speedup over vLLM", "vllm", RATIO, 1.25),
    Target("host", "Stubbed: main thread's CPU time", "main_thread_ratio", RATIO, 0.5, True),
    Target("host", "Stubbed: all threads' CPU time", "all_threads_ratio", RATIO, 3, True),
    Target("utilization", "Simulated device busy, 256²", "busy_256", PERCENT, 0.8),
    Target("host", "Simulated device busy, 1024²", "busy_1024", PERCENT, None),
    Target("shift-check", "Stubbed: added FLOPs", "overhead", "{:.1%}", 0.1, True),
    Target("scale", "Time, 8,000 images over 800", "time", RATIO, 11, True),
    Target("scale", "Memory, 8,000 images over 800", "memory", RATIO, 1.25, True),
    Target("commands", "Slowest help", "help", SECONDS, 1, True),
    Target("commands", "Report from scores", "scores", SECONDS, 5, True),
    Target("commands", "Cached rerun", "rerun", SECONDS, 5, True),
    Target("tools", "Slowest, on the large input", "large", SECONDS, None),
]
GPU_TARGETS = [  # For an H100.
    Target("job", "Cold", "cold", SECONDS, None, True),
    Target("job", "Warm", "warm", SECONDS, 60, True),
    Target("judge", "800 images", "seconds", SECONDS, 10, True),
    Target("judge", "Speedup over the official loop", "official", RATIO, 20),
    Target("judge", "Speedup over a left-padded batch", "peer", RATIO, 3),
    Target("judge", "Peak memory", "gigabytes", GIGABYTES, 22, True),
    Target("judge-1024", "Speedup over the official loop", "official", RATIO, 8),
    Target("judge-1024", "Peak memory", "gigabytes", GIGABYTES, 22, True),
    Target("full", "Peak memory", "gigabytes", GIGABYTES, 4, True),
    Target("full-1024", "Peak memory", "gigabytes", GIGABYTES, 4, True),
    Target("vllm", "Speedup over vLLM", "vllm", RATIO, 1),
    Target("serve", "Fraction of in-process throughput", "in_process", PERCENT, 0.9),
    Target("serve", "Speedup over vllm serve", "vllm", RATIO, 1.3),
    Target("sampling", "800 latents", "seconds", SECONDS, 20, True),
    Target("sampling", "Speedup over eager mode", "plain", RATIO, 2),
    Target("training", "Samples", "samples", RATE, 1400),
    Target("training", "Speedup over eager mode", "plain", RATIO, 2),
    Target("training", "Data loader", "loader", RATE, 3000),
    Target("training", "Optimizers' and EMAs' time", "update", PERCENT, 0.05, True),
]


def list_targets(device: str) -> list[Target]:
    return CPU_TARGETS if device == "cpu" else GPU_TARGETS


def get_records_directory(device: str) -> Path:
    return RECORDS_DIRECTORY / ("cpu" if device == "cpu" else "gpu")


def _build_figures_table(records: dict[str, Record]) -> Table:
    rows = []
    for part, record in records.items():
        for target in list_targets(record["device"]):
            if target.part == part and target.figure in record["figures"]:
                value = target.value_format.format(record["figures"][target.figure])
                value += " (missed)" if target.is_missed(record) else ""
                rows.append([part, target.label, value, target.format_bound()])
    return Table(["Part", "Figure", "Measured", "Target"], rows)


def _build_unmeasured_table(device: str, records: dict[str, Record]) -> Table:
    targets_by_part: dict[str, list[str]] = {}
    for target in list_targets(device):
        if target.bound is not None and target.figure not in records.get(target.part, {}).get("figures", {}):
            targets_by_part.setdefault(target.part, []).append(f"{target.label} {target.format_bound()}")
    return Table(["Part", "Targets, not measured"], [[part, ". ".join(row)] for part, row in targets_by_part.items()])


def _build_stages_table(stages: dict[str, dict[str, float]]) -> Table:
    rows = [[name, f"{seconds:.1f}", f"{stages['warm'][name]:.1f}"] for name, seconds in stages["cold"].items()]
    return Table(["Stage of the main command", "Cold (s)", "Warm (s)"], rows)


def _build_tools_table(seconds: dict[str, dict[str, float]]) -> Table:
    rows = [[size, *(f"{value:.1f}" for value in by_command.values())] for size, by_command in seconds.items()]
    return Table(["Seconds, by input", *seconds["small"]], rows)


def build_timings_table(records: list[Record]) -> Table:
    def format_optional(value: float | None, value_format: str) -> str:
        return "" if value is None else value_format.format(value)

    rows = [
        [row["work"], row["way"], f"{row['seconds']:.1f}"]
        + [format_optional(row["flops"] and row["flops"] / row["seconds"] / record["matrix_rate"], PERCENT)]
        + [format_optional(row["difference"], "{:.0e}")]
        for record in records
        for row in record["timings"]
    ]
    return Table(["Workload", "Implementation", "Seconds", "MFU", "Difference"], rows)


def build_results(records: dict[str, Record]) -> list[Block]:
    """Build the tables of figures, stages and timings for `records`, which are keyed by part."""
    tables = [_build_figures_table(records)]
    if "job" in records:
        tables.append(_build_stages_table(records["job"]["details"]["stages"]))
    if "tools" in records:
        tables.append(_build_tools_table(records["tools"]["details"]["seconds"]))
    tables.append(build_timings_table([record for part, record in records.items() if part in COMPARISON_PARTS]))
    return [table for table in tables if table.rows]


def _describe_environment(record: Record) -> str:
    libraries = " and ".join(f"{name} {record['versions'][name]}" for name in ("torch", "transformers"))
    return f"{record['machine']}, {record['threads']} threads, with {libraries}"


def _build_device_section(device: str, records: dict[str, Record]) -> list[Block]:
    records_by_environment: dict[str, dict[str, Record]] = {}
    for part, record in records.items():
        records_by_environment.setdefault(_describe_environment(record), {})[part] = record
    blocks: list[Block] = []
    for environment, group in records_by_environment.items():
        peak_flops = max(record["matrix_rate"] for record in group.values())
        blocks += [f"{environment}. Peak matmul throughput: {peak_flops / 1e9:,.0f} GFLOP/s.", *build_results(group)]
    unmeasured_table = _build_unmeasured_table(device, records)
    return [*blocks, unmeasured_table] if unmeasured_table.rows else blocks


def _describe_flop_counts(record: Record) -> str:
    counts = [
        f"{cost['ours']['flops'] / 1e15:.1f} against {cost['official']['flops'] / 1e15:.1f} at {cost['side']}²"
        for cost in record["details"]["full_size"]
    ]
    return f"For 800 images, the 8B's PFLOP with packing and in the official loop are {', and '.join(counts)}."


def _read_records(device: str) -> dict[str, Record]:
    paths = {target.part: get_records_directory(device) / f"{target.part}.json" for target in list_targets(device)}
    return {part: read_json(path) for part, path in paths.items() if path.exists()}


def refresh_page(check: bool = False) -> None:
    """Rewrite the generated sections of docs/performance.md. With `check`, only verify that they are up to date."""
    cpu_records = _read_records("cpu")
    gpu_records = _read_records("cuda")
    judge_record = (cpu_records | gpu_records).get("judge")
    sections: dict[str, list[Block]] = {
        "cpu": _build_device_section("cpu", cpu_records),
        "gpu": _build_device_section("cuda", gpu_records),
        "arithmetic": [_describe_flop_counts(judge_record)] if judge_record else [],
    }
    text = replace_sections(read_text(PAGE_PATH), {name: to_markdown(blocks) for name, blocks in sections.items()})
    update_page(PAGE_PATH, text.encode(), [], check)
