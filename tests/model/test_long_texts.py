"""A long text is tokenized in windows, to the same tokens."""

import random

import pytest
import tokenizers

from llamita.model.text import tokenizer as module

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
        assert all(
            module._encode_in_windows(whole, text, lambda: None)
            for text in ("1234567890" * 300, *texts[:5])
        )
        with pytest.raises(StopIteration):  # at the fourth window
            tokenizer.encode(texts[0], check=iter(range(3)).__next__)
