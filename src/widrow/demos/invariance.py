"""The invariance network, and a Madaline descrambler that decodes its code into the image in standard position.

After Widrow and Winter (1988), "Neural nets for adaptive filtering and adaptive pattern recognition".
"""

import functools
import warnings

import numpy as np
from matplotlib.colors import ListedColormap

import widrow
from widrow.demos.common import BLUE, ORANGE
from widrow.demos.controls import ChoiceControl, RangeControl
from widrow.demos.window import Demo

LETTER_NAMES = ("A", "E", "F", "H", "L", "P", "T", "X")
LETTER_BITMAPS = """
.###. ##### ##### #...# #.... ####. ##### #...#
#...# #.... #.... #...# #.... #...# ..#.. .#.#.
##### ####. ####. ##### #.... ####. ..#.. ..#..
#...# #.... #.... #...# #.... #.... ..#.. .#.#.
#...# ##### #.... #...# ##### #.... ..#.. #...#
"""
IMAGE_SIDE_PIXELS = 7
SLAB_GRID_SIDE = 8  # the code is drawn as a square grid
MAX_SLAB_COUNT = SLAB_GRID_SIDE**2
DESCRAMBLER_UNIT_COUNT = 16
DESCRAMBLER_EPOCH_COUNT = 100
FOREGROUND_MASKS = (
    np.array([[list(letter) for letter in row.split()] for row in LETTER_BITMAPS.strip().splitlines()]).swapaxes(0, 1)
    == "#"
)
LETTERS = np.where(np.pad(FOREGROUND_MASKS, ((0, 0), (1, 1), (1, 1))), 1, -1)


@functools.cache
def train_networks(slabs: int) -> tuple[widrow.InvarianceNetwork, widrow.Madaline]:
    """Train both networks on the letters in their standard position only."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # collisions are expected with few slabs
        scrambler = widrow.InvarianceNetwork(slabs=slabs, rotations=True).fit(LETTERS)
    descrambler = widrow.Madaline((DESCRAMBLER_UNIT_COUNT,), epochs=DESCRAMBLER_EPOCH_COUNT, attempts=1)
    return scrambler, descrambler.fit(scrambler.transform(LETTERS), LETTERS.reshape(len(LETTERS), -1))


def build_demo() -> Demo:
    demo = Demo(
        "The invariance network",
        "The slab outputs are invariant to shifts and rotations, and a Madaline reconstructs the letter from them.",
        right=RangeControl("Shift right", minimum=0, maximum=IMAGE_SIDE_PIXELS - 1, initial=1),
        down=RangeControl("Shift down", minimum=0, maximum=IMAGE_SIDE_PIXELS - 1, initial=1),
        turns=RangeControl("90° rotations", minimum=0, maximum=3, initial=1),
        letter=ChoiceControl("Letter", options=LETTER_NAMES, initial="F"),
        slabs=RangeControl("Slabs", minimum=1, maximum=MAX_SLAB_COUNT, initial=MAX_SLAB_COUNT),
    )
    titles = ("Pattern", "Slab outputs", "Descrambled")
    x_labels = ("shifts wrap around the edges", "one square for each slab", "in the standard position")
    images = []
    for axes, title, x_label, color in zip(
        demo.create_panels("ABC"), titles, x_labels, ("0.2", ORANGE, BLUE), strict=True
    ):
        colormap = ListedColormap(["0.88", color])
        side = SLAB_GRID_SIDE if color == ORANGE else IMAGE_SIDE_PIXELS
        images.append(axes.pcolormesh(np.zeros((side, side)), cmap=colormap, vmin=-1, vmax=1, edgecolor="white"))
        axes.set(title=title, xlabel=x_label, xticks=[], yticks=[], aspect="equal", ylim=(side, 0), frame_on=False)

    def redraw_panels(right: int, down: int, turns: int, letter: str, slabs: int) -> str:
        scrambler, descrambler = train_networks(slabs)
        standard = LETTERS[LETTER_NAMES.index(letter)]
        pattern = np.roll(np.rot90(standard, turns), (down, right), axis=(0, 1))
        code = scrambler.transform([pattern])
        restored = descrambler.predict(code).reshape(IMAGE_SIDE_PIXELS, IMAGE_SIDE_PIXELS)
        votes = np.append(code, np.full(MAX_SLAB_COUNT - slabs, np.nan)).reshape(SLAB_GRID_SIDE, SLAB_GRID_SIDE)
        for image, values in zip(images, (pattern, votes, restored), strict=True):
            image.set_array(values)
        error_count = np.sum(restored != standard)
        outcome = (
            f"{error_count} of {IMAGE_SIDE_PIXELS**2} pixels are wrong."
            if error_count
            else f"{letter} is restored exactly."
        )
        code_count = len(LETTER_NAMES) - len(scrambler.collisions_)
        return f"{outcome} The {len(LETTER_NAMES)} letters have {code_count} different codes."

    return demo.connect_redraw(redraw_panels)
