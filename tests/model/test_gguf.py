"""GGUF files: their logits against transformers, their tokenizers, their default format, and damage."""

import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import sentencepiece
import torch
from checkpoints import random_llama, save_sentencepiece
from ggufs import sentencepiece_vocabulary, write_gguf
from logits import LLAMA3, assert_agree, load, our_logits, refusal, served_logits, their_logits
from test_families import RELATIVES
from test_tokenizers import MESSAGES, PLAIN_TEXTS, TEXTS, WRITES_BOS
from texts import encode_chat, load_text
from transformers import Qwen2Tokenizer

from llamita.model.convert.sizes import format_for
from llamita.model.sources.gguf_model import GgufModel
from llamita.model.sources.random_weights import SHAPES
from llamita.model.sources.source import Quantization
from llamita.model.tokenizer.from_gguf import PRE_TOKENIZERS, text_from_gguf
from llamita.model.tokenizer.text_format import TextFormat
from llamita.server.cli import main

LLAMA = {
    "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3},
    "attention_bias": True,
}
IN_BLOCKS = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    save_sentencepiece(folder)
    return folder / "tokenizer.model"


@pytest.fixture(scope="module")
def vocabulary(pieces):
    return sentencepiece_vocabulary(pieces) | {"tokenizer.chat_template": WRITES_BOS}


@pytest.fixture(scope="module")
def byte_level(model_folder):
    """SmolLM2's."""
    original = json.loads((model_folder / "tokenizer.json").read_bytes())
    tokens = sorted(original["model"]["vocab"], key=original["model"]["vocab"].get)
    kinds = [3 if token < len(original["added_tokens"]) else 1 for token in range(len(tokens))]
    stated = {
        "model": "gpt2",
        "pre": "smollm",
        "tokens": tokens,
        "token_type": kinds,
        "eos_token_id": 2,
    }
    stated["merges"] = original["model"]["merges"]
    template = json.loads((model_folder / "tokenizer_config.json").read_bytes())["chat_template"]
    return {f"tokenizer.ggml.{key}": value for key, value in stated.items()} | {
        "tokenizer.chat_template": template
    }


@pytest.mark.parametrize(
    "family", ["llama", *(name for name in RELATIVES if name != "granitemoehybrid")]
)
def test_each_family_agrees_with_transformers(tmp_path, family):
    model = random_llama(family, **RELATIVES.get(family, LLAMA))
    assert_agree(our_logits(write_gguf(tmp_path / "model.gguf", model)), their_logits(model))


@pytest.mark.parametrize("stored", ["F16", "BF16", "Q8_0", "Q5_1", "Q4_0"])
def test_stored_values_are_read_exactly(tmp_path, stored):
    model, kind = random_llama(**IN_BLOCKS), gguf.GGMLQuantizationType[stored]
    file = write_gguf(tmp_path / "model.gguf", model, stored=stored)
    for values in (each for each in model.parameters() if each.dim() == 2):
        values.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(values.numpy(), kind), kind)))
    assert_agree(our_logits(file), their_logits(model))


def test_a_file_in_parts_or_with_no_suffix(tmp_path):
    model = random_llama()
    write_gguf(tmp_path / "model.gguf", model, split_max_tensors=8)
    first, _, last = sorted(tmp_path.iterdir())
    assert_agree(our_logits(first), their_logits(model))
    assert_agree(our_logits(write_gguf(tmp_path / "sha256-0123", model)), their_logits(model))
    last.unlink()
    assert f"cannot read {last}" in refusal(first)
    assert "To serve a GGUF file, name it" in refusal(tmp_path)


def test_a_sentencepiece_vocabulary(tmp_path, vocabulary, pieces):
    more = {
        "general.sampling.temp": 0.6,
        "tokenizer.ggml.eot_token_id": 7,
        "tokenizer.ggml.padding_token_id": 300,
    }
    text = TextFormat.of(
        GgufModel(write_gguf(tmp_path / "model.gguf", random_llama(), vocabulary | more)).text()
    )
    ours, theirs = text.tokenizer, sentencepiece.SentencePieceProcessor(model_file=str(pieces))
    for sample in (*PLAIN_TEXTS, " leading", ""):
        assert ours.encode(sample) == theirs.encode(sample, add_bos=True)
        assert ours.decode(ours.encode(sample, False)) == sample
    assert ours.encode("a</s><tool>", False) == [*theirs.encode("a"), 2, 398]
    assert (ours.special, ours.piece(398), ours.piece(399)) == ({0, 1, 2}, b"<tool>", b"")
    assert (text.end_tokens, text.sampling_defaults) == ((2, 7), {"temperature": 0.6})
    assert encode_chat(text, MESSAGES).count(1) == 1


def test_pieces_with_one_score_merge_in_the_order_of_their_ids(vocabulary, pieces):
    ours = TextFormat.of(
        text_from_gguf(vocabulary | {"tokenizer.ggml.scores": [-1000.0] * 400})
    ).tokenizer
    text = " ".join((Path(__file__).parents[2] / "LICENSE").read_text().split())
    assert ours.encode(text, False) == sentencepiece.SentencePieceProcessor(
        model_file=str(pieces)
    ).encode(text)


@pytest.mark.parametrize("name", ["<|im_end|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"])
def test_usual_end_tokens_end_a_reply_whatever_their_type(vocabulary, name):
    tokens, kinds = (vocabulary[f"tokenizer.ggml.{key}"][:-1] for key in ("tokens", "token_type"))
    changed = {"tokenizer.ggml.tokens": [*tokens, name], "tokenizer.ggml.token_type": [*kinds, 1]}
    text = TextFormat.of(text_from_gguf(vocabulary | changed))
    assert 399 in text.end_tokens and text.tokenizer.encode(name, False) == [399]


@pytest.mark.parametrize("name", ["<start_of_turn>", "<start_function_call>", "[INST]"])
def test_a_templates_markers_stay_whole_whatever_their_type(vocabulary, name):
    tokens, kinds = (vocabulary[f"tokenizer.ggml.{key}"][:-1] for key in ("tokens", "token_type"))
    changed = {"tokenizer.ggml.tokens": [*tokens, name], "tokenizer.ggml.token_type": [*kinds, 1]}
    changed["tokenizer.chat_template"] = "{{ '" + name + "user' + messages[0].content }}"
    tokenizer = TextFormat.of(text_from_gguf(vocabulary | changed)).tokenizer
    assert tokenizer.encode(f"{name}user", False)[0] == 399
    assert (399 in tokenizer.special) == (name == "<start_of_turn>")


def test_a_checkpoints_code_tokens_end_a_reply_too(granite_folder):
    text = load_text(granite_folder)
    assert {text.tokenizer.piece(token) for token in text.end_tokens} == {
        b"<|end_of_text|>",
        b"<|fim_pad|>",
    }


def test_a_byte_level_vocabulary_is_as_the_original(byte_level, model_folder):
    ours, original = TextFormat.of(text_from_gguf(byte_level)), load_text(model_folder)
    for sample in (*TEXTS, "Steps:\n\n1. Add  23"):
        assert ours.tokenizer.encode(sample) == original.tokenizer.encode(sample)
    assert encode_chat(ours, MESSAGES) == encode_chat(original, MESSAGES)
    assert ours.tokenizer.special == original.tokenizer.special
    assert all(
        ours.tokenizer.piece(token) == original.tokenizer.piece(token) for token in range(49152)
    )


def test_each_splitting_rule_keeps_the_text_and_qwens_is_that_of_transformers(byte_level):
    tokens, merges = (
        byte_level["tokenizer.ggml.tokens"][:3000],
        byte_level["tokenizer.ggml.merges"][:2000],
    )
    small = {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": merges,
    }
    sample = "It's THE 12345th\r\n\n  naïve (日本語) camelCase/\n"
    made = {
        name: TextFormat.of(text_from_gguf(small | {"tokenizer.ggml.pre": name})).tokenizer
        for name in PRE_TOKENIZERS
    }
    assert {each.decode(each.encode(sample)) for each in made.values()} == {sample}
    theirs = Qwen2Tokenizer(
        {token: id for id, token in enumerate(tokens)}, [tuple(each.split()) for each in merges]
    )
    assert made["qwen2"].encode(f"{sample}e\u0301") == theirs.encode(f"{sample}e\u0301")


@pytest.mark.parametrize(
    ("shape", "bits", "megabytes", "on_cpu", "on_gpu"),
    [
        ("smollm2-135m", 16, 269, None, None),
        ("smollm2-135m", 8.5, 143, "int8", "int8"),
        # Q4_K_M, which has more bits where rows are not 256 wide
        ("smollm2-135m", 5.53, 104, "int8", "int8"),
        ("smollm2-135m", 4.5, 90, "fp6", "fp6"),
        ("llama-3.2-1b", 6.56, 1014, "int8", "int8"),
        ("llama-3.2-1b", 4.8, 800, "int8", "int8"),
        ("llama-3.2-1b", 3.5, 640, "int5", "fp6"),
        ("llama-3.2-1b", 1.6, 360, "int4", "fp6"),
    ],
)
def test_the_default_format_has_bits_to_spare(shape, bits, megabytes, on_cpu, on_gpu):
    chosen = [
        format_for(SHAPES[shape], Quantization(bits, megabytes * 10**6), gpu)
        for gpu in (False, True)
    ]
    assert chosen == [on_cpu, on_gpu]


def test_a_file_is_served_cached_packed_and_measured(tmp_path, vocabulary, caplog, capsys):
    file = write_gguf(tmp_path / "model.gguf", random_llama(**IN_BLOCKS), vocabulary, stored="Q8_0")
    with caplog.at_level(logging.INFO, "llamita"):
        first = load(file)
    assert first.runner.selection.format == "int8" and "Using int8" in caplog.text
    assert load(file, weights="fp8").runner.selection.format == "fp8"
    start = f"Engine.load(Settings({str(file)!r}, 'cpu')); print({{'gguf', 'transformers'}} & set(sys.modules))"
    imports = "import sys; from llamita.server.engine import Engine; from llamita.server.settings import Settings"
    assert (
        subprocess.check_output([sys.executable, "-c", f"{imports}; {start}"], text=True)
        == "set()\n"
    )

    assert main(["backends", "--json", "--device=cpu", f"--model={file}"]) == 0
    assert json.loads(capsys.readouterr().out)["weights"] == "int8"
    assert main(["pack", str(file), "--device=cpu", f"--out={tmp_path / 'packed'}"]) == 0
    file.unlink()
    packed = load(shutil.move(tmp_path / "packed", tmp_path / "moved"))
    assert torch.equal(served_logits(packed), served_logits(first))
    assert encode_chat(packed.text, MESSAGES) == encode_chat(first.text, MESSAGES)


@pytest.mark.parametrize(
    ("metadata", "tensors", "words"),
    [
        (
            {"general.architecture": "gemma2"},
            {},
            "the model is gemma2; supported in GGUF are llama, qwen2",
        ),
        ({"general.type": "adapter"}, {}, "its type is adapter"),
        (
            {"llama.attention.head_count_kv": [2, 1]},
            {},
            "num_key_value_heads must be a positive number",
        ),
        ({"llama.expert_count": 8}, {}, "llama.expert_count is 8"),
        ({"llama.rope.dimension_count": 6}, {}, "llama.rope.dimension_count is 6"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "RoPE scaling is 'longrope'"),
        ({"llama.block_count": 1}, {}, "it has the tensor blk.1."),
        ({"llama.block_count": 2**30}, {}, "too few tensors"),
        (
            {"llama.feed_forward_length": 128},
            {},
            "has shape [136, 72], but the metadata implies [128, 72]",
        ),
        ({"llama.embedding_length": None}, {}, "hidden_size must be a positive number"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model is 't5'"),
        ({"tokenizer.ggml.model": "gpt2"}, {}, "tokenizer.ggml.pre, which splits text, is missing"),
        (
            {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "viking"},
            {},
            "is 'viking'; supported are gpt-2",
        ),
        ({"tokenizer.ggml.scores": [0.0]}, {}, "tokenizer.ggml.scores is missing or damaged"),
        ({"tokenizer.ggml.eos_token_id": 400}, {}, "eos_token_id is 400"),
        ({"general.sampling.top_p": 7.0}, {}, "top_p"),
        ({}, {"blk.1.ffn_up.weight": None}, "it has no tensor blk.1.ffn_up.weight"),
        (
            {},
            {"rope_freqs.weight": torch.zeros(6)},
            "rope_freqs.weight must hold 6 positive numbers",
        ),
        ({}, {"output_norm.weight": torch.full((72,), torch.nan)}, "output_norm.weight holds NaN"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(tmp_path, vocabulary, metadata, tensors, words):
    assert words in refusal(
        write_gguf(tmp_path / "model.gguf", random_llama(), vocabulary | metadata, tensors)
    )


def test_a_damaged_file_is_named(tmp_path, vocabulary):
    file = write_gguf(tmp_path / "model.gguf", random_llama(), vocabulary)
    whole = file.read_bytes()
    length = whole.index(b"tokenizer.ggml.scores") + len("tokenizer.ggml.scores") + 8
    for damaged in (
        *(whole[:end] for end in (0, 3, 20, 500, length + 100, len(whole) // 2, len(whole) - 64)),
        b"version https://git-lfs.github.com/spec/v1\n",
        whole[:4] + b"\0\0\0\3" + whole[8:],
        whole[:length] + b"\xff" * 8 + whole[length + 8 :],
    ):
        file.write_bytes(damaged)
        assert f"cannot read {file}, which is damaged" in refusal(file)
