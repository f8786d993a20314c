"""A long text is tokenized in windows, to the same tokens."""

import random

import pytest
import tokenizers
from published import EMBEDDER, GRANITE, MODEL
from texts import load_text

from llamita.model.sources.hub import locate
from llamita.model.tokenizer import tokenizer as module

WORDS = [
    "the",
    " cat",
    "1",
    "234",
    " ",
    "   ",
    "\n",
    "\n\n ",
    "'s",
    "é",
    "e\u0301",
    "🦙",
    "語",
    "<|im_end|>",
    "<|im_",
    ".",
]
LLAMA3_WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.mark.parametrize("kind", ["as it is", "digits in threes", "prefix space", "one word"])
def test_windows_give_the_tokens_of_the_whole_text(model_folder, monkeypatch, kind):
    monkeypatch.setattr(module, "WINDOW", 300)
    monkeypatch.setattr(module, "MARGIN", 40)
    whole, pre = (
        tokenizers.Tokenizer.from_file(str(model_folder / "tokenizer.json")),
        tokenizers.pre_tokenizers,
    )
    whole.post_processor = tokenizers.processors.TemplateProcessing(
        "B $A E", special_tokens=[("B", 1), ("E", 2)]
    )
    if kind == "digits in threes":
        whole.normalizer = tokenizers.normalizers.NFC()
        split = pre.Split(tokenizers.Regex(LLAMA3_WORDS), "isolated")
        whole.pre_tokenizer = pre.Sequence(
            [split, pre.ByteLevel(add_prefix_space=False, use_regex=False)]
        )
    elif kind != "as it is":
        whole.pre_tokenizer = pre.ByteLevel(
            add_prefix_space=kind == "prefix space", use_regex=kind != "one word"
        )
    tokenizer, dice = module.Tokenizer(whole.to_str(), {}), random.Random(0)
    texts = ["".join(dice.choices(WORDS, k=500)) for _ in range(100)]
    for text in ("1234567890" * 300, "a" * 1000, "a b\n" * 60 + " " * 500 + "\n", *texts):
        for special in (False, True):
            assert (
                tokenizer.encode(text, special)
                == whole.encode(text, add_special_tokens=special).ids
            )
    if kind in ("as it is", "digits in threes"):
        for text in ("1234567890" * 300, *texts[:5]):
            assert len(list(module.encode_in_parts(whole, text, lambda: None))) > 1
        with pytest.raises(IndexError):  # at the fourth window
            tokenizer.encode(texts[0], check=[1, 2, 3].pop)


class Watched:
    """A tokenizer that notes the longest text that it is given, which is what its memory depends on."""

    def __init__(self, inner):
        self.inner, self.encode, self.longest = inner, inner.encode, 0

    def encode_batch(self, texts, **options):
        self.longest = max(self.longest, *map(len, texts))
        return self.inner.encode_batch(texts, **options)

    encode_batch_fast = encode_batch


@pytest.fixture
def small_windows(monkeypatch):
    for name, size in (("WINDOW", 2000), ("WIDE_WINDOW", 4000), ("MARGIN", 250)):
        monkeypatch.setattr(module, name, size)


@pytest.mark.parametrize("name", [MODEL, GRANITE, EMBEDDER, "sentencepiece"])
def test_long_words_are_tokenized_in_windows_too(small_windows, pristine, name):
    whole = (
        load_text(pristine).tokenizer.inner
        if name == "sentencepiece"
        else tokenizers.Tokenizer.from_file(str(locate(name) / "tokenizer.json"))
    )
    whole.no_truncation()
    whole.no_padding()
    dice = random.Random(0)
    for text in (
        "a" * 4500 + "." * 15000,
        "." * 15000 + " the end",
        "start" + " " * 15000 + "end",
        "語🦙" * 6000,
        "7" * 15000,
        "".join(dice.choices("abcdefgh", k=15000)),
        "".join(dice.choices(WORDS, k=5000)),
    ):
        watched = Watched(whole)
        assert module.encode_text(watched, text, True, lambda: None) == whole.encode(text).ids
        assert watched.longest <= module.WIDE_WINDOW


def test_windows_that_never_agree_still_spell_the_text(small_windows, monkeypatch, granite_folder):
    monkeypatch.setattr(module, "STARTS", 0)
    whole = tokenizers.Tokenizer.from_file(str(granite_folder / "tokenizer.json"))
    text, watched = "語🦙 a" * 3000 + "=" * 9001, Watched(whole)
    assert whole.decode(module.encode_text(watched, text, False, lambda: None)) == text
    assert watched.longest <= module.WIDE_WINDOW
