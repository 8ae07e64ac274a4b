"""The metadata that an image file embeds: PNG text chunks, comments and EXIF, in the formats that generators write."""

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngStream

from aurora.common.image_io.entries import Field, ImageEntry, flatten_record
from aurora.common.image_io.formats import COMMENT_KEY, QUALIFIERS_KEY, REFUSAL_COMMENT
from aurora.common.tables import normalize_column_name

PROMPT_FIELDS = ("prompt", "positive_prompt", "parameters")
# The inputs of ComfyUI's text encoder nodes and string nodes.
_GRAPH_PROMPT_INPUTS = ("text", "text_g", "text_l", "clip_g", "clip_l", "t5xxl", "value")
_INFOTEXT_FIELD = re.compile(r'(\w[^:,]*): ("(?:\\.|[^"\\])*"|[^,]*)')
_NETWORK_TAG = re.compile(r"<\w+:[^>]+>")  # AUTOMATIC1111 removes <lora:name:1> from a prompt before encoding it.
_EXIF_PREFIX = "geneval2:"  # Starts the Software tag that `encode_exif` writes.
_PNG_SIGNATURE_BYTES = 8
_PNG_CRC_BYTES = 4


class ImageHeader(NamedTuple):
    comment: str | None = None
    qualifiers_json: str | None = None
    fields: tuple[Field, ...] = ()  # Negative prompts are excluded.

    @property
    def prompts(self) -> list[str]:
        """The distinct texts that the file declares as its prompt."""
        return list(dict.fromkeys(value for name, value in self.fields if name in PROMPT_FIELDS and value))

    @property
    def is_refusal(self) -> bool:
        return self.comment == REFUSAL_COMMENT


def read_entry_headers(entries: Iterable[ImageEntry]) -> dict[Path, ImageHeader]:
    """Read the header of each distinct file, in parallel."""
    distinct = list(dict.fromkeys(entry.path for entry in entries if entry.path))
    with ThreadPoolExecutor(4) as pool, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return dict(zip(distinct, pool.map(read_header, distinct), strict=True))


def read_header(path: Path) -> ImageHeader:
    """Read a file's metadata without decoding pixels. An unreadable file gets an empty header."""
    texts: dict[str, str] = {}
    # Pillow's header parsers can raise nearly anything. The texts that were read before the error are kept.
    with suppress(Exception), Image.open(path) as image:
        for name, text in _read_texts(image):
            texts[name] = text
    fields = (field for name, text in texts.items() for field in _parse_text(normalize_column_name(name), text))
    positive = tuple((name, value.strip()) for name, value in fields if not re.search("neg|^uc$", name))
    return ImageHeader(texts.get(COMMENT_KEY), texts.get(QUALIFIERS_KEY), positive)


def encode_exif(header: ImageHeader) -> bytes:
    """Encode the comment and the qualifiers of `header` for a format without text chunks, or nothing if it has none."""
    texts = {COMMENT_KEY: header.comment, QUALIFIERS_KEY: header.qualifiers_json}
    if not any(texts.values()):
        return b""
    exif = Image.Exif()
    exif[ExifTags.Base.Software] = _EXIF_PREFIX + json.dumps({name: text for name, text in texts.items() if text})
    return exif.tobytes()


def _read_texts(image: Image.Image) -> Iterator[Field]:
    if image.format == "PNG":
        yield from _read_png_chunks(image)
    elif isinstance(comment := image.info.get("comment"), bytes):
        yield "comment", comment.decode(errors="replace")
    exif = Image.Exif()
    exif.load(image.info.get("exif", b""))
    if isinstance(description := exif.get(ExifTags.Base.ImageDescription), str):
        yield "image_description", description
    if (software := str(exif.get(ExifTags.Base.Software))).startswith(_EXIF_PREFIX):
        yield from ((name, str(text)) for name, text in json.loads(software.removeprefix(_EXIF_PREFIX)).items())
    if (camera_model := str(exif.get(ExifTags.Base.Model))).startswith("prompt:"):  # ComfyUI's WebP files
        yield "prompt", camera_model.removeprefix("prompt:")
    if isinstance(comment := exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.UserComment), bytes):
        encoding = "utf-16-be" if comment.startswith(b"UNICODE") else "utf-8"  # The first 8 bytes name the encoding.
        yield "user_comment", comment[8:].decode(encoding, errors="replace")


def _read_png_chunks(image: Any) -> Iterator[Field]:
    """Yield the text chunks, including those after the pixel data. `image.text` would decode the image."""
    image.fp.seek(_PNG_SIGNATURE_BYTES)
    stream = PngStream(image.fp)
    while (chunk := stream.read())[0] != b"IEND":
        chunk_type, offset, length = chunk
        if chunk_type in (b"tEXt", b"zTXt", b"iTXt"):
            stream.call(*chunk)
            yield from stream.im_text.items()
        image.fp.seek(offset + length + _PNG_CRC_BYTES)


def _parse_text(name: str, text: str) -> list[Field]:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        return parse_infotext(text) or [(name, text)]
    if record and all(isinstance(node, dict) and isinstance(node.get("inputs"), dict) for node in record.values()):
        return list(_parse_graph({node_id: node["inputs"] for node_id, node in record.items()}))
    return list(flatten_record(record, max_depth=2))  # Deeper levels hold editors' graphs, with unused prompts.


def parse_infotext(text: str) -> list[Field]:
    """Parse AUTOMATIC1111's format: the prompt, an optional negative prompt, and a line that starts with "Steps:"."""
    match = re.search(r"^Steps: \d.*", text, re.MULTILINE)
    if not match:
        return []
    prompt = re.split(r"^Negative prompt:", text[: match.start()], flags=re.MULTILINE)[0]
    settings = [(normalize_column_name(name), value) for name, value in _INFOTEXT_FIELD.findall(match[0])]
    return [("prompt", _NETWORK_TAG.sub("", prompt)), *settings]


def _parse_graph(inputs_by_node: Mapping[str, dict[str, Any]]) -> Iterator[Field]:
    """Yield the literal inputs of the ComfyUI nodes that lead to a saved image, except through a negative input."""
    pending = [node_id for node_id, inputs in inputs_by_node.items() if "images" in inputs] or list(inputs_by_node)
    visited = set()
    while pending:
        node_id = pending.pop()
        if node_id in visited:
            continue
        visited.add(node_id)
        for name, value in inputs_by_node.get(node_id, {}).items():
            if "neg" in name.lower():
                continue
            if isinstance(value, list) and value:  # A link is [node ID, output index].
                pending.append(str(value[0]))
            elif isinstance(value, str) and name in _GRAPH_PROMPT_INPUTS:
                yield "prompt", value
            else:
                yield from flatten_record({name: value})
