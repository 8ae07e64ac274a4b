"""Synthetic images: scenes on a grid of cells, with a separate region for each group, so the true answers are known.

Each cell holds a sprite: an emoji glyph, tinted for a color or overlaid with a pattern.
"""

import os
from functools import cache
from itertools import permutations
from pathlib import Path

import numpy as np
import scipy
from PIL import Image, ImageDraw, ImageFont

from aurora.common.errors import InputError
from geneval2.benchmarks.geneval2.grammar import AND, PATTERNS, TWIN_PATTERNS, Scene

GRID_SIZE = 6
CELL_SIZE = 42
Region = tuple[tuple[int, int], ...]  # Cells as (row, column), in fill order.

# Each position that a 2D image can show: the axis, and the sign of (second group − first group) along it.
DIRECTIONS = {"to the left of": (1, 1), "to the right of": (1, -1), "on top of": (0, 1), "under": (0, -1)}

# A region is a 3×3 quadrant, a strip of two rows or a strip of two columns.
_QUADRANT_ORDER = ((1, 1), (1, 0), (0, 1), (0, 0), (1, 2), (0, 2), (2, 1))
_QUADRANTS = tuple(tuple((top + r, left + c) for r, c in _QUADRANT_ORDER) for top in (0, 3) for left in (0, 3))
_STRIP_ORDER = ((0, 2), (0, 3), (1, 2), (1, 3), (0, 1), (1, 1), (0, 4))
_ROWS = tuple(tuple((top + r, c) for r, c in _STRIP_ORDER) for top in (0, 2, 4))
_COLUMNS = tuple(tuple((c, r) for r, c in region) for region in _ROWS)

FONT_VARIABLE = "GENEVAL2_EMOJI_FONT"
DEBIAN_FONT = "/usr/share/fonts/truetype/noto/NotoColorEmoji.ttf"
BACKGROUND = (178, 187, 196)  # Not white, so that white objects are visible.
GLYPHS = {
    **{"bear": "🐻", "bird": "🐦", "cat": "🐈", "cow": "🐄", "dog": "🐕", "elephant": "🐘", "flamingo": "🦩"},
    **{"giraffe": "🦒", "horse": "🐎", "kangaroo": "🦘", "koala": "🐨", "lion": "🦁", "monkey": "🐒"},
    **{"penguin": "🐧", "pig": "🐖", "rabbit": "🐇", "raccoon": "🦝", "sheep": "🐑", "turtle": "🐢", "zebra": "🦓"},
    **{"backpack": "🎒", "bagel": "🥯", "bicycle": "🚲", "candle": "🕯", "car": "🚗", "chair": "🪑", "clock": "⏰"},
    **{"cookie": "🍪", "croissant": "🥐", "donut": "🍩", "flower": "🌷", "guitar": "🎸", "motorcycle": "🏍"},
    **{"mushroom": "🍄", "suitcase": "🧳", "toy": "🧸", "truck": "🚚", "trumpet": "🎺"},
    **{"umbrella": "☂", "violin": "🎻"},
    # The twin benchmark's objects.
    **{"panda": "🐼", "duck": "🦆", "squirrel": "🐿", "goat": "🐐", "chicken": "🐓", "hippo": "🦛", "peacock": "🦚"},
    **{"rhino": "🦏", "camel": "🐪", "crocodile": "🐊", "sloth": "🦥", "tiger": "🐅", "gorilla": "🦍"},
    **{"parrot": "🦜", "hedgehog": "🦔", "hamster": "🐹", "skunk": "🦨", "llama": "🦙", "frog": "🐸", "leopard": "🐆"},
    **{"basket": "🧺", "pretzel": "🥨", "skateboard": "🛹", "balloon": "🎈", "boat": "⛵", "bed": "🛏"},
    **{"camera": "📷", "cupcake": "🧁", "banana": "🍌", "burger": "🍔", "tree": "🌳", "drum": "🥁", "scooter": "🛵"},
    **{"carrot": "🥕", "book": "📕", "kite": "🪁", "tractor": "🚜", "saxophone": "🎷", "hat": "🎩", "banjo": "🪕"},
}
TINTS = {
    **{"black": (48, 48, 48), "blue": (30, 90, 255), "brown": (140, 82, 36), "green": (30, 180, 50)},
    **{"pink": (255, 135, 195), "purple": (150, 50, 210), "red": (240, 25, 25), "white": (290, 290, 290)},
    "yellow": (280, 245, 20),  # Above 255, so that shaded parts stay bright.
    # The twin benchmark's colors.
    **{"gray": (130, 130, 130), "turquoise": (64, 224, 208), "beige": (240, 220, 180), "teal": (0, 135, 135)},
    **{"magenta": (255, 0, 220), "violet": (160, 90, 240), "maroon": (128, 10, 30), "silver": (215, 217, 222)},
    "golden": (245, 190, 40),
}
INKS = {"sparkling": (1, 1, 0.75), "floral": (1, 0.4, 0.7), "marbled": (0.95, 0.95, 0.95)}
DARK_INK = (0.08, 0.08, 0.08)


def _satisfies_link(link: str, first: Region, second: Region) -> bool:
    """Return whether the regions are separated in the direction of `link`, and aligned on the other axis."""
    if link not in DIRECTIONS:
        return True
    axis, sign = DIRECTIONS[link]
    is_separated = max(sign * cell[axis] for cell in first) < min(sign * cell[axis] for cell in second)
    is_aligned = first[0][1 - axis] == second[0][1 - axis]
    return is_separated and is_aligned


@cache
def choose_layout(links: tuple[str, ...]) -> tuple[Region, ...]:
    """Choose a region for each group, so that every position in DIRECTIONS holds.

    The same links always give the same layout, because a model of the demo's size confuses alternative layouts.
    """
    for regions in (_QUADRANTS, _ROWS, _COLUMNS):
        for layout in permutations(regions, len(links) + 1):
            if all(map(_satisfies_link, links, layout, layout[1:])):
                return layout
    # The two links point in opposite directions, as in "A under B on top of C". A and C are then on the same side
    # of B, so one of them has to be diagonal to it.
    first, second, _ = choose_layout((links[0], AND))
    axis, _ = DIRECTIONS[links[0]]
    third = next(q for q in _QUADRANTS if q != first and q[0][axis] == first[0][axis])
    return first, second, third


def draw_scene(scene: Scene, cell_size: int = CELL_SIZE) -> Image.Image:
    canvas = np.empty((GRID_SIZE, cell_size, GRID_SIZE, cell_size, 3), np.uint8)  # (row, y, column, x, RGB)
    canvas[:] = BACKGROUND
    for group, region in zip(scene.groups, choose_layout(scene.links), strict=True):
        [attribute] = group.attributes or [None]  # A sprite shows at most one attribute.
        for row, column in region[: group.count]:
            canvas[row, :, column] = draw_sprite(group.object, attribute, cell_size)
    return Image.fromarray(canvas.reshape(GRID_SIZE * cell_size, GRID_SIZE * cell_size, 3))


def get_font_path() -> Path:
    return Path(os.environ.get(FONT_VARIABLE, DEBIAN_FONT))


@cache
def _render_glyph(name: str, size: int) -> np.ndarray:
    """Return the object's emoji as (size, size, 4) RGBA in [0, 1], centered with a small margin."""
    if not get_font_path().is_file():
        raise InputError(
            f"Synthetic images need Noto Color Emoji, and {get_font_path()} is missing. "
            f"Install fonts-noto-color-emoji, or set {FONT_VARIABLE} to NotoColorEmoji.ttf."
        )
    canvas = Image.new("RGBA", (136, 136))
    font = ImageFont.truetype(get_font_path(), 109)  # The font has only this size.
    ImageDraw.Draw(canvas).text((0, 4), GLYPHS[name], font=font, embedded_color=True)
    return np.asarray(canvas.resize((size, size), Image.Resampling.LANCZOS)) / 255


def _overlay_pattern(rgb: np.ndarray, pattern: str) -> np.ndarray:
    """Draw a pattern over `rgb` (size, size, 3). It repeats four times across the cell."""
    y, x = (np.indices(rgb.shape[:2])[..., None] + 0.5) * 4 / len(rgb)  # (size, size, 1) each, from 0 to 4
    dx = abs(x % 1 - 0.5)
    dy = abs(y % 1 - 0.5)
    mask = {
        "striped": dx < 0.2,
        "spotted": np.hypot(dx, dy) < 0.26,
        "checkered": (x % 1 < 0.5) == (y % 1 < 0.5),
        "sparkling": np.sqrt(dx) + np.sqrt(dy) < 0.72,
        "plaid": (dx < 0.14) | (dy < 0.14),
        "floral": np.hypot(dx, dy) < 0.28 + 0.14 * np.cos(5 * np.arctan2(y % 1 - 0.5, x % 1 - 0.5)),
        "marbled": abs(np.sin(2 * (x + y) + 1.5 * np.sin(3 * y))) < 0.35,
    }[pattern]
    ink = np.array(INKS.get(pattern, DARK_INK))
    return np.where(mask, 0.8 * ink + 0.2 * rgb, rgb)


def _add_glow(rgb: np.ndarray, alpha: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Brighten the glyph, and put a halo behind it."""
    halo = (2.5 * scipy.ndimage.gaussian_filter(alpha, len(alpha) / 14, mode="constant", axes=(0, 1))).clip(max=1)
    light = np.array([1, 1, 0.6])
    return 0.7 * alpha * rgb + (1 - 0.7 * alpha) * light, np.maximum(alpha, halo)


@cache
def draw_sprite(name: str, attribute: str | None, size: int) -> np.ndarray:
    """Return one cell as (size, size, 3) uint8. A material attribute is ignored, because a sprite can't show it."""
    glyph = _render_glyph(name, size)
    rgb = glyph[..., :3]
    alpha = glyph[..., 3:]
    if attribute in TINTS:
        brightness = rgb.mean(-1, keepdims=True)
        shading = (0.2 + 0.7 * brightness / np.average(brightness, weights=alpha)).clip(max=1.1)
        rgb = (shading * TINTS[attribute] / 255).clip(max=1)
    elif attribute == "glowing":
        rgb, alpha = _add_glow(rgb, alpha)
    elif attribute and attribute in (*PATTERNS, *TWIN_PATTERNS.values()):
        rgb = _overlay_pattern(rgb, attribute)
    return (255 * alpha * rgb + (1 - alpha) * BACKGROUND).round().astype(np.uint8)
