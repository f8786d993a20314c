"""A Llama with random weights and odd sizes, small enough to build for each case."""

from llamita.kernels.device import probe
from llamita.kernels.dispatch.selection import Selection
from llamita.model.config import Config
from llamita.model.runner import Capacity, Runner
from llamita.model.sources.checkpoint import RandomWeights

SMALL = Config(vocab=75, hidden=72, intermediate=300, layers=2, heads=6, kv_heads=2, head_dim=24, max_context=1024)
BLOCK_MEGABYTES = 2 * 2 * 2 * 32 * 32 * 2 / 2**20


def small_runner(format="fp8", isa="auto", threads=2, attention="auto", linear="auto", blocks=256, **capacity):
    selection = Selection(probe("cpu", threads, isa), format, attention, linear)
    return Runner(RandomWeights(SMALL), selection, Capacity(kv_megabytes=blocks * BLOCK_MEGABYTES, **capacity))
