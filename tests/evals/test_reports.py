import json
import re
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from playwright.sync_api import expect

from evals import compare
from evals.reports.blocks import Table, to_markdown
from evals.reports.output import write_run_report
from geneval2.prompts.schema import Atom, Prompt
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

TEXTS = [
    "</script><script>window.ran=1</script>",
    "a | b",
    r"$x$ and $\bad{$",
    "=1+1",
    "@a",
    "<img src=x onerror=ran=1>",
]
MARKUP_PROMPTS = [Prompt(text, 3, (Atom(text, "Yes", text),)) for text in TEXTS]


@pytest.fixture
def image_path(tmp_path):
    tiny.make_image(0).save(path := tmp_path / "a #1 100%.png")
    return path


def render_plain_texts(markdown):
    """Return the rendered text of each cell and paragraph that contains no markup."""
    inlines = [token.children for token in MarkdownIt("js-default", {"html": True}).parse(markdown) if token.children]
    return ["".join(t.content for t in tokens) for tokens in inlines if {t.type for t in tokens} == {"text"}]


@given(st.text("ab1 _*`|<>&[]()!$~\\#-+.:;", min_size=1, max_size=12).map(lambda s: " ".join(s.split())).filter(bool))
def test_markdown_table_escapes_any_text(text):
    assert render_plain_texts(to_markdown([Table(["h"], [[text]])])) == ["h", text]


@pytest.mark.slow
@pytest.mark.real_plots
def test_user_text_is_escaped_in_every_output(make_run, open_page, image_path, run_cli):
    runs = [
        make_run(name, MARKUP_PROMPTS, [tiny.make_scores(MARKUP_PROMPTS, i)], images=[[image_path] * 6])
        for i, name in enumerate("ab")
    ]
    write_run_report(runs[0])
    assert run_cli(compare, "a", "b", "--moved", 6, "--out", "both")[0] == 0

    page = open_page("a/report.html")
    assert sorted(page.locator("article h3").all_text_contents()) == sorted(TEXTS)
    page.locator(".reveal input").first.check()
    for text in TEXTS:  # Each is also a skill, whose row must lead to its own prompt.
        page.get_by_role("link", name=text, exact=True).click()
        expect(page.locator("#skill")).to_have_value(text)
        page.uncheck("#failures")
        page.locator("figure button").click()
        expect(page.locator("dialog h3")).to_have_text(text)
        page.keyboard.press("Escape")
    assert page.evaluate("window.ran") is None
    assert set(TEXTS) == set(open_page("both/report.html").locator("article h3").all_text_contents())
    assert page.evaluate("window.ran") is None
    for markdown in (Path(directory, "report.md").read_text() for directory in ("a", "both")):
        assert set(TEXTS) <= set(render_plain_texts(markdown)) and not re.search(r"(?<!\\)\$", markdown)
    svg = Path("a/plots/skills.svg").read_text()
    assert "<script" not in svg and "$x$" in svg and "DejaVuSans-Oblique" not in svg
    assert pd.read_csv("a/atoms.csv").prompt.tolist() == ["'" * (text[0] in "=@") + text for text in TEXTS]
    assert list(json.loads(Path("a/image_paths.json").read_text())) == TEXTS


@pytest.mark.slow
def test_gallery_scales_to_800_prompts_and_4_seeds(make_run, open_page, image_path):
    prompts = generate_prompts(800)
    run = make_run(
        "big", prompts, [tiny.make_scores(prompts, seed) for seed in range(4)], images=[[image_path] * 800] * 4
    )
    write_run_report(run)
    page = open_page("big/report.html")
    cards = page.locator("article")
    count = page.locator("#count")

    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    expect(count).to_contain_text("3200 of 3200")
    assert cards.count() == 48  # One page, regardless of the number of images.
    expect(cards.first).to_contain_text(prompts[run.prompt_scores["gm"].totals.mean(0).argmin()].text)
    cards.first.scroll_into_view_if_needed()
    page.wait_for_function("[...document.images].slice(0, 3).every(image => image.naturalWidth > 0)")
    page.evaluate("window.scrollTo(0, document.body.scrollHeight)")
    # After each failed poll, `expect` snapshots the page's accessibility tree, which blocks this page for seconds.
    cards.nth(95).wait_for(state="attached")

    page.select_option("#order", "best")
    expect(cards.first).to_contain_text(prompts[run.prompt_scores["gm"].totals.mean(0).argmax()].text)
    page.select_option("#skill", "position")
    page.select_option("#atomicity", "10")
    page.fill("#text", " ZEBRA")
    expected = [
        p.text for p in prompts if "zebra" in p.text and p.atomicity == 10 and "position" in p.to_record()["skills"]
    ]
    expect(count).to_contain_text(f"{4 * len(expected)} of 3200")
    assert expected and set(page.locator("article h3").all_text_contents()) <= set(expected)


@pytest.mark.slow
def test_gallery_keeps_loading_while_its_end_is_visible(make_run, open_page):
    write_run_report(make_run("run", generate_prompts(160)))
    page = open_page("run/report.html")
    page.add_style_tag(content="article { display: none; }")  # As on a screen that fits a whole page of cards.
    page.locator("#more").evaluate("button => button.scrollIntoView()")
    page.locator("article").nth(159).wait_for(state="attached")
    assert page.locator("article").count() == 160
