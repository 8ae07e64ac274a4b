"""Browser tests of report.html, in Chromium on file://."""

import re
import shutil
import subprocess
from base64 import b64decode
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from aurora.checkpoints import DEMO_NOTICE
from evals import compare, report
from evals.checks.published import check_against_published, find_published
from evals.records.run import add_diagnosis
from evals.records.writing import write_run
from evals.reports import gallery, run_report
from evals.reports.blocks import to_terminal
from evals.reports.comparison_gallery import find_prompt_changes
from evals.reports.output import write_run_report
from evals.sources.supplied import hash_images
from geneval2.images.inspection import ImageCounts, inspect_images
from geneval2.prompts.schema import Atom, Prompt
from geneval2.scores.metrics import select_group
from geneval2.synthetic.grammar import generate_prompts
from scripts.measure_page import write_noise_images
from tests import tiny
from tests.conftest import require_resource


def make_prompt(text, count, attribute, noun, atomicity=3):
    atoms = (
        Atom(f"How many {noun}s are in the image?", count, "count"),
        Atom(f"Are the {noun}s {attribute}?", "Yes", "attribute"),
        Atom(f"Are there any {noun}s in the image?", "Yes", "object"),
    )
    return Prompt(text, atomicity, atoms)


PROMPTS = [
    make_prompt("a red cow", "one", "red", "cow", atomicity=2),
    make_prompt("two checkered giraffes", "two", "checkered", "giraffe"),
    make_prompt("seven stone cows", "seven", "stone", "cow"),
    make_prompt("seven red pigs", "seven", "red", "pig"),
]
# Seed 0 miscounts the seven cows. Seed 1 does too, and gets the single cow's color wrong.
SCORES = [
    [[0.9, 0.9, 0.9], [0.8, 0.9, 0.9], [0.1, 0.9, 0.9], [0.7, 0.9, 0.9]],
    [[0.9, 0.2, 0.9], [0.8, 0.9, 0.9], [0.3, 0.9, 0.9], [0.7, 0.9, 0.9]],
]
PREDICTED_COUNTS = [[1, 2, 5, 7], [1, 2, 6, 7]]


@pytest.fixture
def make_judged_run(make_run, tmp_path):
    """A function that writes a run of supplied images. Seed s of prompt p is tiny.make_image(offset + 4s + p)."""

    def write_judged_run(name="run", scores=SCORES, offset=0, with_previews=True):
        paths = [tmp_path / f"supplied {offset + number}.png" for number in range(8)]
        for number, path in enumerate(paths):
            tiny.make_image(offset + number).save(path)
        images = [paths[:4], paths[4:]]
        run = make_run(name, PROMPTS, scores, {"kind": "images", "sha256": hash_images(images)}, images=images)
        previews = [
            run.folder / "previews" / info.preview_name for info in inspect_images(paths, run.folder / "previews")
        ]
        run = replace(
            run,
            previews=[previews[:4], previews[4:]] if with_previews else None,
            greedy=[[[" ", *(" Yes" if s > 0.5 else " No" for s in atoms[1:])] for atoms in lists] for lists in scores],
            seen=[[[count, None, None] for count in counts] for counts in PREDICTED_COUNTS],
        )
        write_run(run := add_diagnosis(run), write_run_report)
        return run

    return write_judged_run


def isolate_page(directory):
    """Copy the page out of `directory`, and delete every directory and image that it could link to."""
    page = shutil.copy(Path(directory, "report.html"), "sent.html")
    for other in Path().iterdir():
        if other.is_dir():
            shutil.rmtree(other)
        elif other.suffix == ".png":
            other.unlink()
    return page


def identify_image(image):
    """Return the seed of the tiny.make_image that an <img> shows."""
    image.evaluate("image => image.decode()")
    pixels = np.asarray(Image.open(BytesIO(b64decode(image.get_attribute("src").split(",")[1]))), int)
    [number] = [number for number in range(16) if abs(pixels - tiny.make_image(number)).mean() < 5]
    return number


def get_table_link(page, name):
    """Return a table's link, after revealing the rows that are hidden because these runs have so few prompts."""
    for checkbox in page.locator(".reveal input:not(:checked)").element_handles():
        checkbox.dispatch_event("click")
    return page.get_by_role("link", name=name, exact=True)


def expect_prompts(page, *indices):
    expect(page.locator("article h3")).to_have_text([PROMPTS[index].text for index in indices])


@pytest.mark.slow
@pytest.mark.parametrize("notice", [None, DEMO_NOTICE])
def test_headline_and_warnings_fit_a_phone_viewport(make_run, open_page, notice):
    run = add_diagnosis(make_run("a model with quite a long name", generate_prompts(16), judge={"quantized": True}))
    images = ImageCounts(total=16, blank=3, identical=0, transparent=0)
    against = check_against_published(run, find_published(run.benchmark, "SDXL"))
    run = replace(run, record=replace(run.record, notice=notice, images=images, against=against))
    write_run_report(run)
    page = open_page(run.folder / "report.html")
    for estimate in (run.record.metrics["gm"], run.record.metrics["am"]):
        expect(page.locator("#headline")).to_contain_text(f"{estimate.value:.2f} [{estimate.low:.2f}, ")
    expect(page.locator("#verdict")).to_contain_text("not comparable")
    expect(page.locator("#headline")).to_be_in_viewport(ratio=1)
    expect(page.get_by_text("3 are blank")).to_be_in_viewport(ratio=1)
    expect(page.locator(".findings li")).to_have_text(run.record.diagnosis.list_findings(run.record.metrics))
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    terminal = to_terminal(run_report.build_terminal_report(run.record))
    for text in (page.inner_text("main"), terminal, (run.folder / "report.md").read_text()):
        assert text.lower().count("not comparable") == 1 and text.count("The judge is quantised") == 1
        assert "geometric mean" in text
    assert not (run.folder / "plots/against.svg").exists()


@pytest.mark.slow
def test_weak_topics_are_flagged(make_run, open_page):
    prompts = generate_prompts(200)
    scores = [[0.1 if atom.answer == "seven" else 0.9 for atom in prompt.atoms] for prompt in prompts]
    run = add_diagnosis(make_run("run", prompts, [scores]))
    write_run_report(run)
    page = open_page("run/report.html")
    expect(page.locator("tr:has(td.bad:text-is('weak')) a")).to_have_text(["seven"])
    rows = [
        *select_group(run.record.metrics, "skills"),
        *select_group(run.record.metrics, "atomicity"),
        *(name for kind in run.record.diagnosis.breakdown.values() for name in kind),
    ]
    assert sorted(page.locator("a.filter").all_text_contents()) == sorted(rows)
    terminal = to_terminal(run_report.build_terminal_report(run.record))
    assert "seven" in terminal and f"{run.record.diagnosis.gm_if_perfect['count'].value:.2f} [" in terminal
    assert "zebra" not in terminal and "| zebra |" in Path("run/report.md").read_text()


@pytest.mark.slow
@pytest.mark.real_plots
def test_stale_plots_are_deleted(make_judged_run, make_run):
    make_judged_run()
    names = {path.stem for path in Path("run/plots").iterdir()}
    assert names == {"skills", "counts", "counting", "attributes", "atomicity"}
    make_run("run", PROMPTS)
    assert not list(Path("run").glob("plots/*"))


@pytest.mark.slow
def test_table_link_shows_failing_images(make_judged_run, open_page):
    page = open_page(make_judged_run().folder / "report.html")
    for row, prompt_indices, questions, image_count in [
        ("seven", [2], ["How many cows are in the image?"], 2),
        ("red", [0], ["Are the cows red?"], 1),
        ("3", [2], ["How many cows are in the image?"], 2),
        ("attribute", [0], ["Are the cows red?"], 1),
        ("cow", [], [], 0),
    ]:
        for _ in range(2):  # The second time, the URL doesn't change.
            get_table_link(page, row).click()
            expect(page.locator("#count")).to_be_in_viewport()
        expect_prompts(page, *prompt_indices)
        expect(page.locator(".highlighted .question")).to_have_text(questions)
        expect(page.locator("figure.failing")).to_have_count(image_count)


@pytest.mark.slow
def test_search_matches_words_prefixes_and_numbers(make_judged_run, open_page):
    page = open_page(make_judged_run().folder / "report.html")
    page.select_option("#order", "file")
    expect(page.locator("#failure-count")).to_have_text("3")
    expect(page.locator(".subtitle").first).to_have_text("#0 · atomicity 2")
    expected_indices = {
        "red": [0, 3],  # Not "checkered".
        "one": [0],  # Not "stone".
        "COW": [0, 2],
        "red  cows": [0],
        "giraf": [1],
        "raffe": [],
        "7 pigs": [3],
        "2": [2, 1],  # The prompt's number, and then "two".
        "#2": [2],
        "#4": [],
        "(red": [0, 3],
    }
    for query, indices in expected_indices.items():
        page.fill("#text", query)
        expect_prompts(page, *indices)
    page.fill("#text", "red")
    page.press("#text", "Enter")
    expect(page.locator("#failure-count")).to_have_text("1")
    page.check("#failures")
    expect_prompts(page, 0)
    expect(page.locator("#count")).to_contain_text("1 of 4 images fail")


@pytest.mark.slow
def test_search_ranks_the_exact_prompt_then_the_phrase(make_run, open_page):
    texts = ["three pigs and two cows", "a carrot and three cows", "three cows", "a car"]
    prompts = [Prompt(text, 1, (Atom("Is it real?", "Yes", "object"),)) for text in texts]
    write_run_report(make_run("run", prompts, [[[0.1], [0.2], [0.3], [0.4]]]))
    page = open_page("run/report.html")
    for query, indices in {"3 cows": [2, 1, 0], "car": [3], ' "Three cows." ': [2, 1, 0], "carr": [1]}.items():
        page.fill("#text", query)
        expect(page.locator("article h3")).to_have_text([texts[index] for index in indices])


@pytest.mark.slow
def test_run_without_images_mentions_none_and_resets_filters(make_run, open_page):
    write_run_report(add_diagnosis(make_run("run", PROMPTS, SCORES[:1])))
    page = open_page("run/report.html")
    expect(page.locator("#count")).to_have_text("4 of 4 prompts.")
    assert not re.search("its images|gallery", page.inner_text("main"), re.IGNORECASE)
    get_table_link(page, "seven").click()
    expect(page.locator("#count")).to_contain_text("1 of 2 prompts fail.")
    page.select_option("#skill", "object")
    expect(page.locator("#count")).to_have_text("No prompt matches these filters.")
    page.get_by_role("button", name="Reset filters").click()
    expect_prompts(page, 2, 3, 1, 0)
    expect(page).to_have_url(re.compile("#gallery$"))


@pytest.mark.slow
def test_filters_survive_reload_and_back(make_judged_run, open_page):
    page = open_page(make_judged_run().folder / "report.html")

    def expect_giraffes():
        expect(page.locator("#text")).to_have_value("giraffe")
        expect_prompts(page, 1)

    page.fill("#text", "giraffe")
    expect(page).to_have_url(re.compile("#text=giraffe$"))  # `page.url` lags behind the browser.
    page.reload()
    expect_giraffes()
    Path("other.html").write_text("Another page")
    open_page("other.html").go_back()
    expect_giraffes()
    get_table_link(page, "seven").click()
    expect_prompts(page, 2)
    page.go_back()
    expect_giraffes()
    page.goto(page.url.split("#")[0] + "#topic=object:unicorn&order=%")
    expect(page.locator("article")).to_have_count(4)


@pytest.mark.slow
def test_isolated_page_has_a_keyboard_lightbox(make_judged_run, open_page):
    page = open_page(isolate_page(make_judged_run().folder))
    card = page.locator("article", has_text="seven stone cows")
    first, second = card.locator("img").all()
    assert (identify_image(first), identify_image(second)) == (2, 6)
    assert first.bounding_box()["y"] == second.bounding_box()["y"]
    expect(card.locator("figcaption").first).to_have_text("seed 0 · GM 43.3 · AM 63.3")
    expect(card.locator(".expected")).to_have_text(["seven", "Yes", "Yes"])
    expect(card.locator(".judge-answer")).to_have_text([f"judge: {answer}" for answer in ("five", "six", *["Yes"] * 4)])

    card.locator("button").first.focus()
    page.keyboard.press("Enter")
    lightbox_image = page.locator("dialog img")
    assert (
        identify_image(lightbox_image) == 2
        and lightbox_image.bounding_box()["width"] > 1.5 * first.bounding_box()["width"]
    )
    expect(page.locator("dialog tbody tr").first).to_have_text(re.compile(r"How many cows.*seven\s*10.0% judge: five"))
    page.keyboard.press("ArrowRight")
    assert identify_image(lightbox_image) == 6
    page.keyboard.press("Escape")
    expect(lightbox_image).to_be_hidden()
    expect(card.locator("button").first).to_be_focused()


@pytest.mark.slow
def test_answer_cells_explain_blank_and_agreeing_answers(make_judged_run, open_page):
    scores = np.array(SCORES)
    scores[:, 2, 0] = 0.002, 1e-5
    scores[0, 3, 0] = 0.436
    # Without a predicted count, the answer is the greedy token, which is a bare space.
    run = replace(make_judged_run(scores=scores.tolist()), seen=[[[None] * 3] * 3 + [[7, None, None]]] * 2)
    write_run_report(run)
    page = open_page(run.folder / "report.html")
    cows, pigs = (page.locator("article", has_text=prompt.text) for prompt in PROMPTS[2:])
    expect(cows.locator("thead")).to_contain_text("P(expected)")
    expect(cows.locator(".bad")).to_have_text(["0.2% judge: (blank)", "<0.1% judge: (blank)"])
    expect(page.locator("#gallery .hint")).to_contain_text('"(blank)" means')
    expect(pigs.locator(".bad")).to_have_text(["43.6% judge: seven, but under 50%"])
    expect(page.get_by_text("but under")).to_have_count(1)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Four 1024² images with a photograph's spectrum."""
    return write_noise_images(4, tmp_path_factory.mktemp("photographs"), np.random.default_rng(0))


def compute_contrast_ratios(page, selector):
    """Return the WCAG contrast ratio of each element's text with the nearest opaque background."""
    colors = page.locator(selector).evaluate_all(
        """elements => {
            const getBackground = (element) => {
                const color = getComputedStyle(element).backgroundColor;
                return color.startsWith("rgba") ? getBackground(element.parentElement) : color;
            };
            const pairs = elements.map((element) => `${getComputedStyle(element).color} ${getBackground(element)}`);
            return [...new Set(pairs)];
        }"""
    )
    srgb = np.array([re.findall(r"\d+", pair) for pair in colors], float).reshape(-1, 2, 3) / 255
    luminances = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]
    return (luminances[:, 0] + 0.05) / (luminances[:, 1] + 0.05)  # Above 1 for light text on a dark background.


@pytest.mark.slow
def test_photographs_are_navigable_on_a_dark_phone(make_run, open_page, photographs):
    write_run_report(make_run("run", PROMPTS, [[[0.1, 0.9, 0.9]] * 4], images=[photographs]))
    page = open_page("run/report.html")
    page.emulate_media(color_scheme="dark")
    for _ in range(2):  # The second time, the URL doesn't change.
        get_table_link(page, "count").press("Enter")
        expect(page.locator("#count")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("#reset-filters")).to_be_focused()
    page.keyboard.press("Tab")
    expect(page.locator("figure button").first).to_be_focused()
    page.keyboard.press("Enter")
    assert compute_contrast_ratios(page, "#gallery :is(h3, p, th, td, span, label, #text, select, button)").min() > 4.5

    for name, index in [("Next", 1), ("Previous", 0), ("Previous", 3)]:
        button = page.get_by_role("button", name=name)
        expect(button).to_be_in_viewport(ratio=1)
        assert button.bounding_box()["height"] >= 44
        button.click()
        expect(page.locator("dialog h3")).to_have_text(PROMPTS[index].text)
    expect(page.locator("#slide-number")).to_have_text("4 of 4")
    expect(page.locator("dialog img")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.slow
def test_pdf_has_whole_cards_and_a_truncation_note(make_run, open_page, photographs):
    require_resource(shutil.which("pdftotext"), "pdftotext")
    prompts = generate_prompts(52)
    write_run_report(make_run("run", prompts, images=[photographs * 13]))
    page = open_page("run/report.html")
    page.pdf(path="report.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", "-raw", "report.pdf", "-"], text=True)
    assert "The first 48 of 52 prompts are shown." in text
    card_count = 0
    for page_text in text.split("\f"):
        if numbers := re.findall(r"#(\d+) ·", page_text):
            card_count += len(numbers)
            score_count = len(re.findall(r"\d\.\d%", page_text))
            assert score_count == sum(len(prompts[int(number)].atoms) for number in numbers)
    image_rows = subprocess.check_output(["pdfimages", "-list", "report.pdf"], text=True)
    assert card_count == 48 == len(re.findall(r"image +512 +512", image_rows))

    page.locator("#more").dispatch_event("click")
    expect(page.locator("#truncation")).to_be_hidden()


@pytest.mark.slow
def test_lightbox_loads_the_preview(make_judged_run, open_page):
    run = make_judged_run()
    page = open_page(run.folder / "report.html")
    page.locator("figure button").first.click()
    expect(page.locator("dialog img")).to_have_attribute("src", f"previews/{run.previews[0][2].name}")


@pytest.mark.slow
def test_modified_supplied_images_are_not_shown(make_judged_run, open_page, run_cli):
    run = make_judged_run(with_previews=False)
    assert run_cli(report, "run")[0] == 0
    assert identify_image(open_page("run/report.html").locator("article img").first) == 2
    tiny.make_image(15).save(run.images[0][2])
    assert run_cli(report, "run")[0] == 2  # The page has the only copy of the image that was scored.
    Path("run/report.html").unlink()
    assert run_cli(report, "run")[0] == 0
    page = open_page("run/report.html")
    expect(page.locator("article")).to_have_count(4)
    expect(page.locator("article img")).to_have_count(0)


def test_thumbnails_fit_the_budget_and_are_cached(tmp_path, monkeypatch):
    paths = [tmp_path / f"{number}.png" for number in range(5)]
    for number, path in enumerate(paths):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (300, 400, 3), np.uint8)).save(path)
    monkeypatch.setattr(gallery, "THUMBNAIL_BUDGET_BYTES", 20_000)
    urls, indices = gallery.create_thumbnails([*paths, tmp_path / "absent.png"], tmp_path)
    assert 10_000 < sum(len(b64decode(url.split(",")[1])) for url in urls) <= 20_000 and list(indices) == paths
    with monkeypatch.context() as patch:
        patch.delattr(gallery, "load_image")
        assert gallery.create_thumbnails(paths, tmp_path) == (urls, indices)
    paths[0].write_text("No longer an image.")
    assert gallery.create_thumbnails(paths, tmp_path)[0] == [None, *urls[1:]]


@pytest.mark.slow
def test_comparison_shows_the_changed_seed_and_question(make_judged_run, open_page, run_cli):
    scores = np.array(SCORES)
    scores[1, 3, 1] = 0.1  # In seed 1, the pigs are no longer red.
    scores[0, 1, 2] = 0.85
    scores[0, 2, 0] = 0.9
    make_judged_run("old")
    make_judged_run("new", scores.tolist(), offset=8)
    status, out, _ = run_cli(compare, "old", "new", "--moved", 1, "--out", "both")
    summary_line = "Of 4 prompts, 2 got worse in GM (1 by over 10 points) and 1 got better (1 by over 10)."
    assert status == 0 and summary_line in out and re.search(r" 1 +Are the pigs red\? \(Yes\) 90.0 → 10.0", out)

    page = open_page(isolate_page("both"))
    expect(page.get_by_text(summary_line)).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    expect_prompts(page, 3, 1, 2)
    page.select_option("#change", "worse")
    page.reload()
    expect_prompts(page, 3, 1)
    expect(page.locator(".highlighted .question")).to_have_text(
        ["Are the pigs red?", "Are there any giraffes in the image?"]
    )
    assert list(map(identify_image, page.locator("article img").all())) == [7, 15, 1, 9]
    expect(page.locator("figcaption").nth(1)).to_contain_text("new, seed 1")


@pytest.mark.slow
def test_comparison_lists_every_changed_prompt(make_run, open_page, run_cli):
    prompts = generate_prompts(120)
    before = tiny.make_scores(prompts)
    after = [
        [score / 10 if atom.answer == "one" else score for atom, score in zip(prompt.atoms, scores, strict=True)]
        for prompt, scores in zip(prompts, before, strict=True)
    ]
    worse = sum(old != new for old, new in zip(before, after, strict=True))
    for name, scores in {"old": before, "same": before, "new": after}.items():
        make_run(name, prompts, [scores])
    status, out, _ = run_cli(compare, "old", "same", "new", "--out", "both")
    assert status == 0 and out.index("Worse: the count one") < out.index("Soft-TIFA GM")

    page = open_page("both/report.html")
    expect(page.locator("#count")).to_contain_text("0 of 120 prompts")
    for name, count in {"new": worse, "same": 0}.items():
        page.get_by_role("link", name=f"See the prompts that changed in {name}").click()
        expect(page.locator("#count")).to_have_text(re.compile(f"^{count} of 120 .* from old to {name}"))
    assert page.locator("a[href='#gallery']").count() == 0
    page.get_by_role("link", name="count", exact=True).last.click()
    expect(page.locator("#count")).to_have_text(re.compile(f"^{worse} of 120 .* questions, from old to new"))
    page.get_by_role("button", name="Reset filters").click()
    expect(page.locator("#run")).to_have_value("new")
    page.get_by_text("The significant changes").click()
    page.get_by_role("link", name="one", exact=True).click()
    expect(page.locator("#count")).to_contain_text(f"{worse} worse and 0 better")
    assert worse > 48
    page.locator("#more").dispatch_event("click")
    expect(page.locator("article")).to_have_count(worse)


@pytest.mark.slow
def test_question_filter_compares_that_question(make_judged_run, open_page, run_cli):
    scores = np.array(SCORES)
    scores[:, 3] = [0.7, 1.0, 1.0], [0.6, 1.0, 1.0]  # The pigs' GM rises in seed 0, and their count falls in seed 1.
    scores[0, 2] = 0.08, 0.1, 0.1  # The cows' GM falls by far more than their count.
    scores[:, 1] = 0.9, 0.8, 0.9  # The giraffes' GM is unchanged.
    make_judged_run("old")
    make_judged_run("new", scores.tolist(), offset=8)
    assert run_cli(compare, "old", "new", "--out", "both")[0] == 0
    page = open_page("both/report.html")
    expect_prompts(page, 2, 3)
    assert identify_image(page.locator("article img").last) == 11

    page.select_option("#change", "worse")
    page.select_option("#topic", "count:seven")
    expect_prompts(page, 3, 2)
    expect(page.locator(".subtitle").first).to_contain_text("Worse: this question 70.0 → 65.0")
    assert list(map(identify_image, page.locator("article img").all())) == [7, 15, 2, 10]
    page.select_option("#topic", "attribute:checkered")
    expect_prompts(page, 1)
    page.select_option("#change", "better")
    expect(page.locator("#count")).to_contain_text("0 of 4 prompts")


def test_different_seeds_pair_by_largest_difference(make_run):
    base = make_run("base", PROMPTS, SCORES[:1])
    run = make_run("run", PROMPTS, SCORES)
    worse, better = find_prompt_changes(base, run, "gm")
    assert (worse.prompt_index, worse.seed_indices, worse.atom_index) == (0, (0, 1), 1)
    assert (better.prompt_index, better.seed_indices, better.atom_index) == (2, (0, 1), 0)
