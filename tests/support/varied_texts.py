"""Texts of many lengths, scripts and kinds, for embedders and rerankers."""

import random
from pathlib import Path

ROOT = Path(__file__).parents[2]
ODD = [
    "",
    " ",
    "\n\t",
    "a",
    "?",
    "42",
    "HELLO, WORLD",
    "  spaces around  ",
    "naïve café, Ångström",
    "cafe\u0301 with a combining accent",
    "Die Straße führt über den Fluss in die Altstadt.",
    "¿Dónde está la estación de tren más cercana?",
    "Ламы живут высоко в Андах и едят траву.",
    "Λάμα ζουν στις Άνδεις.",
    "羊驼生活在南美洲的高原上。",
    "リャマはアンデス山脈に住んでいます。",
    "라마는 안데스 산맥에 산다.",
    "تعيش حيوانات اللاما في جبال الأنديز.",
    "הלאמות חיות בהרי האנדים.",
    "लामा एंडीज़ पर्वत में रहते हैं।",
    "ลามะอาศัยอยู่ในเทือกเขาแอนดีส",
    "🦙🦙 ❤️ 👩‍🔬",
    "zero\u200bwidth and \x00 control \x07 characters",
    "https://example.com/a/b?c=d&e=f#g",
    "x" * 300,
    "the " * 700,
    "語" * 600,
]


def varied_texts(count):
    """The odd ones, and then runs of 1 to 700 words from a licence, from prose and from code."""
    files = "LICENSE", "model/convert/calibration.txt", "tests/support/checkpoints.py"
    sources = [(ROOT / name).read_text(encoding="utf-8").split(" ") for name in files]
    dice, texts = random.Random(0), list(ODD)
    while len(texts) < count:
        words, length = dice.choice(sources), round(700 ** dice.random())
        start = dice.randrange(max(1, len(words) - length))
        texts.append(" ".join(words[start : start + length]))
    return texts
