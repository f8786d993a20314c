"""`--vary`: the same load against a server for each value of a setting, in alternating rounds."""

import argparse
import signal
from contextlib import AsyncExitStack
from dataclasses import dataclass, field

from llamita.kernels.errors import LlamitaError
from llamita.model.utils.progress import Progress
from llamita.server.commands.load.options import Run
from llamita.server.commands.load.prompt_file import Prompt
from llamita.server.commands.load.report import Measurement, report_of, summarize
from llamita.server.commands.load.servers import ServerProcess, Variant, serving
from llamita.server.commands.load.target import Target
from llamita.server.commands.load.traffic import measure, progress_of
from llamita.server.commands.output import FORMAT_VERSION, Json


@dataclass
class VariantRun:
    variant: Variant
    server: ServerProcess
    target: Target
    rounds: dict[int, list[Measurement]] = field(default_factory=dict)  # by the run's place


async def alternate(
    variants: list[Variant],
    runs: list[Run],
    file: list[Prompt],
    args: argparse.Namespace,
    sides: list[VariantRun],
) -> None:
    """Fills `sides` with whole rounds, so that they compare even if it is cut short."""
    async with AsyncExitStack() as stack:
        # SIGTERM then ends it as Ctrl-C does.
        usual = signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
        stack.callback(signal.signal, signal.SIGTERM, usual)
        # One at a time, since a server sizes its KV pool by the memory that is free.
        for variant in variants:
            server = await stack.enter_async_context(serving(variant))
            target = Target(server.url, server.key, None, args)
            await stack.enter_async_context(target.session)
            await target.identify()
            sides.append(VariantRun(variant, server, target))

        for place, run in enumerate(runs):
            with progress_of(run, args.rounds * len(sides)) as bar:
                for number in range(args.rounds):
                    # Every other round goes backwards, so that a drift in the machine's speed favours none.
                    order = sides[:: -1 if number % 2 else 1]
                    done = [await _measure(side, run, file, args, bar) for side in order]
                    for side, measurement in zip(order, done, strict=True):
                        side.rounds.setdefault(place, []).append(measurement)


async def _measure(
    side: VariantRun, run: Run, file: list[Prompt], args: argparse.Namespace, bar: Progress
) -> Measurement:
    """If the server has died, that is the error, and not the requests that failed."""
    try:
        measurement = await measure(side.target, run, file, args, bar)
    except LlamitaError:
        await side.server.check_after_failure()
        raise
    if any(reply.failure for reply in measurement.replies):
        await side.server.check_after_failure()
    return measurement


def comparison_of(sides: list[VariantRun], runs: list[Run], args: argparse.Namespace) -> Json:
    """Each variant is a report of its own, whose runs pool their rounds."""
    variants = []
    for side in sides:
        report = report_of(side.target, runs, list(map(_pooled, side.rounds.values())), args)
        for run, (place, rounds) in zip(report["runs"], side.rounds.items(), strict=True):
            run["rounds"] = [summarize([each]) for each in rounds]
            run["replies"] = (
                None if side is sides[0] else _agreement(rounds, sides[0].rounds[place])
            )
            again = _agreement(rounds[1:], rounds[:-1])
            if again["same"] < again["compared"]:
                run["notes"].append("Its own replies changed from one round to the next.")
        variants.append({"name": side.variant.name, "settings": side.variant.settings} | report)
    return {
        "format_version": FORMAT_VERSION,
        "rounds_planned": args.rounds,
        "completed": sum(each["completed"] for each in variants),
        "failed": sum(each["failed"] for each in variants),
        "variants": variants,
    }


def _pooled(rounds: list[Measurement]) -> Measurement:
    return Measurement(
        rounds[0].run,
        [reply for each in rounds for reply in each.replies],
        sum(each.seconds for each in rounds),
        sum(each.cpu_seconds for each in rounds),
    )


def _agreement(ours: list[Measurement], theirs: list[Measurement]) -> dict[str, int]:
    """Of the requests that both answered."""
    same = [
        reply.digest == other.digest
        for one, another in zip(ours, theirs, strict=True)
        for reply, other in zip(one.replies, another.replies, strict=True)
        if not (reply.failure or other.failure)
    ]
    return {"same": sum(same), "compared": len(same)}
