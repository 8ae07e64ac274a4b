"""Upgrades for summaries and sweeps that earlier releases stored. They apply in memory, and rewrite no file."""

from pathlib import Path
from typing import Any

from aurora.common.files import read_json
from aurora.common.hashing import PACKAGE
from aurora.common.records import parse_record
from evals.records.output_directory import SCORE_LIST_PATTERNS, glob_files
from evals.records.summary import Provenance
from geneval2.benchmarks import get_benchmark
from geneval2.judges.answer_rules import OFFICIAL_REVISION
from geneval2.scores.score_lists import ScoreLists, has_rounded_zeros

LEGACY_BENCHMARK = "geneval2"  # Releases before 0.3.0 had no other, and stored no `benchmark` key.
# Release 0.1.0 had no `hard_scores` key, and stored this reason instead. Do not reword it.
LEGACY_HARD_SCORES_REASON = "Every score is 0 or 1, as in TIFA, not Soft-TIFA."


def migrate_sweep(stored: dict[str, Any]) -> dict[str, Any]:
    """Return the contents of a sweep.json in the current format."""
    return {"benchmark": LEGACY_BENCHMARK} | _mark_official_judge(stored)


def migrate_summary(stored: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the contents of the summary.json in `directory` in the current format."""
    if stored.get("benchmark", LEGACY_BENCHMARK) != LEGACY_BENCHMARK:
        return stored
    benchmark = get_benchmark(LEGACY_BENCHMARK)
    metrics = benchmark.extract_metrics(stored)
    defaults = {
        "benchmark": LEGACY_BENCHMARK,
        "metrics": metrics,
        "hard_scores": LEGACY_HARD_SCORES_REASON in str(stored.get("reasons")),
    }
    # Release 0.2.0 stored `gm_is_lower_bound` alone, and release 0.1.0 stored nothing about zeros.
    if stored.get("gm_is_lower_bound") or _has_supplied_zeros(stored, directory):
        defaults["lower_bounds"] = benchmark.list_zero_sensitive_metrics(metrics)
    return defaults | _mark_official_judge(stored)


def predates_release_0_3(provenance: Provenance) -> bool:
    """Releases 0.1.0 and 0.2.0 both recorded the version 0.1.0.

    The first stored neither `custom_prompts` nor `seeds_repeat`, and its published check had other limits.
    """
    return provenance.versions.get(PACKAGE) == "0.1.0"


def _mark_official_judge(stored: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1.0 identified the official judge by its Hub revision, and stored no checksum for it."""
    match stored.get("provenance"):
        case {"judge": {"revision": revision, "sha256": None} as judge} if revision == OFFICIAL_REVISION:
            return stored | {"provenance": stored["provenance"] | {"judge": judge | {"official": True}}}
    return stored


def _has_supplied_zeros(stored: dict[str, Any], directory: Path) -> bool:
    match stored["provenance"]:
        case {"source": {"kind": "scores"}}:
            paths = glob_files(directory, *SCORE_LIST_PATTERNS)
            return any(has_rounded_zeros(parse_record(ScoreLists, read_json(path), path)) for path in paths)
    return False
