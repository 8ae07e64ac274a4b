import json
import os
import unicodedata
from dataclasses import replace
from pathlib import Path

import pytest
from PIL import Image

from aurora.common.errors import InputError
from geneval2.benchmarks.geneval2 import load_prompts
from geneval2.images.loading import load_image
from geneval2.images.matching import find_images
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts
from tests import tiny

SUBSET = PromptSubset(generate_prompts(12))


def write_images(pattern, numbers):
    paths = [Path("images", pattern.format(number)).absolute() for number in numbers]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        tiny.make_image(0).save(path)
    return paths


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize(
    "pattern", ["{}.png", "{:05}.PNG", "img_idx_{:05}.jpg", "sd3.5_{}_seed0.webp", "{:05}/samples/0000.png"]
)
def test_numbered_files_match_their_prompts(pattern, start):
    paths = write_images(pattern, range(start, start + 12))
    assert find_images(Path("images"), SUBSET) == [paths]
    subset = PromptSubset(SUBSET.all_prompts, 3)
    assert find_images(Path("images"), subset) == [[paths[row] for row in subset.indices]]


@pytest.mark.parametrize("numbers", [range(1, 12), range(13), range(2, 14)])
def test_ambiguous_number_base_is_rejected(numbers):
    write_images("{}.png", numbers)
    with pytest.raises(InputError, match="0 to 11 or 1 to 12"):
        find_images(Path("images"), SUBSET)


def test_missing_and_truncated_images_are_listed_together():
    paths = write_images("{}.png", range(12))
    paths[3].unlink()
    paths[5].write_bytes(paths[5].read_bytes()[:200])
    with pytest.raises(InputError, match=f"(?s)2 of 12.*{SUBSET.prompts[3].text}.*5.png"):
        find_images(Path("images"), SUBSET)


def test_map_paths_resolve_from_either_directory_but_not_both():
    paths = write_images("{}.png", range(12))
    for prefix in ("", "images/"):
        entries = {prompt.text: prefix + path.name for prompt, path in zip(SUBSET.prompts, paths, strict=True)}
        Path("images/map.json").write_text(json.dumps(dict(reversed(entries.items()))), encoding="utf-8-sig")
        assert find_images(Path("images/map.json"), SUBSET) == [paths]
    Path("images/images").mkdir()
    tiny.make_image(1).save("images/images/0.png")
    with pytest.raises(InputError, match="could be"):
        find_images(Path("images/map.json"), SUBSET)


def test_rewritten_or_repeated_keys_are_rejected():
    text = SUBSET.prompts[4].text
    Path("map.json").write_text(json.dumps({f"A photo of {text}": "0.png"}))
    with pytest.raises(InputError, match=f"nearest prompt without an image is '{text}'"):
        find_images(Path("map.json"), SUBSET)
    Path("map.json").write_text(f'{{"{text}": "0.png", "{text}": "1.png"}}')
    with pytest.raises(InputError, match="twice"):
        find_images(Path("map.json"), SUBSET)


@pytest.mark.parametrize("mode", ["RGBA", "P", "L"])
def test_loading_matches_the_official_script(mode):
    from transformers.image_utils import load_image as load_official

    exif = Image.Exif()
    image = tiny.make_image(0, (40, 20)).convert(mode)
    exif[0x0112] = 6
    if mode == "RGBA":
        image.putalpha(0)
    image.save("a.png", exif=exif)
    assert load_image(Path("a.png")).size == (20, 40)
    assert load_image(Path("a.png")).tobytes() == load_official("a.png").tobytes()


def test_every_missing_image_is_listed():
    subset = PromptSubset(generate_prompts(60))
    write_images("{}.png", range(30))
    with pytest.raises(InputError) as error:
        find_images(Path("images"), subset)
    assert [p for p in subset.prompts if repr(p.text) in str(error.value)] == subset.prompts[30:]


def write_geneval_directories(samples):
    """Number the prompts in reverse, so that only the metadata gives the correct match."""
    for number, prompt in enumerate(reversed(SUBSET.prompts)):
        write_images(f"{number:05}/samples/{{}}.png", samples)
        write_images(f"{number:05}/grid.png", [0])
        Path(f"images/{number:05}/metadata.jsonl").write_bytes(json.dumps({"prompt": prompt.text}).encode("utf-8-sig"))


def test_geneval_directories_give_every_sample():
    write_geneval_directories([2, 10])
    expected = [[Path(f"images/{11 - row:05}/samples/{n}.png").absolute() for row in range(12)] for n in (2, 10)]
    assert find_images(Path("images"), SUBSET) == expected


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda: Path("images/00003/samples/1.png").unlink(), "1 images, not 2"),
        (lambda: Path("images/00003/metadata.jsonl").unlink(), "no image for"),
        (lambda: Path("images/00003/metadata.jsonl").write_text('{"prompt": "A photo"}'), "nearest prompt"),
        (lambda: Path("images/00003/metadata.jsonl").write_text("{}"), "00003/metadata.jsonl has no rows"),
        (lambda: write_images("{}.png", range(12)), "both"),
        (lambda: write_images("{:05}/samples/grid_0.png", range(12)), "named unlike the samples"),
    ],
)
def test_uneven_or_ambiguous_directories_are_rejected(corrupt, message):
    write_geneval_directories([0, 1])
    corrupt()
    with pytest.raises(InputError, match=message):
        find_images(Path("images"), SUBSET)


@pytest.mark.parametrize(
    ("name", "message"), [("3.jpg", "share a number"), ("3 (1).png", r"(?s)unlike the rest.*3 \(1\)")]
)
def test_stray_copy_is_rejected(name, message):
    write_images("{}.png", range(12))
    write_images(name, [0])
    with pytest.raises(InputError, match=message):
        find_images(Path("images"), SUBSET)


def test_windows_files_with_accents_are_read():
    def save_as_windows(name, text):
        Path(name).write_bytes(("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig"))

    prompts = [replace(SUBSET.prompts[0], text="a café"), *SUBSET.prompts[1:]]
    save_as_windows(
        "prompts.jsonl", "\n\n".join(json.dumps(prompt.to_record(), ensure_ascii=False) for prompt in prompts)
    )
    subset = PromptSubset(load_prompts("prompts.jsonl"))
    paths = write_images("é/x{}.png", range(12))
    names = {unicodedata.normalize("NFD", p.text) + " ": f"é\\x{n}.png" for n, p in enumerate(prompts)}
    save_as_windows("images/map.json", json.dumps(names, ensure_ascii=False, indent=1))
    save_as_windows(
        "images/Metadata.jsonl", "\n".join(json.dumps({"file_name": v, "text": k}) for k, v in names.items())
    )
    assert subset.prompts == prompts
    assert find_images(Path("images/map.json"), subset) == find_images(Path("images"), subset) == [paths]


def test_oversized_image_is_rejected_without_decoding(monkeypatch):
    paths = write_images("{}.png", range(12))
    Image.new("1", (8193, 64)).save(paths[0])
    Image.new("1", (201, 1)).save(paths[1])
    os.truncate(paths[2], 513 << 20)
    Image.new("1", (8192, 41)).save(paths[3])
    with pytest.raises(InputError, match="(?s)3 of 12.*8193×64.*201×1.*512 MiB"):
        find_images(Path("images"), SUBSET)
    monkeypatch.setattr("PIL.ImageFile.ImageFile.load", None)
    with pytest.raises(InputError, match="8193×64"):
        load_image(paths[0])
    with pytest.raises(InputError, match="is one image"):
        find_images(paths[2], SUBSET)
    with pytest.raises(InputError, match="256 MiB"):
        find_images(paths[2].rename("map.json"), SUBSET)


@pytest.mark.parametrize(("numbers", "stray"), [(range(1, 12), "grid_12.png"), (range(1, 12), "grid0.png")])
def test_stray_file_cannot_complete_a_shifted_set(numbers, stray):
    write_images("{}.png", numbers)
    write_images(stray, [0])
    with pytest.raises(InputError, match=f"(?s)unlike the rest.*{stray}"):
        find_images(Path("images"), SUBSET)


def test_names_must_quote_their_matched_prompts():
    paths = [write_images(f"{row}_{p.text[:20].replace(' ', '_')}.png", [0])[0] for row, p in enumerate(SUBSET.prompts)]
    assert find_images(Path("images"), SUBSET) == [paths]
    with pytest.raises(InputError, match="no image for|unlike the rest"):
        find_images(Path("images"), PromptSubset(SUBSET.prompts[::-1]))


def test_one_file_for_two_prompts_is_rejected():
    paths = write_images("{}.png", [0, *range(11)])
    Path("map.json").write_text(json.dumps({p.text: str(path) for p, path in zip(SUBSET.prompts, paths, strict=True)}))
    with pytest.raises(InputError, match="(?s)2 of 12.*0.png is given 2 times"):
        find_images(Path("map.json"), SUBSET)
