"""A claim of a run directory with the result of its check, and the comparison of stored and recomputed values."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from evals.records.reading import VERIFICATION_TOLERANCE

MAX_LISTED_PROBLEMS = 3


class Status(StrEnum):
    HOLDS = "holds"
    FAILS = "FAILS"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Claim:
    name: str
    status: Status
    detail: str  # The evidence, or for NOT_CHECKED the reason and any flag that would check it.


def decide_claim(name: str, problems: Sequence[str], evidence: str) -> Claim:
    """Return a claim that fails with `problems`, or holds with `evidence` if there are none."""
    if not problems:
        return Claim(name, Status.HOLDS, evidence)
    remainder = [f"and {len(problems) - MAX_LISTED_PROBLEMS} more"] if len(problems) > MAX_LISTED_PROBLEMS else []
    return Claim(name, Status.FAILS, "; ".join([*problems[:MAX_LISTED_PROBLEMS], *remainder]) + ".")


def list_differences(stored: Any, expected: Any, interval_tolerance: float = 0, path: str = "") -> Iterator[str]:
    """Describe each difference between two JSON values. An interval's ends may differ by that fraction of its width."""
    if not (isinstance(stored, dict) and isinstance(expected, dict)):
        if not _are_equal(stored, expected, VERIFICATION_TOLERANCE):
            yield f"{path} is stored as {_format_value(stored)}, and recomputed as {_format_value(expected)}"
        return
    has_interval = all(isinstance(expected.get(key), int | float) for key in ("low", "high"))
    tolerance = interval_tolerance * (expected["high"] - expected["low"]) if has_interval else 0
    for key in expected | stored:
        if not (key in ("low", "high") and _are_equal(stored.get(key), expected.get(key), tolerance)):
            child_path = f"{path}.{key}" if path else key
            yield from list_differences(stored.get(key), expected.get(key), interval_tolerance, child_path)


def _are_equal(first: Any, second: Any, tolerance: float) -> bool:
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, abs_tol=tolerance)
    return bool(first == second)


def _format_value(value: Any) -> str:
    if value is None:
        return "absent"
    return f"{value:.8g}" if isinstance(value, float) else f"{value!s:.80}"
