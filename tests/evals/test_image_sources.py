"""--images, evals.fid and aurora.prepare agree on which images a source holds."""

import json
import shutil
import tarfile
from io import BytesIO
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from aurora.common.errors import InputError
from aurora.common.image_io.entries import Columns
from aurora.common.image_io.formats import decode_image
from aurora.data.images import find_training_images
from evals import fid, geneval2
from evals.records.reading import read_run
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.images.matching import find_images
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

SUBSET = PromptSubset(generate_prompts(4))
TEXTS = [prompt.text for prompt in SUBSET.prompts]
WIDTHS = [16, 17, 18, 19]  # Each prompt's image is identified by its width.
UNRELATED_WIDTH = 99


pytestmark = pytest.mark.usefixtures("isolated_image_cache")


def encode_image(width):
    buffer = BytesIO()
    Image.new("RGB", (width, 16)).save(buffer, "JPEG")
    return buffer.getvalue()


def write_file(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def write_captioned_images(directory):
    for row, text in enumerate(TEXTS):
        write_file(f"{directory}/{row}.jpg", encode_image(WIDTHS[row]))
        write_file(f"{directory}/{row}.txt", text)


def write_parquet(directory):
    Path(directory).mkdir(exist_ok=True)
    pd.DataFrame({"image": map(encode_image, WIDTHS), "prompt": TEXTS}).to_parquet(f"{directory}/train.parquet")


def assert_readers_agree(source):
    [evaluated] = find_images(Path(source), SUBSET)
    assert [decode_image(path).width for path in evaluated] == WIDTHS
    assert [decode_image(path).width for path in fid.list_images(Path(source))] == WIDTHS
    prepared = [
        (decode_image(each.image).width, each.captions)
        for each in find_training_images(source, Columns(), None, "train")
    ]
    assert prepared == [(width, [text]) for width, text in zip(WIDTHS, TEXTS, strict=True)]


@pytest.mark.parametrize("sheet_name", ["grid.png", "overview.png"])
def test_geneval_contact_sheets_are_excluded(sheet_name, caplog):
    for row, text in enumerate(TEXTS):
        write_file(f"set/{row:05}/samples/0000.jpg", encode_image(WIDTHS[row]))
        write_file(f"set/{row:05}/{sheet_name}", encode_image(UNRELATED_WIDTH))
        write_file(f"set/{row:05}/metadata.jsonl", json.dumps({"prompt": text}))
    assert_readers_agree("set")
    assert sheet_name in caplog.text
    assert_readers_agree(shutil.make_archive("more/set", "tar", "set"))
    assert_readers_agree("more")


def test_captioned_image_named_grid_is_included():
    write_captioned_images("set")
    for suffix in ("jpg", "txt"):
        Path(f"set/3.{suffix}").rename(f"set/grid.{suffix}")
    assert_readers_agree("set")


def test_unlisted_image_is_excluded():
    for row, width in enumerate([*WIDTHS, UNRELATED_WIDTH]):
        write_file(f"set/{'abcde'[row]}.jpg", encode_image(width))
    pd.DataFrame({"file_name": [f"{name}.jpg" for name in "abcd"], "text": TEXTS}).to_csv("set/metadata.csv")
    assert_readers_agree("set")
    assert_readers_agree("set/metadata.csv")


@pytest.mark.parametrize("table", ["id,label\n0,cat\n1,dog", "file_name\n0.jpg\n1.jpg\n2.jpg\n3.jpg\n4.jpg"])
def test_fid_needs_no_usable_metadata(table):
    write_captioned_images("set")
    write_file("set/metadata.csv", table)
    assert len(fid.list_images(Path("set"))) == 4


@pytest.mark.parametrize("output_format", ["files", "webdataset", "parquet"])
def test_img2dataset_output_is_read(output_format):
    Path("set").mkdir()
    for shard, rows in enumerate([(0, 1), (2, 3)]):
        stem = f"{'set' if output_format == 'files' else 'unpacked'}/{shard:05}"
        records = [{"caption": "lost", "url": "https://a.invalid/x.jpg", "key": "x", "status": "failed_to_download"}]
        for row in rows:
            records.append({"caption": TEXTS[row], "url": "https://a.invalid/y.jpg", "key": f"{row:09}"})
            records[-1]["status"] = "success"
            write_file(f"{stem}/{row:09}.jpg", encode_image(WIDTHS[row]))
            write_file(f"{stem}/{row:09}.txt", TEXTS[row])
            write_file(f"{stem}/{row:09}.json", json.dumps(records[-1]))
        table = pd.DataFrame(records)
        if output_format == "webdataset":
            shutil.make_archive(f"set/{shard:05}", "tar", stem)
        if output_format == "parquet":
            table = table.assign(jpg=[None, *(encode_image(WIDTHS[row]) for row in rows)], txt=table.caption)
        table.to_parquet(f"set/{shard:05}.parquet")
        write_file(f"set/{shard:05}_stats.json", '{"count": 3}')
    assert_readers_agree("set")


@pytest.mark.parametrize(("name", "compression"), [("a.txz", "xz"), ("a.tar.zst", "zst"), ("a", "gz"), ("a.zip", "")])
def test_tar_is_recognized_by_content(name, compression):
    if compression not in ("", *tarfile.TarFile.OPEN_METH):
        pytest.skip("Zstandard needs Python 3.14")
    write_captioned_images("set")
    with tarfile.open(name, f"w:{compression}") as archive:
        archive.add("set")
    assert_readers_agree(name)


def test_nested_containers_are_read():
    write_parquet("data")
    assert_readers_agree(shutil.make_archive("parquet", "zip", "data"))
    write_captioned_images("set")
    shutil.make_archive("inner/set", "gztar", "set")
    assert_readers_agree(shutil.make_archive("outer", "zip", "inner"))


def test_unknown_archive_format_is_reported():
    write_file("images.7z", b"7z\xbc\xaf\x27\x1c")
    with pytest.raises(InputError, match="archive of another format"):
        find_images(Path("images.7z"), SUBSET)


@pytest.mark.parametrize("source", ["set.zip", "data/train.parquet"])
def test_incomplete_cache_entry_is_unpacked_again(source):
    write_captioned_images("set")
    shutil.make_archive("set", "zip", "set")
    write_parquet("data")
    find_images(Path(source), SUBSET)[0][1].unlink()
    assert_readers_agree(source)


def test_illustrations_never_replace_a_packed_set():
    write_parquet("set")
    write_file("set/teaser.png", encode_image(UNRELATED_WIDTH))
    assert_readers_agree("set")
    write_file("set/logo.png", encode_image(UNRELATED_WIDTH))
    with pytest.raises(InputError, match="2 loose images, and more in archives or data files"):
        fid.list_images(Path("set"))


def test_backup_archive_is_ignored():
    write_captioned_images("set")
    shutil.move(shutil.make_archive("backup", "zip", "set"), "set")
    assert_readers_agree("set")


@pytest.mark.slow
@pytest.mark.real_plots("skills")
def test_run_directory_lists_scored_images_without_refusals(run_cli, tiny_judge, prompt_file):
    Path("set").mkdir()
    rows = [0, 1, 3, 4, 6, 7]
    for row in rows:
        tiny.make_image(row).save(f"set/{row}.png")
    flags = ["--judge", tiny_judge, "--benchmark-data", prompt_file, "--allow-refusals", "--trust-order"]
    assert run_cli(geneval2, *flags, "--images", "set", "--out", "set/run")[0] == 0
    run = read_run(Path("set/run"))
    assert run.record.refused == 2
    assert [row for row, scores in enumerate(run.scores[0]) if not any(scores)] == [2, 5]
    assert list(Path("set/run/plots").glob("*.png"))

    expected = [Path(f"set/{row}.png").absolute() for row in rows]
    assert fid.list_images(Path("set/run")) == fid.list_images(Path("set").absolute()) == expected
    prompts = load_prompts(prompt_file)
    captions = [each.captions for each in find_training_images("set/run", Columns(), None, "train")]
    assert captions == [[prompts[row].text] for row in rows]
    assert find_images(Path("set/run"), PromptSubset(prompts)) == run.images


def test_moved_run_directory_lists_only_mapped_images():
    write_file("run/.geneval2", "run")
    write_file("run/plots/skills.png", encode_image(UNRELATED_WIDTH))
    for key, widths in {"a" * 12: WIDTHS, "b" * 12: [UNRELATED_WIDTH] * 4}.items():
        for row, width in enumerate(widths):
            write_file(f"run/images/{key}/{row}-seed0.png", encode_image(width))
    with pytest.raises(InputError, match="unfinished run"):
        fid.list_images(Path("run"))
    image_map = {text: f"/old/images/{'a' * 12}/{row}-seed0.png" for row, text in enumerate(TEXTS)}
    write_file("run/image_paths.json", json.dumps(image_map))
    assert_readers_agree("run")


def test_embedded_prompt_is_the_fallback_caption():
    Path("set").mkdir()
    for row, text in enumerate(TEXTS):
        Image.new("RGB", (WIDTHS[row], 16)).save(f"set/{row}.jpg", comment=f"{text}\nSteps: 20, Seed: 1")
    assert_readers_agree("set")
