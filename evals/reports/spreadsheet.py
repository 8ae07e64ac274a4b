"""Writing CSV whose text stays text in a spreadsheet."""

import csv
import re
from collections.abc import Iterable
from io import StringIO

from evals.records.run import FORMULA_PREFIX
from evals.reports.blocks import collapse_whitespace

# A spreadsheet would evaluate a formula, and would convert a name such as 1.10 or 3-5 into a number or a date.
_SPREADSHEET_NON_TEXT = re.compile(rf"{FORMULA_PREFIX}|\d[\d.,:/%eE+\-]*$")


def format_csv_rows(rows: Iterable[Iterable[object]]) -> str:
    text = StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_escape_cell, row) for row in rows)
    return text.getvalue()


def _escape_cell(value: object) -> object:
    if isinstance(value, str):
        text = collapse_whitespace(value).strip()
        return f"'{text}" if _SPREADSHEET_NON_TEXT.match(text) else text
    return value
