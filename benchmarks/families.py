"""Gemma 3, LFM2 and Qwen3.5 at their real shapes, in int8 against llama.cpp's Q8_0 on the same random weights.

Both run in process. Ours draws greedily, and llama.cpp does not draw. It needs `make peers` and `make gguf-check`.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.peers.client import Peer, llama_cpp
from benchmarks.rounds import Row, alternate, row
from llamita.kernels.batch import Segment
from llamita.kernels.layouts.paged import blocks_for
from llamita.kernels.sampling import RowParams
from llamita.model.convert.calibrate import TEXT
from llamita.model.sources.hub import locate
from llamita.model.sources.random_weights import SHAPES
from llamita.server.engine import Engine
from llamita.server.settings import Settings

PROMPT, DECODED = 512, 64
CONVERTER = Path("build/converter/convert_hf_to_gguf.py")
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


def convert(folder: Path, out: Path) -> None:
    stated = (file := folder / "config.json").read_text()
    # Or transformers would pick Qwen's tokenizer. The converter goes by the class.
    file.write_text(stated.replace("qwen3_5_text", "llama"))
    command = [sys.executable, CONVERTER, folder, "--outtype", "q8_0", "--outfile", f"{out}.part"]
    no_drafting = ["--no-mtp"] if "qwen3_5_text" in stated else []
    result = subprocess.run([*command, *no_drafting], capture_output=True, text=True)
    file.write_text(stated)
    if result.returncode:
        sys.exit(result.stderr)
    Path(f"{out}.part").rename(out)


def race(shape: str, peer: Peer, options: argparse.Namespace) -> Iterator[Row]:
    folder, file = options.peer / shape, options.peer / f"{shape}-Q8_0.gguf"
    if not file.exists():
        save_checkpoint(shape, folder)
        convert(folder, file)
    settings = Settings(
        str(folder), "cpu", weights="int8", threads=options.threads, share_weights=False
    )
    runner = Engine.load(settings).runner
    prompt = random.Random(0).choices(range(runner.config.vocab), k=PROMPT)
    blocks = range(blocks_for(PROMPT + DECODED))

    def ours(_: int) -> tuple[float, float]:
        start = time.perf_counter()
        runner.step([Segment(prompt, 0, blocks, 1)], [RowParams()])
        prefilled = time.perf_counter()
        for step in range(DECODED):
            runner.step([Segment([prompt[step]], PROMPT + step, blocks, 1)], [RowParams()])
        return PROMPT / (prefilled - start), DECODED / (time.perf_counter() - prefilled)

    sides = alternate(options.rounds, ours, lambda _: peer("rates", file, prompt, DECODED))
    for index, work in enumerate((f"Prefill of {PROMPT}", f"Decode after {PROMPT}")):
        yield row(work, shape, *([rates[index] for rates in side] for side in sides))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=FAMILIES, help="all by default")
    parser.add_argument("--peer", type=Path, default=Path("build/peer"), help="llama.cpp's venv")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    with llama_cpp(options) as peer:
        rows = [each for shape in options.shape or FAMILIES for each in race(shape, peer, options)]
    print("| Work | Shape | llamita | llama.cpp | Ratio | Range |\n|---|---|--:|--:|--:|--:|")
    for each in rows:
        print(f"| {' | '.join(each.cells())} |")
