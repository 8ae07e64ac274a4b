"""Rendering a report's blocks as report.html."""

from collections.abc import Mapping, Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, Template

from evals.reports.blocks import Block, Bullets, Link, Table
from evals.reports.table_export import export_tables


@cache
def _load_template() -> Template:
    jinja = Environment(loader=PackageLoader("evals.reports"), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    jinja.globals["get_type"] = lambda block: type(block).__name__
    jinja.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return jinja.get_template("report.html")


def render_page(blocks: Sequence[Block], encoded_plots: Mapping[str, str]) -> str:
    """Return a self-contained page. `encoded_plots` has each plot's SVG in base64, by name."""
    tables = [block for block in blocks if isinstance(block, Table)]
    visible_rows = [row for each in tables for index, row in enumerate(each.rows) if index not in each.hidden_indices]
    return _load_template().render(
        blocks=blocks,
        plots=encoded_plots,
        exports=export_tables(blocks),
        findings=[block for block in blocks if isinstance(block, Bullets)],
        has_links=any(isinstance(cell, Link) for row in visible_rows for cell in row),
    )
