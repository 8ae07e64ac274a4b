"""Browser tests of the tables and plots of report.html: printing, dark mode, copying and hidden rows."""

import csv
from dataclasses import replace
from io import BytesIO, StringIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from aurora.checkpoints import DEMO_NOTICE
from evals.records.run import add_diagnosis
from evals.reports.blocks import Footnote, Heading, Notice, Plot, Series, Table, to_terminal
from evals.reports.breakdown_sections import find_imprecise_rows
from evals.reports.labels import build_caveat_notices, merge_warnings
from evals.reports.output import write_report
from evals.reports.run_report import build_run_report
from evals.reports.table_export import export_tables
from geneval2.benchmarks.geneval2.grammar import Group, Scene
from geneval2.synthetic.grammar import generate_prompts
from tests.evals.pdf import compile_latex, extract_pdf_text

TITLE = Heading("Report", 1)
NAMES = ["=1+1", "1.10", '</textarea><b id="x">', r"50% & $x_1$ \input{a}"]
SCORES = ["-1.50 [-2.25, +0.75]", "24.1", "at least 3.00", "–"]


@pytest.fixture
def open_report(open_page):
    """A function that writes a report with the given blocks, and opens its page."""

    def open_blocks(*blocks):
        write_report(Path("out"), blocks)
        return open_page("out/report.html")

    return open_blocks


def measure_luminance(locator):
    return np.asarray(Image.open(BytesIO(locator.screenshot())).convert("L"))


@pytest.mark.slow
def test_pdf_has_every_cell_and_is_light(open_report):
    wide_row = [f"{index}.25 [10.00, 99.{index}]" for index in range(10, 22)]
    checksum = "0123456789abcdef" * 12
    page = open_report(
        TITLE,
        Table(["Difference"] * len(wide_row), [wide_row]),
        Table(["Checksum"], [[checksum]], "Provenance"),
        Table(["Object"], [[f"name{index}."] for index in range(90)], "Objects", hidden_indices=[3, 4]),
    )
    page.emulate_media(color_scheme="dark")
    page.pdf(path="report.pdf")
    text = "".join(extract_pdf_text("report.pdf").split())
    assert [index for index in range(90) if f"name{index}." not in text] == [3, 4]
    assert "Notshown:2rowswithtoofewprompts" in text
    assert checksum in text
    assert "Copyas" not in text

    # Chromium scales a page that overflows, so the PDF's text can't show that the tables fit.
    page.set_viewport_size({"width": 700, "height": 1000})
    page.emulate_media(media="print")
    assert page.evaluate("document.documentElement.scrollWidth") == 700
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.slow
@pytest.mark.real_plots
def test_dark_plot_is_readable_and_omits_repeated_caveats(open_report):
    plot = Plot("plain", "Title", "bars", "Score", ["a", "b"], [Series("run", [1, 2])], Footnote("Legend."))
    with_caveats = replace(plot, name="caveats", note=Footnote("Legend.", "Not comparable. " * 20))
    page = open_report(TITLE, plot, with_caveats)
    page.emulate_media(color_scheme="dark")
    # With a size in whole pixels, the two screenshots align.
    page.add_style_tag(content="section > img.plot { flex: none; width: 320px; }")
    plain, cropped = map(measure_luminance, page.locator(".plot").all())
    assert np.median(measure_luminance(page.locator("h1"))) == plain[0, -1] < 40
    assert plain[:15].max() > 200  # The title.
    assert abs(plain.astype(int) - cropped).mean() < 1
    assert "Not comparable." in Path("out/plots/caveats.svg").read_text()


@pytest.mark.slow
def test_copied_table_keeps_text_and_caveats(open_report):
    table = Table(["Run", "Gap"], list(zip(NAMES, SCORES, strict=True)))
    page = open_report(TITLE, Notice("The judge is quantised."), Heading("Gaps"), table)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    copies = {}
    for name in ("CSV", "LaTeX"):
        page.get_by_role("button", name=f"Copy as {name}").click()
        expect(page.get_by_role("status")).to_have_text(f"Copied {name}")
        copies[name] = page.evaluate("navigator.clipboard.readText()")

    header, *rows = csv.reader(StringIO(copies["CSV"]), quoting=csv.QUOTE_NONNUMERIC)
    assert header == ["Run", "Gap", "Gap, low", "Gap, high", "Note"]
    assert rows[0] == ["'=1+1", -1.5, -2.25, 0.75, "The judge is quantised."]
    assert [row[:2] for row in rows[1:]] == [["'1.10", 24.1], [NAMES[2], "at least 3.00"], [NAMES[3], "–"]]
    text = compile_latex(copies["LaTeX"])
    assert "Report. Gaps. The judge is quantised." in text
    assert r"50% & $x_1$ \input{a}" in text

    page.evaluate("delete Navigator.prototype.clipboard")  # As on a page that is served over plain HTTP.
    page.get_by_role("button", name="Copy as CSV").click()
    expect(page.locator("textarea")).to_be_focused()
    expect(page.locator("textarea")).to_have_value(copies["CSV"])


def test_csv_converts_only_names_that_a_spreadsheet_displays_unchanged():
    table = Table(["Step", "Version", "Agreement"], [["1000", "2.10", "81.3%"]], name_column_count=2)
    assert export_tables([TITLE, table])[1]["CSV"] == '"Step","Version","Agreement (%)"\n1000,"\'2.10",81.3\n'


@pytest.mark.slow
def test_imprecise_rows_are_hidden_until_requested(make_run, open_report):
    counts = [2] * 8 + [3] * 8 + [4] * 4 + [7] * 5
    prompts = [Scene((Group(count, (), f"toy{index}"),)).to_prompt() for index, count in enumerate(counts)]
    # The count four has a narrow interval from too few prompts, and seven has enough prompts but a wide interval.
    scores = [[0.5, 0.9]] * 20 + [[score, 0.9] for score in (0.01, 0.01, 0.5, 0.99, 0.99)]
    run = add_diagnosis(make_run("run", prompts, [scores]))
    blocks = build_run_report(run.record, imprecise_rows=find_imprecise_rows(run))
    [plot] = [block for block in blocks if isinstance(block, Plot) and block.name == "counts"]
    assert plot.labels == ["two", "three"]
    assert "Omitted: 2 " in plot.note.legend

    page = open_report(*blocks)
    section = page.locator("section", has_text="Soft-TIFA by count")
    expect(section.get_by_role("link")).to_have_text(["two", "three"])
    section.get_by_label("2 rows with too few prompts").check()
    expect(section.get_by_role("link")).to_have_text(["two", "three", "four", "seven"])
    expect(page.locator("section", has_text="Soft-TIFA by object").locator("table")).to_be_hidden()
    assert "| seven |" in Path("out/report.md").read_text()


def test_demo_caveat_is_stated_once(make_run):
    summary = make_run("run", generate_prompts(2), source={"notice": DEMO_NOTICE}).record
    for blocks in (build_run_report(summary), build_caveat_notices(summary)):
        assert to_terminal([block for block in blocks if not isinstance(block, Table)]).lower().count("demo") == 1


def test_shared_warning_is_stated_once():
    notices = merge_warnings({"a": ["Blank.", "Truncated."], "b": ["Blank."]})
    assert notices == [Notice("Blank."), Notice("a: Truncated.")]
