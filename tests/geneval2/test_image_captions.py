"""Caption files, tables and prompt lists override or contradict the numbers in file names."""

import csv
import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aurora.common.errors import InputError
from tests.geneval2.image_sets import (
    CAPTION_FILES,
    PROMPTS,
    REVERSED_CAPTIONS,
    SOURCE,
    TEXTS,
    get_expected_levels,
    read_gray_levels,
    write_files,
    write_image,
    write_set,
)

pytestmark = pytest.mark.usefixtures("isolated_image_cache")


def save_table(path, rows, separator=",", encoding="utf-8", end="\n", title=""):
    with path.open("w", encoding=encoding, newline="") as file:
        file.write(title.replace("\n", end))
        csv.writer(file, delimiter=separator, lineterminator=end).writerows(rows)


@given(
    st.permutations(range(6)),
    st.sampled_from(["metadata.csv", "Metadata.TSV", "prompts.csv"]),
    st.sampled_from([("file_name", "text"), ("File Name", "PROMPT"), ("image_path", "caption"), ("out", "asked")]),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "My images\n\n", "Model, v2; final\nDate,2026\n", "sep=;\n"]),
    st.sampled_from([str, str.upper]),
)
def test_table_in_any_format_overrides_numbers(order, name, header, separator, encoding, end, title, case):
    title = "" if header[0] == "out" else title  # Under unknown names, a header can't be distinguished from a title.
    with TemporaryDirectory() as directory:
        rows = [
            (write_image(Path(directory, f"{n}.png"), index).name, case(TEXTS[index])) for n, index in enumerate(order)
        ]
        save_table(Path(directory, name), [header, *rows], separator, encoding, end, title)
        assert read_gray_levels(directory) == read_gray_levels(Path(directory, name)) == get_expected_levels()


@pytest.mark.parametrize("kind", CAPTION_FILES)
def test_captions_override_numbers_and_a_pattern(kind):
    write_set("{back}.png")
    write_files(CAPTION_FILES[kind])
    assert (
        read_gray_levels() == read_gray_levels(shutil.make_archive("set", "zip", ".", "set")) == get_expected_levels()
    )
    with pytest.raises(InputError, match="disagrees with the captions, metadata or file names in set"):
        read_gray_levels(pattern="{index}.png")


CSV_LINES = [f'{name},"{text}"' for name, text in REVERSED_CAPTIONS.items()]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"prompts.txt": "\n".join(TEXTS[::-1])}, "a different order"),
        ({"prompts.csv": "id,prompt\n" + "\n".join(CSV_LINES).replace(".png", "")}, "a different order"),
        ({"list.txt": "\n".join(CSV_LINES)}, "a different order"),
        ({"log.csv": "\n".join(CSV_LINES)}, "no header"),
        ({"log.csv": "file,prompt\n" + "\n".join(CSV_LINES).replace(".png", ".jpg")}, "not in set"),
        ({"log.csv": "\n".join(["file,prompt,é", *CSV_LINES]).encode("cp1252")}, "UTF-8"),
        ({"metadata.csv": "file_name,text\n0.png,\n1.png,"}, "'text' .* holds none"),
        ({"metadata.csv": "file_name,prompt_id\n0.png,5\n1.png,4"}, "'prompt_id' .* holds none"),
        ({"prompts.xlsx": ""}, "spreadsheets"),
        ({"metadata.csv": "\n".join(["file_name,text", *CSV_LINES[1:]])}, "no image for"),
        ({"0.txt": TEXTS[3]}, "no image for"),
        ({"0.txt": "A rewritten prompt"}, "not prompts"),
        ({"0.txt": "café".encode("cp1252")}, "0.txt.*UTF-8"),
        ({"0.json": "[" * 100_000}, "0.json is not valid JSON"),
        (CAPTION_FILES["map"] | {"0.txt": TEXTS[0]}, "given 2 times"),
    ],
)
def test_invalid_metadata_blocks_number_matching(files, message):
    write_set("{back}.png")
    write_files(files)
    with pytest.raises(InputError, match=message):
        read_gray_levels()


@pytest.mark.parametrize("name", ["seed0/list.txt", "inputs/prompts.txt"])
def test_prompt_list_in_a_subdirectory_is_checked(name):
    write_set("seed{s}/{i}.png", 2)
    write_files({name: "\n".join(TEXTS), "logs/done.txt": "\n".join(TEXTS[::-1])})
    assert read_gray_levels() == get_expected_levels(2)
    write_set("seed{s}/{back}.png", 2)
    write_files({name: "\n".join(TEXTS[::-1])})
    with pytest.raises(InputError, match="a different order"):
        read_gray_levels()


@pytest.mark.parametrize(
    ("image", "caption", "content"),
    [
        ("images/N.png", "captions/N.txt", "TEXT"),
        ("N_{s}.png", "N.txt", "TEXT"),
        ("N.png", "N_prompt.txt", "TEXT"),
        ("N.png", "N.json", '{"settings": {"prompt": "TEXT"}}'),
    ],
)
def test_renumbered_caption_files_block_number_matching(image, caption, content):
    def write_numbered(field, numbers):
        shutil.rmtree(SOURCE, ignore_errors=True)
        write_set(image.replace("N", field))
        for number, text in zip(numbers, TEXTS, strict=True):
            write_files({caption.replace("N", str(number)): content.replace("TEXT", text)})

    write_numbered("{one}", range(1, 7))
    assert read_gray_levels() == get_expected_levels()
    write_numbered("{back}", range(5, -1, -1))
    with pytest.raises(InputError, match="another number in the prompt file"):
        read_gray_levels()


def test_consistent_or_unrelated_files_are_accepted():
    write_set("{i}.png")
    write_files(
        {
            "prompts.jsonl": "\n".join(json.dumps(prompt.to_record()) for prompt in PROMPTS),
            "metadata.json": '{"steps": 50}',
            "metadata.csv": "file_name,seed\n" + "".join(f"{index}.png,7\n" for index in range(6)),
            "worst.csv": f'image,prompt\n2.png,"{TEXTS[2]}"',
            "1.json": '{"seed": 7}',
            "2.json": "[1, 2]",
            "backup.tar": "",
        }
    )
    assert read_gray_levels() == get_expected_levels()
