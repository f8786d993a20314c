"""Five bits: the 32 levels that fit a normal distribution best, which is what a rotated row follows."""

from llamita.kernels.formats.base import Format, Levels, mirrored

LEVELS = Levels(5, mirrored(2, 5, 8, 11, 14, 17, 20, 24, 28, 32, 36, 41, 47, 54, 63, 76), spread=23)

FORMAT = Format("int5", levels=LEVELS, others={"embedding": "fp6", "head": "fp6"})
