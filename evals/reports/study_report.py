"""The report of an architecture study. "The post" is Photoroom's PRX post, whose experiment the study repeats."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

from aurora.common.files import read_json
from evals.records.experiments import SeedRange, StudySummary, get_token_width_warning
from evals.reports.blocks import Block, Footnote, Heading, Notice, Plot, Table
from evals.reports.labels import build_series

PUBLISHED_RESULTS_PATH = Path(__file__).with_name("prx_published.json")
COST_LABELS = {
    "samples_per_second": "Samples/s",
    "peak_gigabytes": "Peak memory (GB)",
    "latency_seconds": "Latency (s)",
}
MMDIT_NOTE = (
    "Only MMDiT differs by more than 10%. Its two streams each have attention (4d²), an MLP (8d²) and an adaLN (6d²): "
    "16 blocks of 36d² are 1.85B at d = 1792. The post gives no code or detail that accounts for 3.1B."
)


def build_study_report(study: StudySummary) -> list[Block]:
    factor = study.varied.replace("_", " ").removesuffix("s")
    first_variant = next(iter(study.variants.values()))
    quality_metrics = [name for name in first_variant if name != "parameters" and name not in COST_LABELS]
    return [
        Heading(f"Architecture study: {study.preset}, by {factor}", 1),
        Notice(
            "The data and budget differ from Photoroom's PRX post, so the results aren't comparable.",
            _list_caveats(study),
        ),
        f"{study.steps:,} steps at batch size {study.batch_size} on {study.data}, at depth {study.depth} and width "
        f"{study.width}, on {study.device}. MSE is on held-out data with fixed noise. Latency is for one image's "
        f"{study.sampler_steps} guided steps, without decoding.",
        _build_table(study, {name: name for name in quality_metrics}, factor.capitalize()),
        _build_table(study, COST_LABELS, factor.capitalize()),
        *_build_plot(study, quality_metrics),
        *_build_published_section(study.parameters_at_the_posts_size),
    ]


def _list_caveats(study: StudySummary) -> list[str]:
    if len(study.seeds) > 1:
        caveats = [
            f"Parentheses give the range over {len(study.seeds)} seeds, not a confidence interval. A difference within "
            "that range is no evidence, and so few seeds can't establish a larger one."
        ]
    else:
        caveats = ["With one seed, the variance between training runs is unknown."]
    if warning := get_token_width_warning(study.token_width, study.width):
        caveats.append(warning)
    if study.varied == "autoencoders":
        caveats.append("MSE is measured in each autoencoder's latent space, so it can't rank autoencoders.")
    if study.images:
        caveats.append(f"The distances use {study.images} images per set. A small sample biases them upward.")
    if study.judge:
        caveats.append(f"GenEval 2 is scored on {study.prompts} prompts. {' '.join(study.reasons)}".strip())
    return caveats


def _format_parameter_count(count: float) -> str:
    decimals = 0 if count > 1e8 else 2
    return f"{count / 1e6:,.{decimals}f}M"


def _format_seed_range(result: SeedRange) -> str:
    if len(result.seeds) == 1:
        return f"{result.value:.4g}"
    return f"{result.value:.4g} ({result.low:.4g}–{result.high:.4g})"


def _build_table(study: StudySummary, metric_labels: Mapping[str, str], factor_label: str) -> Table:
    rows = []
    for name, variant in study.variants.items():
        cells = [_format_seed_range(cast(SeedRange, variant[metric])) for metric in metric_labels]
        rows.append([name, _format_parameter_count(cast(int, variant["parameters"])), *cells])
    return Table([factor_label, "Parameters", *metric_labels.values()], rows)


def _build_plot(study: StudySummary, quality_metrics: list[str]) -> list[Block]:
    """Plot MSE against throughput. MSE can't rank autoencoders, so they use the first distance, if there is one."""
    if study.varied != "autoencoders":
        quality_metric = "MSE"
    elif study.images:
        quality_metric = quality_metrics[1]
    else:
        return []
    series = [
        build_series(label, [cast(SeedRange, variant[metric]) for variant in study.variants.values()])
        for metric, label in (("samples_per_second", "Samples/s"), (quality_metric, quality_metric))
    ]
    note = Footnote(f"{study.preset} preset on {study.device}. Bars span the seeds. Down and right is better.")
    title = "Quality against training throughput"
    return [Plot("study", title, "points", quality_metric, list(study.variants), series, note, "Samples/s")]


def _build_published_section(parameter_counts: Mapping[str, int]) -> list[Block]:
    post = read_json(PUBLISHED_RESULTS_PATH)
    rows = []
    for name, published in post["backbones"].items():
        count, published_count = parameter_counts[name], published.pop("parameters")
        results = [f"{value:g}" for value in published.values()]
        sizes = map(_format_parameter_count, (count, published_count))
        rows.append([name, *sizes, f"{count / published_count - 1:+.0%}", *results])
    header = ["Backbone", "Our parameters", "Published", "Difference", "MSE", "FID", "CMMD", "Samples/s", "Memory"]
    return [
        Heading("The post's table"),
        f"Our parameter counts are at the post's model size. The other columns are from {post['source']}.",
        Table(header, rows),
        MMDIT_NOTE,
    ]
