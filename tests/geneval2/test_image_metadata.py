"""Embedded metadata and table columns override file names."""

import json
import shutil
from collections import Counter
from io import BytesIO
from pathlib import Path

import pandas as pd
import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo, putchunk

from aurora.common.errors import InputError
from evals.sources.supplied import SuppliedImages
from geneval2.images.matching import find_image_set, find_images
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts

SUBSET = PromptSubset(generate_prompts(6))
TEXTS = [prompt.text for prompt in SUBSET.prompts]
SOURCE = Path("set")
SHUFFLED_ROWS = [0, 2, 4, 1, 3, 5]


pytestmark = pytest.mark.usefixtures("isolated_image_cache")


def write_image(name, row, chunks=None, **save_options):
    """The image's width encodes the row of its true prompt."""
    path = SOURCE / name
    path.parent.mkdir(parents=True, exist_ok=True)
    info = PngInfo()
    for key, text in (chunks or {}).items():
        info.add_text(key, text)
    Image.new("RGB", (8 + row, 8)).save(path, pnginfo=info, **save_options)
    return path


def read_matched_rows(source=SOURCE, pattern=None):
    return [[Image.open(path).width - 8 for path in paths] for paths in find_images(Path(source), SUBSET, pattern)]


def create_infotext(prompt, seed=1, model="base"):
    return (
        f"{prompt}\nNegative prompt: {TEXTS[0]}\nSteps: 20, Sampler: Euler, CFG scale: 7, Seed: {seed}, Model: {model}"
    )


def create_graph(prompt, checkpoint="base.safetensors"):
    """Nodes 3 and 4 hold other prompts: the negative one, and one that is not connected."""
    inputs = {
        "1": {"ckpt_name": checkpoint},
        "2": {"text": prompt, "clip": ["1", 1]},
        "3": {"text": TEXTS[0], "clip": ["1", 1]},
        "4": {"text": TEXTS[1], "clip": ["1", 1]},
        "5": {"model": ["1", 0], "positive": ["2", 0], "negative": ["3", 0], "seed": 5, "steps": 20},
        "6": {"images": ["5", 0], "filename_prefix": "ComfyUI"},
    }
    return json.dumps({node_id: {"class_type": "Node", "inputs": each} for node_id, each in inputs.items()})


CHUNK_FORMATS = {
    "infotext": lambda prompt: {"parameters": create_infotext(prompt)},
    "infotext with a LoRA tag": lambda prompt: {"parameters": create_infotext(f"{prompt} <lora:style:0.8>")},
    "graph": lambda prompt: {"prompt": create_graph(prompt)},
    "plain": lambda prompt: {"Prompt": prompt, "negative_prompt": TEXTS[0]},
    "unknown key": lambda prompt: {"Title": prompt},
    "flat JSON": lambda prompt: {"invokeai_metadata": json.dumps({"positive_prompt": prompt, "seed": 1})},
    "nested JSON": lambda prompt: {"parameters": json.dumps({"sui_image_params": {"prompt": prompt}})},
}


@pytest.mark.parametrize("chunk_format", CHUNK_FORMATS)
def test_embedded_prompt_overrides_the_counter(chunk_format):
    for counter, row in enumerate(SHUFFLED_ROWS):
        write_image(f"{counter:05}.png", row, CHUNK_FORMATS[chunk_format](TEXTS[row]))
    assert read_matched_rows() == read_matched_rows(shutil.make_archive("packed", "zip", SOURCE)) == [list(range(6))]
    assert not find_image_set(SOURCE, SUBSET).has_rewrites
    with pytest.raises(InputError, match="--image-pattern disagrees"):
        read_matched_rows(pattern="{index}.png")


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
@pytest.mark.parametrize("tag", ["UserComment", "Model"])
def test_exif_prompt_overrides_the_counter(suffix, tag):
    for counter, row in enumerate(SHUFFLED_ROWS):
        exif = Image.Exif()
        if tag == "Model":
            exif[ExifTags.Base.Model] = f"prompt:{create_graph(TEXTS[row])}"
        else:
            comment = b"UNICODE\0" + create_infotext(TEXTS[row]).encode("utf-16-be")
            exif[ExifTags.IFD.Exif] = {ExifTags.Base.UserComment: comment}
        write_image(f"{counter}.{suffix}", row, exif=exif)
    assert read_matched_rows() == [list(range(6))]


def test_text_chunk_after_the_pixel_data_is_read():
    for counter, row in enumerate(SHUFFLED_ROWS):
        path = write_image(f"{counter}.png", row)
        chunk = BytesIO()
        putchunk(chunk, b"tEXt", f"prompt\0{TEXTS[row]}".encode())
        png = path.read_bytes()
        path.write_bytes(png[:-12] + chunk.getvalue() + png[-12:])
    assert read_matched_rows() == [list(range(6))]


def test_map_that_contradicts_an_embedded_prompt_is_rejected():
    paths = [write_image(f"{index}.png", row, {"prompt": TEXTS[row]}) for index, row in enumerate(SHUFFLED_ROWS)]
    Path("map.json").write_text(json.dumps(dict(zip(TEXTS, map(str, paths), strict=True))))
    with pytest.raises(InputError, match="metadata of 4 images names another prompt"):
        read_matched_rows("map.json")


def test_embedded_rewrite_marks_the_set_and_must_agree_with_the_number():
    rewrites = {text: f"A photo of {text}, in daylight" for text in TEXTS}
    for row, text in enumerate(TEXTS):
        write_image(f"{row}.png", row, {"parameters": create_infotext(rewrites[text])})
    assert find_image_set(SOURCE, SUBSET).has_rewrites
    paths = {
        row: write_image(f"{counter}.png", row, {"parameters": create_infotext(rewrites[TEXTS[row]])}).absolute()
        for counter, row in enumerate(SHUFFLED_ROWS)
    }
    with pytest.raises(InputError, match="names another prompt"):
        read_matched_rows()
    assert find_image_set(SOURCE, SUBSET, rewrites=rewrites).paths == [[paths[row] for row in range(6)]]


@pytest.mark.parametrize(
    "chunks", [{"Comment": "Made with an editor " * 9}, {"prompt": create_graph("\n".join(TEXTS))}]
)
def test_identical_embedded_text_falls_back_to_number_matching(chunks):
    for row in range(6):
        write_image(f"{row}.png", row, chunks)
    assert read_matched_rows() == [list(range(6))]
    assert not find_image_set(SOURCE, SUBSET).has_rewrites


def test_batch_counter_is_resolved_by_embedded_prompts():
    for index in range(12):
        write_image(f"ComfyUI_{index + 1:05}_.png", index // 2, {"prompt": create_graph(TEXTS[index // 2])})
    write_image("grids/grid-0000.png", 9, {"parameters": create_infotext(TEXTS[0])})
    assert read_matched_rows() == [list(range(6))] * 2


@pytest.mark.parametrize(
    ("image_count", "expected", "unexpected"), [(12, "counter", "missing"), (4, "missing", "Comfy")]
)
def test_numbering_error_lists_only_possible_causes(image_count, expected, unexpected):
    for index in range(image_count):
        write_image(f"image_{index + 1:05}_.png", 0)
    with pytest.raises(InputError, match=expected) as error:
        read_matched_rows()
    assert unexpected not in str(error.value)


@pytest.mark.parametrize(
    "create_chunks",
    [
        lambda prompt, model: {"parameters": create_infotext(prompt, model=model)},
        lambda prompt, model: {"prompt": create_graph(prompt, model)},
    ],
)
def test_two_embedded_models_are_rejected(create_chunks):
    for index in range(12):
        write_image(f"{index}.png", index % 6, create_chunks(TEXTS[index % 6], ["base", "tuned"][index // 6]))
    with pytest.raises(InputError, match="(?s)don't look like seeds.*base.*tuned"):
        read_matched_rows()


def write_table(create_cells, table_format="csv", naming="{row}_{sample}.png", sample_count=2):
    """Write the set and its table, and return the path to read."""
    rows = [
        {"file_name": naming.format(row=row, sample=sample), "prompt": text, **create_cells(row, sample)}
        for sample in range(sample_count)
        for row, text in enumerate(TEXTS)
    ]
    paths = [write_image(cells["file_name"], TEXTS.index(cells["prompt"])) for cells in rows]
    if table_format == "parquet":
        pd.DataFrame(rows).assign(image=[path.read_bytes() for path in paths]).to_parquet("set.parquet")
        return "set.parquet"
    if table_format == "sidecars":
        for path, cells in zip(paths, rows, strict=True):
            path.with_suffix(".json").write_text(json.dumps(cells))
    else:
        pd.DataFrame(rows).to_csv(SOURCE / "metadata.csv", index=False)
    return SOURCE


@pytest.mark.parametrize("table_format", ["csv", "parquet", "sidecars"])
@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("Model", ["sdxl", "flux"]),
        ("guidance_scale", [1.0, 2.0]),
        ("lora", [None, "style"]),
        ("arm", ["baseline", "ours"]),
        ("settings", [{"num_inference_steps": 4}, {"num_inference_steps": 50}]),
    ],
)
def test_column_with_two_settings_is_rejected(table_format, column, values):
    source = write_table(lambda row, sample: {column: values[sample], "seed": 10 * row + sample}, table_format)
    with pytest.raises(InputError, match="don't look like seeds"):
        read_matched_rows(source)


def test_two_models_that_share_the_prompts_are_rejected():
    write_table(lambda row, _: {"model": "sdxl" if row < 4 else "flux"}, sample_count=1)
    with pytest.raises(InputError, match="differ in 'model'"):
        read_matched_rows()


def test_row_with_a_list_of_models_is_rejected():
    rows = [
        {"prompt": text, "images": [str(write_image(f"{row}_{n}.png", row)) for n in (0, 1)], "model": ["a", "b"]}
        for row, text in enumerate(TEXTS)
    ]
    Path("rows.json").write_text(json.dumps(rows))
    with pytest.raises(InputError, match="differ in 'model'"):
        read_matched_rows("rows.json")


@pytest.mark.parametrize(
    "create_cells",
    [
        lambda row, sample: {"seed": 1000 * sample + 42, "host": ["north", "south"][sample]},
        lambda row, sample: {"candidate": sample, "model": "sdxl", "cfg": [7, "7.0"][sample]},
        lambda row, sample: {"step": 2 * row + sample, "score": row / 7 + sample, "width": 512 + 64 * (row % 2)},
        lambda row, sample: {"steps": ["20", "\uff12\uff10"][sample]},
        lambda row, sample: {"created_at": ["Monday", "Tuesday"][sample]},
    ],
)
def test_columns_that_describe_samples_are_accepted(create_cells):
    write_table(create_cells)
    assert read_matched_rows() == [list(range(6))] * 2


@pytest.mark.parametrize("directories", [("step100", "step200"), ("sdxl", "flux")])
@pytest.mark.parametrize("source", ["set", "set/metadata.csv"])
def test_listed_directories_of_two_settings_are_rejected(directories, source):
    write_table(lambda row, sample: {"file_name": f"{directories[sample]}/{row}.png"})
    with pytest.raises(InputError, match="don't look like seeds"):
        read_matched_rows(source)


def test_table_beside_an_archive_overrides_the_numbers_in_it():
    for counter, row in enumerate(SHUFFLED_ROWS):
        write_image(f"{counter}.png", row)
    shutil.make_archive("download/images", "zip", SOURCE)
    image_map = {TEXTS[row]: f"{counter}.png" for counter, row in enumerate(SHUFFLED_ROWS)}
    Path("download/prompts.json").write_text(json.dumps(image_map))
    assert read_matched_rows("download") == [list(range(6))]


def find_refused_rows(pattern=None):
    source = SuppliedImages([SOURCE], SUBSET, pattern, allows_refusals=True)
    return [row for row, path in enumerate(source.get_image_paths(Path(), TEXTS, [0])[0]) if source.was_refused(path)]


def test_gaps_in_the_numbers_count_as_refusals():
    for row in (0, 2, 3, 5):
        write_image(f"{row}.png", row)
    assert find_refused_rows() == [1, 4]


def test_gapless_numbers_count_as_refusals_only_with_a_pattern():
    for counter in range(4):
        write_image(f"{counter}.png", counter)
    with pytest.raises(InputError, match="counter that skipped refused prompts"):
        find_refused_rows()
    assert find_refused_rows("{index}.png") == [4, 5]


def test_unmatched_images_never_count_as_refusals():
    for counter, row in enumerate(SHUFFLED_ROWS):
        write_image(f"{counter}.png", row, {"prompt": TEXTS[row]} if counter < 3 else {})
    with pytest.raises(InputError, match="3.png is named like the other images"):
        find_refused_rows()


def test_each_header_is_read_once(monkeypatch):
    for row, text in enumerate(TEXTS):
        write_image(f"{row}.png", row, {"prompt": text, "geneval2": '{"trained_on_benchmark": true}'})
    open_image = Image.open
    opened = []
    monkeypatch.setattr(Image, "open", lambda path: opened.append(path.name) or open_image(path))
    source = SuppliedImages([SOURCE], SUBSET)
    assert source.qualifiers.trained_on_benchmark
    assert source.record.notice is None
    assert not any(map(source.was_refused, source.get_image_paths(Path(), TEXTS, [0])[0]))
    assert Counter(opened) == {f"{row}.png": 2 for row in range(6)}  # One read for the header, and one to decode.
