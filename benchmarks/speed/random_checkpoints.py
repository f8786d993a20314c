"""Gemma 3, LFM2 and Qwen3.5 at their real shapes with random weights, as checkpoints that every runtime can read."""

import json
import shutil
from pathlib import Path

import torch

from llamita.model.convert.calibrate import TEXT
from llamita.model.sources.hub import locate
from llamita.model.sources.random_weights import SHAPES
from llamita.server.settings import Settings

# What each config.json has beside the sizes of its shape.
FAMILIES = {
    "gemma-3-270m": {"model_type": "gemma3_text", "sliding_window": 512},
    "lfm2-1.2b": {
        "model_type": "lfm2",
        "block_auto_adjust_ff_dim": False,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "qwen3.5-0.8b": {"model_type": "qwen3_5_text", "linear_num_value_heads": 16},
}


def save_checkpoint(shape: str, folder: Path) -> None:
    import sentencepiece
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = SHAPES[shape]
    config = AutoConfig.for_model(
        vocab_size=sizes.vocab,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.intermediate,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_dim,
        max_position_embeddings=sizes.max_context,
        tie_word_embeddings=True,
        **FAMILIES[shape],
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    # The converter takes only tokenizers that it knows, and pads them to the vocabulary.
    if shape.startswith("gemma"):
        options = {"model_type": "bpe", "vocab_size": 600, "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            input=TEXT, model_prefix=folder / "tokenizer", **options
        )
        stated = {"tokenizer_class": "LlamaTokenizer"}
        (folder / "tokenizer_config.json").write_text(json.dumps(stated))
    else:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(locate(Settings.model) / name, folder / name)
