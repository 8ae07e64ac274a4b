"""The server's limits, which docs/rewards.md lists, and validating one image and its questions against them."""

import re
from base64 import b64decode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http import HTTPStatus
from io import BytesIO

from PIL import Image

from aurora.common.errors import InputError
from geneval2.images.loading import to_image
from geneval2.judges import JudgeRequest
from geneval2.prompts.schema import Atom

MAX_BODY_BYTES = 256 << 20
MAX_BUFFERED_BYTES = 1 << 30  # The bodies of all unanswered requests together.
READ_TIMEOUT_SECONDS = 30  # Between two chunks of a body.
MAX_REQUEST_IMAGES = 1024
MAX_QUEUED_IMAGES = 4096
MAX_PIXELS = 4096**2  # Qwen3-VL's processor downscales anything larger.
MAX_PROMPT_CHARACTERS = 8000

# These are per image. Each token of an answer needs a row of logits, so answers have a lower limit.
MAX_QUESTIONS = 64
MAX_QUESTION_CHARACTERS = 8000
MAX_ANSWER_CHARACTERS = 512

# Pillow reads many more, and passes some of them to other programs, such as EPS to Ghostscript.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_DATA_URL_PREFIX = re.compile(r"\Adata:[\w/.+-]*;base64,")


class HttpError(InputError):
    """A rejected request whose HTTP status is not 400."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class QueueFullError(HttpError):
    def __init__(self) -> None:
        super().__init__(HTTPStatus.TOO_MANY_REQUESTS, "The queue is full. Try again shortly.")


def validate_limit(limit: int, count: int, description: str) -> None:
    if count > limit:
        message = f"Too many {description}: {count:,}, and the limit is {limit:,}."
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


@dataclass(frozen=True)
class Item:
    """An image and its questions. The image stays encoded, so that the bodies' size bounds the queue's memory."""

    image_bytes: bytes
    atoms: Sequence[Atom]

    def decode_image(self) -> JudgeRequest:
        with _open_image(self.image_bytes) as image:
            return JudgeRequest(to_image(image, "this item"), self.atoms)


def parse_item(image_base64: str, atoms: Sequence[Atom]) -> Item:
    """Validate an item, reading only its image's header. The image must be bytes, never a path or a URL."""
    validate_atom_limits(atoms)
    try:
        image_bytes = b64decode("".join(_DATA_URL_PREFIX.sub("", image_base64).split()), validate=True)
    except ValueError:
        raise InputError("The image is not base64. Send its bytes, since the server opens no path or URL.") from None
    with _open_image(image_bytes) as image:
        validate_limit(MAX_PIXELS, image.width * image.height, "pixels in an image")
    return Item(image_bytes, atoms)


def validate_atom_limits(atoms: Sequence[Atom]) -> None:
    if not atoms:
        raise InputError("The image has no questions.")
    question_length = sum(len(atom.question) + len(atom.instruction or "") for atom in atoms)
    answer_length = sum(len(atom.answer) for atom in atoms)
    validate_limit(MAX_QUESTIONS, len(atoms), "questions about an image")
    validate_limit(MAX_QUESTION_CHARACTERS, question_length, "characters in an image's questions")
    validate_limit(MAX_ANSWER_CHARACTERS, answer_length, "characters in an image's answers")


@contextmanager
def _open_image(image_bytes: bytes) -> Iterator[Image.Image]:
    Image.init()
    formats = [name for name in IMAGE_FORMATS if name in Image.OPEN]  # Older versions of Pillow lack AVIF.
    try:
        with Image.open(BytesIO(image_bytes), formats=formats) as image:
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        message = f"Too many pixels in an image: the limit is {MAX_PIXELS:,}."
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message) from None
    except Image.UnidentifiedImageError:
        raise InputError(f"The image is damaged, or is not one of {', '.join(formats)}.") from None
    except Exception as error:  # A damaged header or EXIF block can raise almost any exception.
        raise InputError(f"The image is damaged: {error!s:.200}.") from error
