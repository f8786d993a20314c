"""Small checkpoints and tokenizers, saved by the libraries that save real ones."""

import io
import json
from pathlib import Path

import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SHAPE = {
    "vocab_size": 400,
    "hidden_size": 72,
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def random_llama(family="llama", **config):
    """transformers starts norms at one, biases at zero and the rest near zero, which would hide most mistakes."""
    torch.manual_seed(0)
    ends = {"pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE | ends | config))
    model.eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 0.15)
    return model


def save_sentencepiece(folder, **options):
    """A tokenizer.model with the options of Llama 2's, trained on the licence."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(
            " ".join(line.split()) for line in (Path(__file__).parents[2] / "LICENSE").open()
        ),
        model_writer=model,
        model_type="bpe",
        vocab_size=SHAPE["vocab_size"] - 2,  # room for added tokens
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())


def edit_json(path, *without, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(
        json.dumps({key: value for key, value in content.items() if key not in without} | changes)
    )
