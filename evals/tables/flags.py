"""The flags that select published rows. Imports are deferred to keep --help fast."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from aurora.common.errors import InputError, format_list

if TYPE_CHECKING:
    from evals.records.summary import Summary
    from geneval2.benchmarks.base import Benchmark, PublishedResult


@dataclass(frozen=True, kw_only=True)
class PublishedFlags:
    published: tuple[str, ...] = ("featured",)
    """The published rows to show: featured, all, none, or model names. NAME#2 selects only a model's second row."""
    published_file: tuple[Path, ...] = ()
    """Files of additional published rows: JSON or a table, with at least the columns model and gm."""

    def select_published_rows(self, summaries: Collection["Summary"]) -> list["PublishedResult"]:
        """Return the selected rows for the runs' benchmark and kind of prompts, without duplicates."""
        from evals.checks.published import find_published_rows, list_featured_results
        from evals.checks.published_files import read_published
        from evals.tables.rows import get_common_benchmark

        benchmark = get_common_benchmark(summaries)
        names = [name for name in self.published if name.lower() != "none"]
        if benchmark.has_substitute_judge and self.published_file:
            raise InputError(f"{benchmark.title}'s published scores are from another judge. Omit --published-file.")
        rewritten_values = {each.rewritten for each in summaries if not each.custom_prompts} if summaries else {False}
        if not rewritten_values:
            if self.published_file or names not in ([], ["featured"]):
                raise InputError(
                    "These runs use your own prompts, to which no published score applies. "
                    "Omit --published and --published-file."
                )
            return []

        user_results = read_published(benchmark, self.published_file)
        rows = [result for result in user_results if result.featured]
        for name in names:
            if name.lower() == "all":
                rows += [*user_results, *benchmark.load_published_results()]
                continue
            for rewritten in sorted(rewritten_values):
                if name.lower() == "featured":
                    rows += list_featured_results(benchmark, rewritten)
                else:
                    rows += find_published_rows(benchmark, name, rewritten, user_results)
        return [row for index, row in enumerate(rows) if row not in rows[:index]]

    def select_rows_by_benchmark(self, summaries: Collection["Summary"]) -> dict["Benchmark", list["PublishedResult"]]:
        """Like `select_published_rows`, for runs of several benchmarks. A named model needs a row in one of them."""
        runs = {each.benchmark: [run for run in summaries if run.benchmark == each.benchmark] for each in summaries}
        if len(runs) == 1:
            return {benchmark: self.select_published_rows(summaries) for benchmark in runs}
        if self.published_file:
            raise InputError("--published-file has the rows of one benchmark. Omit it, or pass runs of only that one.")
        rows: dict[Benchmark, list[PublishedResult]] = {benchmark: [] for benchmark in runs}
        for name in self.published:
            errors = []
            for benchmark, selected in rows.items():
                try:
                    results = replace(self, published=(name,)).select_published_rows(runs[benchmark])
                except InputError as error:
                    errors.append(f"{benchmark.title}: {error}")
                else:
                    selected += [result for result in results if result not in selected]
            if len(errors) == len(runs):
                raise InputError(f"--published {name} matches no row:{format_list(errors)}")
        return rows
