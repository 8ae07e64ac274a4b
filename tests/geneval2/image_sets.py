"""Helpers that write sets of supplied images, and read back which prompt and sample each was matched to."""

import json
import re
from pathlib import Path

from PIL import Image

from geneval2.images.loading import load_image
from geneval2.images.matching import find_images
from geneval2.prompts.subsets import PromptSubset
from geneval2.synthetic.grammar import generate_prompts

PROMPTS = generate_prompts(6)
SUBSET = PromptSubset(PROMPTS)
TEXTS = [prompt.text for prompt in PROMPTS]
SOURCE = Path("set")
REVERSED_CAPTIONS = {f"{5 - index}.png": text for index, text in enumerate(TEXTS)}
CAPTION_FILES = {
    "txt": {name.replace("png", "txt"): text for name, text in REVERSED_CAPTIONS.items()},
    "caption": {f"{name}.CAPTION": f"{text}\nSteps: 20" for name, text in REVERSED_CAPTIONS.items()},
    "json": {name.replace("png", "json"): json.dumps({"prompt": text}) for name, text in REVERSED_CAPTIONS.items()},
    "map": {"paths.json": json.dumps({text: f"/cluster/out/{name}" for name, text in REVERSED_CAPTIONS.items()})},
    "map in a subdirectory": {
        "meta/map.json": json.dumps({text: f"../{name}" for name, text in REVERSED_CAPTIONS.items()})
    },
    "reverse map": {"captions.json": json.dumps(REVERSED_CAPTIONS)},
    "records": {
        "metadata.json": json.dumps([{"file": name, "prompt": text} for name, text in REVERSED_CAPTIONS.items()])
    },
    "rewritten": {
        "metadata.jsonl": "\n".join(
            json.dumps({"file_name": name, "prompt": "A photo", "original": text})
            for name, text in REVERSED_CAPTIONS.items()
        )
    },
}


def write_image(path, index, sample=0):
    """Write an image whose gray level encodes its true prompt and sample."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (8, 8), 20 * index + 2 * sample).save(path, "PNG")
    return path


def write_set(naming, samples=1, directory=SOURCE):
    for index, text in enumerate(TEXTS):
        fields = {"i": index, "one": index + 1, "back": 5 - index, "seed": 42 + index, "text": text}
        fields["slug"] = re.sub(r"\W+", "_", text)
        for sample in range(samples):
            write_image(directory / naming.format(s=sample, **fields), index, sample)


def write_files(files):
    for name, text in files.items():
        (SOURCE / name).parent.mkdir(parents=True, exist_ok=True)
        (SOURCE / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def read_gray_levels(source=SOURCE, pattern=None, subset=SUBSET):
    matches = find_images(Path(source), subset, pattern)
    return [[load_image(path).getpixel((0, 0))[0] for path in sample] for sample in matches]


def get_expected_levels(samples=1, indices=range(6)):
    return [[20 * index + 2 * sample for index in indices] for sample in range(samples)]
