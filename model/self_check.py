"""Holds a runner's backends to torch's on a few small steps, so that a kernel that is wrong here never serves."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from statistics import median_high

import torch
from torch import Tensor

from llamita.kernels import reference
from llamita.kernels.batch import Segment
from llamita.kernels.dispatch.selection import Selection
from llamita.kernels.errors import LlamitaError
from llamita.kernels.layouts.paged import BLOCK, blocks_for
from llamita.kernels.ops import Sample
from llamita.kernels.recurrent import NO_SLOT, StateSlots
from llamita.kernels.sampling import RowParams
from llamita.model.capacity import Capacity
from llamita.model.encoder_runner import EncoderRunner
from llamita.model.runner import Runner
from llamita.model.warm_up import Turn

log = logging.getLogger(__name__)

# The rows of each sequence in each step. On a GPU, a step that repeats replays a graph.
STEPS = (
    *[(132,)] * 2,  # a long prompt, after which attention may split the context
    (24,),
    *[(1,)] * 3,
    # Several prompts. Rounding moves the logits of a sequence's first tokens far more.
    (0, *[23] * 8),
    (1, *[8] * 8),  # many decodes, with drafts
    *[(1, 3, 66)] * 2,  # a prompt beside decodes
    (1, 1, 4),
)
ENCODER_ROWS = (160, 24)
LOGIT_ROWS = 8  # of a segment
# The error of a typical row of logits, over their spread. On SmolLM2-135M, rounding activations to bf16 gives 0.013,
# rounding them to FP8 as `scaled_mm` does 0.085, and losing one term in 64 of a prefill's sums 0.39.
LIMIT, FP8_LIMIT = 0.1, 0.3
SAMPLINGS = [
    *(RowParams(1, top_k, top_p, 0, 0.3) for top_k, top_p in ((1, 1), (0, 1), (0, 0.6), (40, 0.9))),
    RowParams(1, 0, 1, 0, 0.3, True, True, True, 0, 1.5, 0.5, 0.25, top_logprobs=2),
]
CHAINED = ("gluon", "cublas")  # `triton` can stand in for these

Step = list[Segment]


class Refusal(LlamitaError):
    def __init__(self, failure: str, advice: str, kinds: Sequence[str]) -> None:
        super().__init__(f"{failure}. Use {advice}")
        self.failure, self.kinds = failure, kinds


def check_or_fall_back(
    runner: Runner | EncoderRunner, draft: Runner | None = None, turn: Turn = nullcontext
) -> None:
    """If a backend that `auto` chose fails, `triton` takes its place, for the draft model too."""
    while True:
        try:
            return (
                check(runner, turn) if isinstance(runner, Runner) else check_encoder(runner, turn)
            )
        except Refusal as refusal:
            if runner.device.fault():  # nothing can run in this process any more
                raise
            replaced = [kind for kind in refusal.kinds if runner.selection.avoid(kind, CHAINED)]
            if not replaced:
                raise
            log.warning("Using the slower triton kernels, because %s", refusal.failure)
            for kind in replaced:
                if draft:
                    draft.selection.avoid(kind, CHAINED)


def check(runner: Runner, turn: Turn = nullcontext) -> None:
    """Raises unless the runner agrees with the reference. It overwrites the first blocks of the KV pool."""
    steps = _steps(runner)
    _check_steps(runner, steps, turn)
    if runner.adapters:
        _check_steps(runner, [[each._replace(adapter=1) for each in step] for step in steps], turn)


def check_encoder(runner: EncoderRunner, turn: Turn = nullcontext) -> None:
    longest = min(ENCODER_ROWS[0], runner.max_context)
    selection = Selection(
        runner.device, runner.selection.format, "sdpa", "reference", runner.kv.format
    )
    capacity = Capacity(longest, 1, 1, longest, blocks_for(longest) * runner.kv.block_bytes / 2**20)
    twin = EncoderRunner(runner.model, selection, capacity)
    for length in (min(rows, longest) for rows in ENCODER_ROWS for _ in range(2)):
        segment = Segment(_random_tokens(runner, length), 0, range(blocks_for(length)), 0)
        with turn():
            expected = torch.from_numpy(twin.run([segment], [0] * length).states)
        with turn(), _blaming(runner, "attention", "linear"):
            found = torch.from_numpy(runner.run([segment], [0] * length).states)
        if (error := _error(found, expected, [[segment._replace(logits=length)]])) > _limit(runner):
            problem = f"its hidden states are off by {error:.0%} of the reference's"
            raise _refusal(runner, ["attention", "linear"], problem)


def _limit(runner: Runner | EncoderRunner) -> float:
    return FP8_LIMIT if "scaled_mm" in runner.selection.rules["linear"].names else LIMIT


def _random_tokens(runner: Runner | EncoderRunner, count: int, seed: int = 0) -> list[int]:
    seeded = torch.Generator().manual_seed(seed)
    return torch.randint(runner.config.vocab, (count,), generator=seeded).tolist()


def _check_steps(runner: Runner, steps: list[Step], turn: Turn) -> None:
    rules, limit = runner.selection.rules, _limit(runner)
    expected = _logits(_twin(runner, steps, "sdpa"), steps, turn)
    if not expected.isfinite().all():
        raise LlamitaError(
            "`model` gives logits that are not finite even on the reference backends, so it is damaged"
        )
    with _blaming(runner, "attention", "linear"):
        error = _error(_logits(runner, steps, turn), expected, steps)
    if error > limit:
        with _blaming(runner, "attention"):
            alone = _logits(_twin(runner, steps, str(rules["attention"])), steps, turn)
        kind = "attention" if _error(alone, expected, steps) > limit else "linear"
        raise _refusal(runner, [kind], f"its logits are off by {error:.0%} of the reference's")
    with turn(), _blaming(runner, "linear"):
        wrong = [params for params in SAMPLINGS if not _samples_right(runner, steps[0][0], params)]
    if wrong:
        raise _refusal(runner, ["linear"], "it draws other tokens than the reference")


def _steps(runner: Runner) -> list[Step]:
    """As much of STEPS as fits the runner."""
    capacity, kv = runner.capacity, runner.kv
    sequences = min(capacity.sequences, kv.slots or capacity.sequences, max(map(len, STEPS)))
    steps: list[Step] = [[] for _ in STEPS]
    blocks = range(0)
    for place in range(sequences):
        rows = [step[place] if place < len(step) else 0 for step in STEPS]
        room = min(runner.max_context, (kv.blocks - blocks.stop) * BLOCK)
        while sum(rows) > room:
            rows[rows.index(max(rows))] //= 2
        blocks = range(blocks.stop, blocks.stop + blocks_for(sum(rows)))
        tokens, start = _random_tokens(runner, sum(rows), place), 0
        for step, count in zip(steps, rows, strict=True):
            spare = capacity.logit_rows - sum(each.logits for each in step)
            end, logits = start + count, min(count, LOGIT_ROWS, spare)
            slots = StateSlots(place if start else NO_SLOT, {end: place})
            step += [Segment(tokens[start:end], start, blocks, logits, 0, slots)] if count else []
            start = end
    return [step for step in steps if step]


def _twin(runner: Runner, steps: Sequence[Step], attention: str) -> Runner:
    """On the reference's linear backend, and just large enough."""
    selection = Selection(
        runner.device, runner.selection.format, attention, "reference", runner.kv.format
    )
    segments, sequences = [segment for step in steps for segment in step], max(map(len, STEPS))
    context = max(segment.start + len(segment.tokens) for segment in segments)
    megabytes = max(segment.blocks[-1] + 1 for segment in segments) * runner.kv.block_bytes / 2**20
    rows, logit_rows = max(map(sum, STEPS)), sequences * LOGIT_ROWS
    capacity = Capacity(rows, logit_rows, sequences, context, megabytes, slots=sequences)
    return Runner(runner.model, selection, capacity, runner.adapters)


def _logits(runner: Runner, steps: Sequence[Step], turn: Turn) -> Tensor:
    logits = []
    for step in steps:
        with turn():
            logits.append(runner.logits(step))
    return torch.cat(logits)


def _error(logits: Tensor, expected: Tensor, steps: Sequence[Step]) -> float:
    """In the worst kind of row. It takes the median, since rounding alone can move a single one far."""
    errors = ((logits - expected).std(dim=1) / expected.std(dim=1)).nan_to_num(torch.inf, torch.inf)
    remaining = iter(errors.tolist())
    by_kind: dict[object, list[float]] = defaultdict(list)
    for step in steps:
        for segment in step:
            kind = len(step), len(step[-1].tokens), len(segment.tokens) > LOGIT_ROWS
            by_kind[kind] += islice(remaining, segment.logits)
    return max(median_high(each) for each in by_kind.values() if each)


def _samples_right(runner: Runner, step: Segment, params: RowParams) -> bool:
    # With no state before it, so it repeats.
    step = step._replace(tokens=step.tokens[:1], logits=1, state=None)
    tables, batch = runner.sampler.tables, runner.batch
    history = _random_tokens(runner, tables.vocab)
    tables.start(0, history, len(history) // 2, (), dict.fromkeys(history[:99], 2))
    tables.set_masks({0: b"\x6d" * tables.width})
    result = runner.run_segments([step], [params])
    runner.logits([step])  # a head in two stages left most as bounds
    plain = Sample(runner.network.logits[:1], batch)
    for op in runner.sampler.ops(plain, params.penalized, params.scored):
        reference.Reference(runner.device).bind(op)()
    if scores := result.logprobs[0]:
        found = [scores.chosen, *(logprob for _, logprob in scores.top)]
        if not torch.allclose(batch.logprobs.device[0, :5:2].cpu(), torch.tensor(found), atol=0.01):
            return False
    return [int(batch.sampled.device[0])] == result.tokens


@contextmanager
def _blaming(runner: Runner | EncoderRunner, *kinds: str) -> Iterator[None]:
    """A first launch is where a missing compiler, or a kernel that this GPU cannot run, shows."""
    try:
        yield
    except LlamitaError:
        raise
    except Exception as error:
        raise _refusal(runner, kinds, f"{type(error).__name__}: {error}") from error


def _refusal(runner: Runner | EncoderRunner, kinds: Sequence[str], problem: str) -> Refusal:
    selection, advice = runner.selection, []
    used = {kind: selection.rules[kind].names for kind in kinds}
    for kind, names in used.items():
        spares = ["triton"] if set(names) & set(CHAINED) else []
        spares += ["sdpa", "naive"] if kind == "attention" else ["reference"]
        usable = [name for name in spares if not selection.unavailable(kind, name)]
        advice += [f"`{kind}`={name}" for name in usable if (name,) != names][:1]
    backends = " or ".join(f"the {', '.join(names)} {kind} backend" for kind, names in used.items())
    failure = f"{backends} failed its self-check on {runner.device.name}: {problem}"
    return Refusal(failure, " with ".join(advice) or "`device`=cpu", kinds)
