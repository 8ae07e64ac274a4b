"""Editing the Hub's `model-index` metadata in a model card's front matter.

The first update adds the benchmark's result to one entry, and later updates change only its values. Edits are spliced
into the text at the YAML parser's offsets, so that every other byte is preserved.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, override

import yaml
from huggingface_hub.repocard_data import EvalResult, eval_results_to_model_index
from yaml import CollectionNode, MappingNode, Node, ScalarNode, SequenceNode

from aurora.common.errors import InputError
from evals.card.markers import FRONT_MATTER, LINE_END, detect_newline
from evals.records.summary import UNVERIFIED_CAVEATS, Summary
from evals.tables.rows import can_be_ranked
from geneval2.benchmarks.base import Benchmark

logger = logging.getLogger(__name__)

MODEL_INDEX_KEY = "model-index"
SUPPLIED_SUFFIX = " (as supplied)"  # Stored in users' cards, after the name of each metric whose judge is unverified.

YamlMap = dict[str, Any]
KeyPath = Sequence[str | int]
Edit = tuple[KeyPath, Any]


class CardRun(NamedTuple):
    """The run whose scores go into the metadata."""

    name: str
    summary: Summary
    entry: str | None = None  # The value of --entry.

    @property
    def suffix(self) -> str:
        return SUPPLIED_SUFFIX if self.summary.caveats.keys() & UNVERIFIED_CAVEATS else ""


def is_eligible(summary: Summary) -> bool:
    """The Hub would show a run's score without its qualifiers, and rank it against unqualified scores."""
    return can_be_ranked(summary) and not (summary.rewritten or summary.provenance.trained_on_benchmark)


def select_card_run(summaries: dict[str, Summary], directory_names: dict[str, str], model: str | None) -> str | None:
    """Return the label of the run for the Hub metadata, or None if there is none. `model` is the value of --model.

    Supplied inputs and pipelines could belong to another model, so only a single Aurora run is selected by default.
    """
    eligible = [label for label, summary in summaries.items() if is_eligible(summary)]
    if model is None:
        verified = [label for label in eligible if summaries[label].comparable]
        if eligible and not verified:
            logger.warning("To put supplied or served scores in the Hub metadata, name their run with --model.")
        if not verified:
            return None
        if len(verified) == 1 and summaries[verified[0]].provenance.source.kind in ("checkpoint", "release"):
            return verified[0]

    matches = [label for label in summaries if model in (label, directory_names[label])]
    if len(matches) > 1:
        raise InputError(f"--model {model} is one run's label and another's directory name. Rename that directory.")
    if not matches or matches[0] not in eligible:
        raise InputError(
            "--model must name your model's run among the comparable ones on the original prompts: "
            f"{', '.join(eligible) or 'none'}."
        )
    return matches[0]


def validate_no_stale_metadata(text: str, benchmark: Benchmark) -> None:
    """For a card with no eligible run, raise InputError if its metadata has results that would become stale."""
    front_matter = FRONT_MATTER.match(text)
    entries = _read_entries(front_matter["yaml"] if front_matter else "")
    if any(_is_benchmark_result(result, benchmark) for entry in entries for result in _get_mappings(entry, "results")):
        raise InputError(
            f"Your model card's {MODEL_INDEX_KEY} has {benchmark.title} results, but none of these runs is comparable. "
            "Add your model's run to --results, name it with --model if its scores were supplied or served, "
            f"or delete those results from {MODEL_INDEX_KEY}."
        )


def update_metadata(text: str, run: CardRun) -> str:
    """Return the card's text with the run's results in its front matter."""
    front_matter = FRONT_MATTER.match(text)
    newline = detect_newline(text, front_matter.start("yaml") if front_matter else 0)
    header = front_matter["yaml"] if front_matter else ""
    for path, value in _plan_edits(_read_entries(header), run):
        header = set_yaml_value(header, path, value, newline)
    if front_matter:
        return text[: front_matter.start("yaml")] + header + text[front_matter.end("yaml") :]
    bom = "\ufeff" if text.startswith("\ufeff") else ""
    return f"{bom}---{newline}{header}---{newline}{text.removeprefix(bom)}"


def _read_entries(header: str) -> list[YamlMap]:
    try:
        metadata = yaml.safe_load(header) or {}
        raw_metadata = yaml.load(header, yaml.BaseLoader)  # BaseLoader keeps a name such as 1.10 as a string.
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"Your model card's front matter is not valid YAML: {error}") from error
    if not isinstance(metadata, dict):
        raise InputError("Your model card's front matter, between the first two --- lines, must be a YAML mapping.")
    entries = _get_mappings(metadata, MODEL_INDEX_KEY)
    raw_entries = raw_metadata.get(MODEL_INDEX_KEY, entries) if entries else []
    return [entry | {"name": str(raw.get("name", ""))} for entry, raw in zip(entries, raw_entries, strict=True)]


def _get_mappings(parent: YamlMap, key: str) -> list[YamlMap]:
    items = parent.get(key) or []
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise InputError(f"In your model card's front matter, {key} must be a list of mappings.")
    return items


def _plan_edits(entries: list[YamlMap], run: CardRun) -> Iterator[Edit]:
    benchmark = run.summary.benchmark
    new_result = _build_result(run)
    if not entries:
        yield [MODEL_INDEX_KEY], [{"name": run.entry or run.name, "results": [new_result]}]
        return

    entry_index = _choose_entry([entry["name"] for entry in entries], run)
    results = _get_mappings(entries[entry_index], "results")
    result_indices = [index for index, result in enumerate(results) if _is_benchmark_result(result, benchmark)]
    if not result_indices:
        yield _plan_append([MODEL_INDEX_KEY, entry_index, "results"], len(results), new_result)
        return
    if len(result_indices) > 1:
        dataset, config = _get_dataset_and_config(benchmark)
        raise InputError(
            f"{entries[entry_index]['name']} has {len(result_indices)} results for {dataset} with the config {config} "
            f"in your model card's {MODEL_INDEX_KEY}. Set a different config on those that must not be updated."
        )

    path: KeyPath = [MODEL_INDEX_KEY, entry_index, "results", result_indices[0], "metrics"]
    old_metrics = _get_mappings(results[result_indices[0]], "metrics")
    types = [metric.get("type") for metric in old_metrics]
    for metric in new_result["metrics"]:
        for index, old_metric in enumerate(old_metrics):
            if old_metric.get("type") != metric["type"]:
                continue
            yield [*path, index, "value"], metric["value"]
            # Only the suffix is updated, since the user may have edited the rest of the name.
            old_name = str(old_metric.get("name") or "")
            if old_name.endswith(SUPPLIED_SUFFIX) != bool(run.suffix):
                name = old_name.removesuffix(SUPPLIED_SUFFIX) + run.suffix if old_name else metric["name"]
                yield [*path, index, "name"], name
        if metric["type"] not in types:
            yield _plan_append(path, len(types), metric)
            types.append(metric["type"])


def _plan_append(path: KeyPath, length: int, item: YamlMap) -> Edit:
    """Return the edit that appends `item` to the list at `path`, which may be empty or absent."""
    return ([*path, length], item) if length else (path, [item])


def _choose_entry(names: list[str], run: CardRun) -> int:
    """Return the index of the entry to update: the only one, or else the one named by --entry or like the run."""
    if len(names) == 1 and run.entry is None:
        return 0
    expected = run.entry or run.name
    matches = [index for index, name in enumerate(names) if name == expected]
    matches = matches or [index for index, name in enumerate(names) if name.casefold() == expected.casefold()]
    if len(matches) != 1:
        raise InputError(
            f"{len(matches) or 'None'} of the entries in your model card's {MODEL_INDEX_KEY} are named {expected!r}. "
            f"Set --entry to the one that gets the scores of {run.name}: {', '.join(map(repr, names))}."
        )
    return matches[0]


def _get_dataset_and_config(benchmark: Benchmark) -> tuple[str, str | None]:
    return benchmark.hub_dataset or benchmark.name, benchmark.method.lower() or None


def _is_benchmark_result(result: YamlMap, benchmark: Benchmark) -> bool:
    dataset = result.get("dataset")
    identity = (dataset.get("type"), dataset.get("config")) if isinstance(dataset, dict) else None
    return identity == _get_dataset_and_config(benchmark)


def _build_result(run: CardRun) -> YamlMap:
    benchmark = run.summary.benchmark
    dataset, config = _get_dataset_and_config(benchmark)
    results = [
        EvalResult(
            task_type="text-to-image",
            dataset_type=dataset,
            dataset_name=benchmark.title,
            dataset_config=config,
            metric_type=benchmark.get_metric_id(metric),
            metric_name=benchmark.get_full_label(metric) + run.suffix,
            metric_value=round(estimate.value, 2),
        )
        for metric, estimate in run.summary.metrics.items()
    ]
    return eval_results_to_model_index(run.name, results)[0]["results"][0]


class _PositionLoader(yaml.SafeLoader):
    @override
    def compose_node(self, parent: Node | None, index: Any) -> Node:
        """Give an alias its own position. PyYAML would return the anchored node, which is elsewhere in the text."""
        if self.check_event(yaml.AliasEvent):
            alias = self.get_event()
            return ScalarNode("alias", alias.anchor, alias.start_mark, alias.end_mark)
        return super().compose_node(parent, index)


def set_yaml_value(text: str, path: KeyPath, value: Any, newline: str) -> str:
    """Set the value at `path`, whose last step may be a new key, or the index just past a list's end.

    The text must be empty or end with a line end. Raise InputError if another node shares the value.
    """
    before = yaml.safe_load(text)
    expected = _set_item(before or {}, path, value)
    if expected == before:
        return text
    edited = _splice_value(text, path, value, newline)
    with suppress(yaml.YAMLError):
        if yaml.safe_load(edited) == expected:
            return edited
    raise InputError(
        f"Can't change the results in your model card's {MODEL_INDEX_KEY} without changing other values. "
        "Write that entry in full, without YAML anchors or aliases."
    )


def _set_item(data: Any, path: KeyPath, value: Any) -> Any:
    """Return parsed `data` with `value` at `path`. Only the containers along the path are copied."""
    key, *rest = path
    item = _set_item(data[key], rest, value) if rest else value
    return [*data[:key], item, *data[key + 1 :]] if isinstance(key, int) else data | {key: item}


def _splice_value(text: str, path: KeyPath, value: Any, newline: str) -> str:
    *steps, key = path
    parent = yaml.compose(text, _PositionLoader)
    if parent is None:
        return text + _dump_block({key: value}, 0, newline)
    for step in steps:
        parent = _get_child(parent, step)
    if not isinstance(parent, CollectionNode):
        return text  # An alias or a merge key has no text of its own to edit.

    old = _get_child(parent, key)
    if old is None:
        return _append_items(text, parent, [value] if isinstance(key, int) else {key: value}, newline)
    start = old.start_mark.index
    end = old.end_mark.index
    if parent.flow_style or not isinstance(value, list | dict):
        space = " " if start == end else ""  # An empty value starts directly after its colon.
        return text[:start] + space + _dump_flow([value]) + text[end:]
    next_line = _find_next_line(text, end)
    block = _dump_block(value, _find_column(text, parent), newline)
    return text[:start].rstrip(" ") + text[end:next_line] + block + text[next_line:]


def _get_child(node: Node | None, step: str | int) -> Node | None:
    if isinstance(node, MappingNode):
        return {key.value: value for key, value in node.value}.get(step)
    if isinstance(node, SequenceNode):
        return dict(enumerate(node.value)).get(step)  # type: ignore[arg-type]
    return None


def _append_items(text: str, parent: CollectionNode, items: list[Any] | dict[Any, Any], newline: str) -> str:
    if not parent.flow_style:
        offset = _find_next_line(text, _find_content_end(parent))
        addition = _dump_block(items, _find_column(text, parent), newline)
    elif parent.value:
        offset = _find_content_end(_get_last_child(parent))
        addition = ", " + _dump_flow(items)
    else:
        offset = parent.end_mark.index - 1
        addition = _dump_flow(items)
    return text[:offset] + addition + text[offset:]


def _get_last_child(node: CollectionNode) -> Node:
    return node.value[-1][1] if isinstance(node, MappingNode) else node.value[-1]


def _find_content_end(node: Node) -> int:
    """Return the offset after the node's last value. A block collection's end_mark includes trailing comments."""
    while isinstance(node, CollectionNode) and not node.flow_style:
        node = _get_last_child(node)
    return node.end_mark.index


def _find_next_line(text: str, position: int) -> int:
    """Return the offset of the first line that starts at or after `position`."""
    line_end = LINE_END.search(text, position - 1)
    return line_end.end() if line_end else len(text)


def _find_column(text: str, node: CollectionNode) -> int:
    """Return the column of a block collection's keys or dashes."""
    starts = (token.start_mark for token in yaml.scan(text) if isinstance(token, yaml.KeyToken | yaml.BlockEntryToken))
    return next(mark.column for mark in starts if mark and mark.index >= node.start_mark.index)


def _dump_block(value: Any, column: int, newline: str) -> str:
    lines = yaml.safe_dump(value, sort_keys=False, allow_unicode=True).splitlines()
    return "".join(" " * column + line + newline for line in lines)


def _dump_flow(items: list[Any] | dict[Any, Any]) -> str:
    """Dump a collection's items on one line, without the enclosing brackets."""
    dumped = yaml.safe_dump(items, sort_keys=False, allow_unicode=True, default_flow_style=True, width=math.inf)
    return dumped.strip()[1:-1]
