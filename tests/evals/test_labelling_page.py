"""Browser tests of the audit's labelling page, in Chromium on file://."""

import csv
import json
import re
from base64 import b64decode
from dataclasses import replace
from io import BytesIO

import pytest
from PIL import Image

from aurora.common.errors import InputError
from aurora.common.files import read_json
from evals import audit
from evals.records.writing import write_run
from evals.reports.labelling_page import PageItem, find_scored_files, render_labelling_page
from evals.sources.supplied import hash_images
from geneval2.images.inspection import inspect_images
from geneval2.prompts.schema import NUMBER_WORDS, Atom, Prompt
from tests import tiny

MARKUP = '</script><img src=x onerror="throw 1"> "é", {{ 1 }}'
NOUNS = ("cow", "pig", "kite", "drum", "vase", "sock")
PROMPTS = [
    Prompt(
        f'={NUMBER_WORDS[count]} "secret", red {noun}s',
        3,
        (
            Atom(f"How many {noun}s are there?", NUMBER_WORDS[count], "count"),
            Atom(f"Are the {noun}s red?", "Yes", "attribute"),
        ),
    )
    for count, noun in zip((1, 0, 12, 1, 7, 3), NOUNS, strict=True)
]


@pytest.fixture
def scored_run(make_run, tmp_path):
    """A run of supplied images with previews. Its judge gives every expected answer a score of 0.5."""
    paths = [tmp_path / f"{noun}.png" for noun in NOUNS]
    for index, path in enumerate(paths):
        tiny.make_image(index).save(path)
    source = {"kind": "images", "sha256": hash_images([paths])}
    run = make_run("run", PROMPTS, [[[0.5, 0.5]] * len(PROMPTS)], source, images=[paths])
    directory = run.folder / "previews"
    run = replace(run, previews=[[directory / each.preview_name for each in inspect_images(paths, directory)]])
    write_run(run)
    return run


@pytest.fixture
def write_page(tmp_path):
    """A function that writes a page with one question of each given kind. They all have the same image."""
    tiny.make_image(0).save(image := tmp_path / "image.png")

    def write_questions(*kinds, draw_id="draw", question="Question?"):
        items = [PageItem(image, question, kind, [str(index), question]) for index, kind in enumerate(kinds)]
        path = tmp_path / f"{draw_id}.html"
        path.write_text(render_labelling_page(items, ["item", "question", "label"], draw_id), encoding="utf-8")
        return path

    return write_questions


def wait_until_unlocked(page):
    page.wait_for_function("!document.querySelector('main').matches('.locked, [hidden]')")


def type_answer(page, keys):
    wait_until_unlocked(page)
    page.keyboard.type(keys)


def save_csv(page, path):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save CSV").click()
    assert download.value.suggested_filename == "labels.csv"
    download.value.save_as(path)
    return path


def read_column(path, column):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row[column] for row in csv.DictReader(file)]


def get_answered_count(page):
    return page.get_by_role("progressbar").evaluate("element => element.value")


def decode_data_url(url):
    return Image.open(BytesIO(b64decode(url.partition(",")[2])))


@pytest.mark.slow
def test_keyboard_labels_survive_reload_and_feed_the_command(scored_run, open_page, tmp_path):
    directory = tmp_path / "audit"
    audit.main(audit.Options(runs=(scored_run.folder,), sample=12, out=directory))
    page = open_page(directory / "label.html")
    assert save_csv(page, tmp_path / "empty.csv").read_bytes() == (directory / "labels.csv").read_bytes()

    atoms = {atom.question: (index, atom) for index, prompt in enumerate(PROMPTS) for atom in prompt.atoms}
    for answered_count in range(12):
        if answered_count == 6:
            page.reload()
            assert get_answered_count(page) == 6
        index, atom = atoms[page.inner_text("#question")]
        assert decode_data_url(page.get_attribute("#image", "src")).tobytes() == tiny.make_image(index).tobytes()
        assert "secret" not in page.title() + page.locator("body").aria_snapshot()
        # Every count holds. The color holds for the first 2 prompts.
        type_answer(page, ("y" if index < 2 else "n") if atom.is_yes_or_no else f"{atom.count}\n")
    assert page.get_by_role("heading", name="All questions are answered").is_visible()

    audit.main(audit.Options(runs=(scored_run.folder,), labels=save_csv(page, tmp_path / "saved.csv"), out=directory))
    result = read_json(directory / "audit.json")
    assert result["counts"] == {"labelled": 12, "skipped": 0, "unlabelled": 0}
    assert result["am"]["value"] == pytest.approx(100 * 8 / 12)


@pytest.mark.slow
def test_saved_labels_are_unambiguous_text(write_page, open_page, tmp_path):
    kinds = ("count", "count", "count", "letter", "text", "text", "yes_no", "yes_no")
    page = open_page(write_page(*kinds, question=MARKUP))
    assert page.inner_text("#question") == MARKUP
    wait_until_unlocked(page)
    page.get_by_role("button", name="0", exact=True).click()
    # Empty answers are rejected, and digits typed after zooming replace the earlier ones.
    for keys in ("\n1\n", "2z25\n", "u\n", " \n1\n", '=SUM(1,"u?")\n', "?"):
        type_answer(page, keys)
    path = save_csv(page, tmp_path / "saved.csv")
    expected = ["zero", "one", "25", "U", "answer: 1", 'answer: =SUM(1,"u?")', "can't tell", ""]
    assert read_column(path, "label") == expected
    assert read_column(path, "question") == [MARKUP] * len(kinds)


@pytest.mark.slow
def test_held_key_and_double_tap_label_one_question(write_page, open_page):
    page = open_page(write_page("yes_no", "yes_no", "yes_no"))
    wait_until_unlocked(page)
    page.keyboard.down("y")
    wait_until_unlocked(page)
    page.keyboard.down("y")  # Without a release, this is an auto-repeat event.
    assert get_answered_count(page) == 1
    page.get_by_role("button", name="No", exact=True).evaluate(
        "button => new Promise(resolve => { button.click(); setTimeout(() => resolve(button.click()), 200) })"
    )
    assert get_answered_count(page) == 2
    wait_until_unlocked(page)
    page.get_by_role("button", name="Can't tell").dblclick()  # The second click must not reach Undo.
    assert get_answered_count(page) == 3


@pytest.mark.slow
def test_undo_works_from_the_end_and_from_a_text_field(write_page, open_page, tmp_path):
    page = open_page(write_page("yes_no", "text"))
    type_answer(page, "y")
    type_answer(page, "red\n")
    for key in ("u", "Escape", "u"):
        page.keyboard.press(key)
    type_answer(page, "n")
    assert read_column(save_csv(page, tmp_path / "saved.csv"), "label") == ["no", ""]


@pytest.mark.slow
def test_draws_have_separate_storage(write_page, open_page):
    first, second = (write_page("yes_no", "yes_no", draw_id=draw_id) for draw_id in ("first", "second"))
    type_answer(open_page(first), "y")
    assert get_answered_count(open_page(second)) == 0
    assert get_answered_count(open_page(first)) == 1


@pytest.mark.slow
def test_blocked_storage_is_reported_and_labels_still_save(write_page, open_page, tmp_path):
    page = open_page(write_page("yes_no"))
    assert not page.get_by_role("alert").is_visible()
    page.add_init_script("Object.defineProperty(window, 'localStorage', { get() { throw new DOMException() } })")
    page.reload()
    assert "storage is unavailable" in page.get_by_role("alert").inner_text()
    type_answer(page, "y")
    assert read_column(save_csv(page, tmp_path / "saved.csv"), "label") == ["yes"]


@pytest.mark.slow
def test_controls_fit_a_phone_without_scrolling(write_page, open_page):
    page = open_page(write_page("count", question="How many elephants are standing behind the bicycle in the image?"))
    for width, height in ((390, 664), (320, 568), (740, 340)):
        page.set_viewport_size({"width": width, "height": height})
        boxes = page.locator(":is(button, input):visible").evaluate_all(
            "all => all.map(e => e.getBoundingClientRect())"
        )
        assert min(min(box["width"], box["height"]) for box in boxes) >= 44
        assert max(box["right"] for box in boxes) <= width
        assert max(box["bottom"] for box in boxes) <= height


def test_equal_images_are_embedded_once_at_1024_pixels(tmp_path):
    paths = [tmp_path / "first.jpg", tmp_path / "copy.jpg"]
    for path in paths:
        tiny.make_image(0, (1280, 80)).save(path)
    html = render_labelling_page([PageItem(path, "Question?", "count", []) for path in paths], ["label"], "draw")
    urls = json.loads(re.search('application/json">(.*?)</script>', html)[1])["imageUrls"]
    assert [decode_data_url(url).size for url in urls] == [(1024, 64)]


def test_changed_image_falls_back_to_its_preview(scored_run, caplog):
    tiny.make_image(99).save(scored_run.images[0][1])
    assert find_scored_files(scored_run, [(0, 0), (0, 1)]) == [scored_run.images[0][0], scored_run.previews[0][1]]
    assert "For 1 of 2 questions" in caplog.text


@pytest.mark.parametrize("has_preview_map", [True, False])
def test_changed_image_without_a_preview_is_rejected(scored_run, has_preview_map):
    tiny.make_image(99).save(scored_run.images[0][1])
    scored_run.previews[0][1].unlink()
    with pytest.raises(InputError, match="changed after scoring"):
        find_scored_files(scored_run if has_preview_map else replace(scored_run, previews=None), [(0, 1)])
