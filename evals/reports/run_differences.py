"""How the provenance of compared runs differs: their models, settings, seeds, judges and library versions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace

from aurora.common.records import to_json
from aurora.sampling.settings import SamplerSettings
from evals.records.source import CheckpointRecord
from evals.records.summary import Summary
from evals.reports.blocks import Block, Heading, Table
from evals.reports.labels import format_run_name
from geneval2.benchmarks.base import join_names

FieldPath = tuple[str, ...]  # The keys that lead to a value in the provenance's JSON.

MODEL_NAME_FIELDS = ("name", "ckpt", "step")  # `_format_model_name` includes these fields of the source.
UNLABELED_KEYS = ("source", "settings")  # The label of ("source", "settings", "steps") is "steps".
FIELD_LABELS: dict[FieldPath, str] = {
    ("source", "kind"): "source",
    ("source", "sha256"): "source checksum",
    ("source", "run"): "training run",
}
CHECKSUM_LENGTH = 8


def describe_provenance_changes(baseline: Summary, summary: Summary) -> str:
    """Return a sentence that names the first fields in which two runs differ, with both values."""
    changes = [f"{label} ({before} → {after})" for label, before, after in _list_differing_fields([baseline, summary])]
    return (
        f"The runs differ in {join_names(changes)}." if changes else "The runs have the same model, settings and seeds."
    )


def build_provenance_blocks(summaries: Mapping[str, Summary]) -> list[Block]:
    """Return the section with every field in which the runs differ. `summaries` is keyed by label."""
    model_names = set(map(_format_model_name, summaries.values()))
    rows = _list_differing_fields(list(summaries.values()))
    return [
        Heading("How the runs differ"),
        *([f"Every run's source is named {model_names.pop()}."] if len(model_names) == 1 else []),
        Table(["Field", *summaries], rows, name_column_count=len(summaries) + 1)
        if rows
        else "No recorded field differs.",
    ]


def _format_model_name(summary: Summary) -> str:
    return format_run_name(replace(summary, name=None))


def _list_differing_fields(summaries: Sequence[Summary]) -> list[list[str]]:
    """Return a row of a label and each run's value. A field is compared only among runs whose kind can record it."""
    records = [dict(_flatten_json(_get_provenance_json(summary))) for summary in summaries]
    kinds = [summary.provenance.source.kind for summary in summaries]
    rows = []
    for path in dict.fromkeys(path for record in records for path in record):
        recording_kinds = {kind for kind, record in zip(kinds, records, strict=True) if path in record}
        is_recorded = [kind in recording_kinds or path[0] != "source" for kind in kinds]
        values = [record.get(path) for record, recorded in zip(records, is_recorded, strict=True) if recorded]
        if any(value != values[0] for value in values):
            label = FIELD_LABELS.get(path) or " ".join(key for key in path if key not in UNLABELED_KEYS)
            rows.append([label, *(_format_value(path, record.get(path)) for record in records)])
    return rows


def _get_provenance_json(summary: Summary) -> dict[str, object]:
    """Return the provenance with the model first, and with the sampler's defaults, which a record omits."""
    provenance = to_json(summary.provenance)
    source = {
        key: value for key, value in provenance.pop("source").items() if key not in (*MODEL_NAME_FIELDS, "notice")
    }
    if isinstance(summary.provenance.source, CheckpointRecord):
        source["settings"] |= asdict(SamplerSettings.from_mapping(source["settings"]))
    return {"model": _format_model_name(summary), "source": source, **provenance}


def _flatten_json(value: object, path: FieldPath = ()) -> Iterator[tuple[FieldPath, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten_json(item, (*path, key))
    elif value is not None:
        yield path, value


def _format_value(path: FieldPath, value: object) -> str:
    if value is None:
        return "unset"
    return str(value)[:CHECKSUM_LENGTH] if path[-1].endswith("sha256") else str(value)
