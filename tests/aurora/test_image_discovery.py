"""Which images and captions aurora.prepare finds in common layouts of directories and tables."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora.common.errors import InputError
from aurora.common.image_io.entries import Columns, parse_captions
from aurora.common.image_io.file_discovery import list_files
from aurora.common.tables import read_table
from aurora.data.dataset import open_dataset
from aurora.data.encoding import _crop_images, validate_images
from aurora.data.images import find_training_images
from aurora.data.shards import write_shard
from tests import tiny


def write_files(files):
    """Write each file. For a value of None, write a PNG image, whatever the suffix."""
    for name, content in files.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            tiny.make_image(0).save(path, "PNG")
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())


def read_captions(source="set", split="train", skip_bad=False):
    return [texts for _, texts in _crop_images(find_training_images(source, Columns(), None, split), 8, skip_bad)]


IMAGES = {"set/img/a.png": None, "set/img/b.png": None}


@pytest.mark.parametrize(
    "files",
    [
        {"set/metadata.csv": "file_name;text\nimg/a.png;a cat\nimg/b.png;a dog, asleep"},
        {"set/metadata.csv": 'My set\n\nFile Name,Caption,\nimg\\a.png,a cat,\nimg\\b.png,"a dog, asleep",'},
        {"set/metadata.tsv": "file_name\ttext\nD:\\old\\img\\a.png\ta cat\nD:\\old\\img\\b.png\ta dog, asleep"},
        {"set/captions.json": '{"img/a.png": "a cat", "img/b.png": {"caption": "a dog, asleep"}}'},
        {"set/data.json": '{"file_name": ["img/a.png", "img/b.png"], "text": ["a cat", "a dog, asleep"]}'},
        {"set/img/a.caption": "a cat", "set/img/b.png.txt": "a dog, asleep", "set/backup.tar": ""},
        {"set/img/a.json": '{"caption": "a cat", "id": "x"}', "set/img/b.txt": "a dog, asleep"},
    ],
)
def test_captions_are_found_in_a_directory_and_its_zip(files, tmp_path, isolated_image_cache):
    write_files(IMAGES | files)
    assert read_captions() == read_captions(shutil.make_archive("set", "zip", "set")) == [["a cat"], ["a dog, asleep"]]


def test_every_image_is_read_or_logged(caplog):
    write_files({"set/a.jfif": None, "set/b.HEIC": None, "set/c": None, "store/d.png": None, "set/e.heic": b"ftypheic"})
    write_files(
        {f"{name}.txt": name for name in ("set/a", "set/b", "set/c", "store/d", "set/e")} | {"set/backup.tar": ""}
    )
    Path("set/linked").symlink_to("../store")
    Path("set/loop").symlink_to(".")
    Path("set/unmounted").symlink_to("../absent")
    assert read_captions(skip_bad=True) == [["set/a"], ["set/b"], ["set/c"], ["store/d"]]
    log_text = caplog.text
    assert all(name in log_text for name in ("e.heic", "backup.tar", "set/loop", "set/unmounted"))


def test_images_missing_from_the_table_are_logged(caplog):
    write_files(IMAGES | {"set/metadata.csv": "file_name,text\nimg/a.png,a cat"})
    assert read_captions() == [["a cat"]]
    assert "b.png" in caplog.text


def test_missing_captions_error_explains_the_layout():
    write_files(IMAGES | {"set/img/a.tags": "a cat"})
    with pytest.raises(InputError, match=r"None of the 2 images.*\.txt"):
        read_captions()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"set/img/a.txt": "a cat", "set/img/b.txt": "café".encode("cp1252")}, "b.txt.*UTF-8"),
        ({"set/metadata.csv": f"file_name,text\nimg/a.png,a cat\nimg/b.png,{'[' * 9000}{']' * 9000}"}, "too deeply"),
        ({"set/metadata.csv": "file_name,text\nimg/a.png,a cat\n,a dog"}, "line 3 has no image"),
    ],
)
def test_bad_entry_is_reported_and_can_be_skipped(files, message):
    write_files(IMAGES | files)
    with pytest.raises(InputError, match=message):
        validate_images(find_training_images("set", Columns(), None, "train"))
    assert read_captions(skip_bad=True) == [["a cat"]]


@pytest.mark.parametrize(("depth", "message"), [(9000, "nested too deeply"), (10**6, "not valid JSON")])
def test_deeply_nested_json_lines_are_rejected(depth, message):
    write_files(IMAGES | {"set/metadata.jsonl": f'{{"file_name": "img/a.png", "text": {"[" * depth}{"]" * depth}}}'})
    with pytest.raises(InputError, match=message):
        read_captions()


@pytest.mark.parametrize(
    "files",
    [
        {"set/train/a.png": None, "set/train/a.txt": "seen", "set/Test/b.png": None, "set/Test/b.txt": "unseen"},
        {f"set/my_{split}/a.png": None for split in ("train", "test")}
        | {"set/my_train/metadata.csv": "file_name,text\na.png,seen"}
        | {"set/my_test/metadata.csv": "file_name,text\na.png,unseen"},
        IMAGES | {"set/metadata.csv": "file_name,text,split\nimg/a.png,seen,train\nimg/b.png,unseen,test"},
        IMAGES | {"set/train.csv": "file,text\nimg/a.png,seen", "set/test.csv": "file,text\nimg/b.png,unseen"},
    ],
)
def test_split_selects_the_images(files):
    write_files(files)
    assert (read_captions(), read_captions(split="test")) == ([["seen"]], [["unseen"]])
    with pytest.raises(InputError, match="no split 'validation'"):
        read_captions(split="validation")


def test_compressed_table_is_read_through_datasets():
    write_files(IMAGES)
    pd.DataFrame({"file_name": ["img/a.png"], "text": ["a cat"]}).to_csv("set/table.csv.gz", index=False)
    assert read_captions("set/table.csv.gz") == [["a cat"]]


def test_subject_directory_is_not_a_split():
    write_files({"set/crash_test/a.png": None, "set/crash_test/a.txt": "a dummy"})
    assert read_captions() == [["a dummy"]]


def test_webdataset_shards_are_read_through_links():
    write_files({"a/0.png": None, "a/0.json": json.dumps({"caption": "a cat"}), "b/0.png": None, "b/0.txt": "a dog"})
    shutil.make_archive("set/local", "tar", "a")
    shutil.make_archive("store/more", "tar", "b")
    Path("set/linked").symlink_to("../store")
    assert read_captions() == [["a dog"], ["a cat"]]


def test_linked_shard_directory_is_read_once():
    for name in ("set/local/a.npz", "store/b.npz"):
        write_shard(Path(name), np.zeros((1, 4, 2, 2), np.float16), [["a cat"]])
    Path("set/linked").symlink_to("../store")
    Path("set/latest").symlink_to("local")
    Path("set/up").symlink_to("..")
    assert list_files(Path("set")) == [Path("set/linked/b.npz"), Path("set/local/a.npz")]
    assert len(open_dataset("set").shards) == 2


@given(st.lists(st.text("ab '\",\\é[", min_size=1).filter(str.strip), min_size=1, max_size=3, unique=True))
def test_pandas_list_literal_is_several_captions(texts):
    for cell in (texts, np.array(texts, object)):
        pd.DataFrame({"file_name": ["a.png"], "text": [cell]}).to_csv("table.csv")
        [row] = read_table(Path("table.csv"), ["file_name"], ["text"])
        assert sorted(parse_captions(row.cells["text"])) == sorted(texts)


def test_brackets_in_a_caption_are_kept():
    assert parse_captions("[draft] a cat") == ["[draft] a cat"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,Name\na,b", "'name' twice"),
        ("Title\nname,score,\na,1,5", "line 3 doesn't fit"),
        ('name,score\na,1\n"b,2', "line 3 is not valid CSV"),
        ("\n", "is empty"),
    ],
)
def test_malformed_table_error_names_its_line(text, message):
    write_files({"table.csv": text})
    with pytest.raises(InputError, match=message):
        read_table(Path("table.csv"), ["name"], ["score"])
