"""What HTTP, a second server, the int8 KV, an instruction set and speculation each cost or gain."""

import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from benchmarks.rounds import Row, alternate, row
from benchmarks.servers import OUTPUT_TOKENS, SAMPLING, Server, llamita, prompt, stream
from llamita.kernels.cpu.backend import Native
from llamita.kernels.device import probe
from llamita.server.engine import Engine, SamplingParams
from llamita.server.requests.figures import report
from llamita.server.settings import Settings

LARGEST = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LETTER = (
    "Dear Ms Okafor, thank you for you're letter of 3 March. The replacement pump left our warehouse in Leeds on "
    "Monday and should reach the site by Friday. Our engineer will call ahead to arrange a time for the fitting, which "
    "takes about two hours. Please keep the old pump, since we would like to find out why it's bearing failed so early."
)
CODE = """def load_orders(path):
    orders = []
    with open(path) as file:
        for line in file:
            number, customer, quantity, price = line.strip().split(",")
            orders.append({"number": int(number), "customer": customer, "total": int(quantity) * float(price)})
    return sorted(orders, key=lambda order: order["total"], reverse=True)
"""
COPYING = {
    "Editing a letter": f"Fix the spelling in this letter, and give the whole letter back:\n\n{LETTER}",
    "Editing code": f"Rename the function to read_orders, and show the code:\n\n{CODE}",
    "Quoting": f"{LETTER}\n\nQuote the sentence about the engineer word for word.",
}
PROSE = (
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "What should I see on a weekend in Lisbon?",
)


def http(options: Namespace) -> Iterator[Row]:
    engine = Engine.load(Settings(device="cpu", threads=options.threads, speculate="off"))

    def in_process(number: int) -> float:
        sequence = engine.generate(
            prompt(512, number), SamplingParams(seed=number, ignore_eos=True, **SAMPLING)
        )
        return report([sequence], engine.runner)["timings"]["predicted_per_second"]

    with llamita(options.threads) as server:
        rates = alternate(options.rounds, partial(_decode, server), in_process)
    yield row("Decode after 512", "itself in process", *rates)


def int8_kv(options: Namespace) -> Iterator[Row]:
    """Every round has the same prompt, which only the first has to compute."""
    big = partial(llamita, options.threads, model=LARGEST, weights="int4", prefix_cache=True)

    def decode(server: Server, _: int) -> float:
        return stream(server, 4096, 0, 32, ignore_eos=True).decode

    with big(kv_format="int8") as eight, big(kv_format="bf16") as sixteen:
        rates = alternate(options.rounds, partial(decode, eight), partial(decode, sixteen))
    yield row("Decode after 4,096, 1.7B in int4, int8 KV", "itself with bf16 KV", *rates)


def instruction_sets(options: Namespace) -> Iterator[Row]:
    isas = [isa for isa in Native(probe("cpu")).isas if isa != "portable"]
    with ExitStack() as running:
        servers = [
            running.enter_context(llamita(options.threads, weights="int8", isa=isa)) for isa in isas
        ]
        runs = alternate(
            options.rounds, *(partial(stream, each, 512, ignore_eos=True) for each in servers)
        )
    for phase, work in (("prefill", "Prefill of"), ("decode", "Decode after")):
        *others, last = ([getattr(run, phase) for run in side] for side in runs)
        for isa, rates in zip(isas, others, strict=False):
            yield row(f"{work} 512 in int8, {isa}", f"itself with {isas[-1]}", rates, last)


def two_servers(options: Namespace) -> Iterator[Row]:
    def together(servers: Sequence[Server], number: int) -> float:
        prompt(128, number)  # not on the clock
        start = time.perf_counter()
        with ThreadPoolExecutor() as clients:
            list(
                clients.map(
                    lambda server: [stream(server, 128, number, ignore_eos=True) for _ in range(2)],
                    servers,
                )
            )
        return 2 * len(servers) * OUTPUT_TOKENS / (time.perf_counter() - start)

    with llamita(options.threads) as first, llamita(options.threads) as second:
        rates = alternate(
            options.rounds, partial(together, [first, second]), partial(together, [first])
        )
    yield row("Two servers on the same cores", "one alone", *rates)


def speculation(options: Namespace) -> Iterator[Row]:
    def chat(server: Server, questions: Sequence[str], temperature: float, number: int) -> float:
        tokens = milliseconds = 0
        for question in questions:
            body = {"messages": [{"role": "user", "content": question}], "seed": number, **SAMPLING}
            timings = server.http.post(
                "/v1/chat/completions", json=body | {"temperature": temperature}
            ).json()["timings"]
            tokens, milliseconds = (
                tokens + timings["predicted_n"] - 1,
                milliseconds + timings["predicted_ms"],
            )
        return 1000 * tokens / milliseconds

    copying = [(f"{name}, greedy", [question], 0) for name, question in COPYING.items()]
    with llamita(options.threads, speculate="auto") as on, llamita(options.threads) as off:
        for work, questions, temperature in (*copying, ("Free prose", PROSE, 0.8)):
            rates = alternate(
                options.rounds, *(partial(chat, side, questions, temperature) for side in (on, off))
            )
            yield row(f"{work}, with speculation", "itself without", *rates)


def _decode(server: Server, number: int) -> float:
    return stream(server, 512, number, ignore_eos=True).decode
