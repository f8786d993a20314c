"""transformers in bf16, in this process: a slow decoder, but its prefill is oneDNN's matrix product."""

import time
from argparse import Namespace
from collections.abc import Iterator

import torch

from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import llamita, stream
from llamita.model.sources.hub import locate
from llamita.server.settings import Settings


def prefill(options: Namespace) -> Iterator[Row]:
    from transformers import LlamaForCausalLM  # it takes seconds to import

    torch.set_num_threads(options.threads)
    model = LlamaForCausalLM.from_pretrained(locate(Settings.model), dtype=torch.bfloat16)

    @torch.inference_mode()
    def peer(_: int) -> float:
        tokens = torch.randint(model.config.vocab_size, (1, 512))
        start = time.perf_counter()
        model(tokens, logits_to_keep=1)
        return 512 / (time.perf_counter() - start)

    with llamita(options.threads) as server:
        rates = alternate(
            options.rounds,
            lambda number: stream(server, 512, number, ignore_eos=True).prefill,
            peer,
        )
    yield row("Prefill of 512", "transformers bf16", *rates)
