import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from aurora import prepare, train
from aurora.checkpoints import find_checkpoint
from aurora.common.errors import InputError
from aurora.common.image_io.entries import ImageEntry
from aurora.data import encoding
from aurora.data.dataset import open_dataset
from aurora.data.images import crop_center
from aurora.networks.codecs import Autoencoder
from tests import tiny

TEXTS = {"a.png": ['a café, "open"', "007"], "b.JPG": ["NA"]}


@pytest.fixture
def image_directory():
    Path("images").mkdir()
    for seed, name in enumerate(TEXTS):
        tiny.make_image(seed, (90, 70)).save(f"images/{name}")
    return Path("images")


@pytest.fixture
def prepare_shards(smoke_run):
    def run_prepare(source, out="data", **options):
        prepare.main(prepare.Options(str(source), Path(out), **{"run": smoke_run, "allow_poor_codec": True} | options))
        return open_dataset(out)

    return run_prepare


def write_caption_files(directory, end="\n"):
    for name, texts in TEXTS.items():
        (directory / name).with_suffix(".txt").write_text(end.join(texts) + end, newline="")


@pytest.mark.parametrize("layout", ["txt", "csv", "jsonl", "parquet", "arrow"])
def test_every_layout_gives_the_same_shard(image_directory, prepare_shards, layout):
    import datasets

    write_caption_files(image_directory)
    expected = prepare_shards(image_directory, "clean")
    source = image_directory
    for path in image_directory.glob("*.txt"):
        path.unlink()
    if layout == "txt":
        for name, texts in TEXTS.items():
            (image_directory / name.upper()).with_suffix(".TXT").write_bytes("\r\n\r\n".join(texts).encode("utf-8-sig"))
    elif layout == "csv":
        rows = 'File_Name, Caption\r\na.png,"a café, ""open"""\r\n\r\na.png,007\r\nb.JPG,NA\r\n,\r\n'
        (image_directory / "Metadata.CSV").write_bytes(rows.encode("utf-8-sig"))
    elif layout == "jsonl":
        lines = [json.dumps({"file_name": name, "text": texts}) for name, texts in TEXTS.items()]
        (image_directory / "metadata.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    else:
        rows = {
            "image": [{"bytes": (image_directory / n).read_bytes(), "path": n} for n in TEXTS],
            "text": [*TEXTS.values()],
        }
        table = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
        source = Path("table")
        table.save_to_disk(source) if layout == "arrow" else table.to_parquet(source / "train.parquet")
    dataset = prepare_shards(source)
    assert dataset.get_checksums() == expected.get_checksums()
    assert dataset.shards[0].read_captions() == [*TEXTS.values()]


def test_unusable_images_are_listed_before_encoding(image_directory, prepare_shards):
    write_caption_files(image_directory)
    (image_directory / "a.png").write_bytes((image_directory / "a.png").read_bytes()[:200])
    (image_directory / "b.txt").write_text("\n")
    with pytest.raises(InputError, match=r"2 of 2 images(.|\n)*a.png.*truncated(.|\n)*b.JPG has no caption"):
        prepare_shards(image_directory)
    for rows, message in {
        "file_name,text\nb.JPG,a cat, sitting": "line 2 doesn't fit",
        "file_name,text,prompt\nb.JPG,a,b": "--caption-columns",
        "file_name,text\nc.png,a": "No such file",
    }.items():
        (image_directory / "metadata.csv").write_text(rows)
        with pytest.raises(InputError, match=message):
            prepare_shards(image_directory)
    assert not Path("data").exists()
    (image_directory / "metadata.csv").write_text("file_name,text\na.png,cut\nb.JPG,whole")
    assert prepare_shards(image_directory, skip_bad=True).shards[0].read_captions() == [["whole"]]


def test_crop_is_rotated_centered_and_on_white():
    wide = Image.new("RGBA", (300, 100), "red")
    wide.paste((0, 0, 0, 0), (80, 0, 220, 100))
    assert (crop_center(ImageEntry("", wide, ["a"]), 20) == 255).all()
    assert (crop_center(ImageEntry("", Image.fromarray(np.full((9, 9), 0x8000, np.uint16)), ["a"]), 4) == 128).all()
    exif = Image.Exif()
    exif[0x0112] = 6
    tiny.make_image(0).transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    assert (crop_center(ImageEntry("", Path("turned.png"), ["a"]), 64) == np.asarray(tiny.make_image(0))).all()


@pytest.mark.slow
def test_vae_shards_match_diffusers_and_train(image_directory, prepare_shards, tmp_path):
    from diffusers import Flux2Pipeline

    write_caption_files(image_directory)
    vae = tiny.write_vae(tmp_path / "vae")
    [shard] = prepare_shards(image_directory, run=None, vae="vae", size=64).shards
    pixels = (
        torch.tensor(crop_center(ImageEntry("", image_directory / "a.png", ["a"]), 64)).permute(2, 0, 1)[None] / 127.5
        - 1
    )
    reference = Flux2Pipeline(None, Autoencoder.from_directory(vae).vae, None, None, None)._encode_vae_image(
        pixels, None
    )
    assert shard.shape == (2, 128, 4, 4)
    assert np.allclose(shard.map_latents()[:1], reference, atol=0.005)
    train.main(["--preset", "smoke", "--data", "data", "--out", "run", "--steps", "2"])
    assert find_checkpoint(Path("run")).decoder == vae
    assert Path("run/samples/step-2.png").exists()


def test_rerun_encodes_only_the_remaining_shards(image_directory, prepare_shards, monkeypatch):
    for number in range(23):
        tiny.make_image(number).save(image_directory / f"n{number:02}.png")
        (image_directory / f"n{number:02}.txt").write_text(f"number {number}")
    write_caption_files(image_directory)
    encode = encoding._encode_pixels
    sizes = []

    def interrupt_second_call(codec, pixels, *rest):
        sizes.append(len(pixels))
        if len(sizes) == 2:
            raise KeyboardInterrupt
        return encode(codec, pixels, *rest)

    monkeypatch.setattr(encoding, "SHARD_SIZE", 10)
    monkeypatch.setattr(encoding, "_encode_pixels", interrupt_second_call)
    with pytest.raises(KeyboardInterrupt):
        prepare_shards(image_directory)
    with pytest.raises(InputError, match="no .npz shards"):
        open_dataset("data")
    source = prepare_shards(image_directory)
    assert sizes == [10, 10, 10, 4, 1]
    assert source.held_out[0].read_captions() == [["number 17"]]
    with pytest.raises(InputError, match="already holds"):
        prepare_shards(image_directory)
