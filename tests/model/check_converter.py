"""GGUF files from llama.cpp's own converter. `make gguf-check` downloads it and runs this."""

import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from checkpoints import edit_json, random_llama
from logits import assert_agree, our_logits, refusal, their_logits
from other_families import CONFIGS, save_family, save_with_tokenizer
from safetensors.torch import load_file, save_file
from test_encoders import REFERENCE, cosines
from test_families import DENSE_GRANITE_4, RELATIVES
from test_gguf import LLAMA
from test_other_families import save_embedding_gemma
from test_tokenizers import MESSAGES, TEXTS

from llamita import LLM
from llamita.model.sources.model_files import ModelFiles
from llamita.model.tokenizer.text_format import TextFormat

CONVERTER = Path(__file__).parents[2] / "build/converter/convert_hf_to_gguf.py"


def convert(folder, out, kind="f32", *options):
    command = [
        sys.executable,
        CONVERTER,
        folder,
        "--outtype",
        kind,
        "--outfile",
        out / "model.gguf",
        *options,
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return out / "model.gguf"


def save(family, config, folder, tokenizer):
    """The converter takes only tokenizers that it knows."""
    random_llama(family, vocab_size=49152, **config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(tokenizer / name, folder / name)
    # As they are published. transformers 5 saves names that the converter misreads.
    if "layer_types" in config:
        edit_json(folder / "config.json", layer_types=config["layer_types"])
    return folder


@pytest.mark.parametrize("family", ["llama", *RELATIVES])
def test_each_family(tmp_path, model_folder, family):
    config = RELATIVES.get(family, LLAMA) | (
        {"no_rope_layers": [1, 0, 1, 0]} if family == "smollm3" else {}
    )
    folder = save(family, config, tmp_path / "model", model_folder)
    theirs = their_logits(folder)
    # By which transformers would pick another tokenizer. The converter goes by the class.
    if family == "qwen2":
        edit_json(folder / "config.json", model_type="llama")
    assert_agree(our_logits(convert(folder, tmp_path)), theirs)


@pytest.mark.parametrize("family", CONFIGS)
def test_gemma_lfm2_and_qwen3_5(tmp_path, model_folder, family):
    folder = tmp_path / "model"
    # Gemma's converter reads SentencePiece.
    saver = partial(save_with_tokenizer, published=model_folder)
    model = (save_family if family == "gemma" else saver)(folder, family)
    if family == "qwen":  # as published, with a layer for drafting
        tensors, last = (
            load_file(file := folder / "model.safetensors"),
            "model.language_model.layers.3.",
        )
        drafting = {
            name.replace(last, "mtp.layers.0."): each.clone()
            for name, each in tensors.items()
            if last in name
        }
        save_file(tensors | drafting, file)
        edit_json(folder / "config.json", model_type="llama")  # as for qwen2
    assert_agree(our_logits(convert(folder, tmp_path)), their_logits(model))


def test_embedding_gemma(tmp_path):
    model, folder = save_embedding_gemma(tmp_path), tmp_path / "embedder"
    for name in ("config.json", "tokenizer.model"):  # as they are published
        shutil.copyfile(tmp_path / "base" / name, folder / name)
    file = convert(folder, tmp_path, "f32", "--sentence-transformers-dense-modules")
    llm, texts = LLM(file, progress=False, **REFERENCE), ["a", "the terms of this work " * 9]
    assert cosines(llm.embed(texts), model.encode(texts)).min() > 0.9999


def test_a_granite_with_mamba_layers_is_refused(tmp_path, model_folder):
    config = DENSE_GRANITE_4 | {"layer_types": ["mamba", "attention"]}
    file = convert(save("granitemoehybrid", config, tmp_path / "model", model_folder), tmp_path)
    assert "a Granite with Mamba layers" in refusal(file)


@pytest.mark.parametrize("published", ["model_folder", "granite_folder"])
def test_published_models(request, tmp_path, published):
    folder = request.getfixturevalue(published)
    file = convert(folder, tmp_path, "bf16")
    ours, original = (
        TextFormat.of(ModelFiles(str(each), None).describe()["text"]) for each in (file, folder)
    )
    assert [ours.tokenizer.encode(each) for each in TEXTS] == [
        original.tokenizer.encode(each) for each in TEXTS
    ]
    assert ours.chat_template.render(MESSAGES) == original.chat_template.render(MESSAGES)
    assert set(ours.end_tokens) >= set(original.end_tokens)
    tokens = original.tokenizer.encode(
        "The capital of Switzerland is Bern, and its largest city is Zürich."
    )
    assert_agree(our_logits(file, tokens), their_logits(folder, tokens))
