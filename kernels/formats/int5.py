"""Five bits: the 32 levels that fit a normal distribution best, which is what a rotated row follows."""

from llamita.kernels.formats.base import Format, Levels, mirrored

LEVELS = Levels(5, mirrored(2, 6, 10, 14, 18, 22, 26, 30, 35, 40, 46, 52, 59, 67, 78, 95), spread=29)

FORMAT = Format("int5", levels=LEVELS, others={"embedding": "fp6", "head": "fp6"})
