"""Faults in a real server's steps. As a script, this is `llamita serve` with a runner that obeys an order file."""

import json
import sys
import time
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def serving_with_faults(folder, **settings):
    from servers import serving

    with serving((sys.executable, "-P", __file__, folder), **settings) as server:
        server.orders = folder
        yield server


@contextmanager
def fault(server, kind, position=1):
    """Strikes the first step that computes this many tokens of a sequence. Yields a test of whether it has."""
    order, struck = server.orders / "order", server.orders / f"struck-{position}"
    draft = order.with_suffix(".draft")
    draft.write_text(json.dumps([kind, position]))
    draft.rename(order)
    for earlier in set(server.orders.glob("struck*")) - {struck}:
        earlier.unlink()  # releases a step that an enclosing fault holds
    try:
        yield struck.exists
    finally:
        order.unlink(missing_ok=True)
        struck.unlink(missing_ok=True)


def obey(folder):
    from llamita.kernels.device import Device
    from llamita.model.runner import Runner

    order, real_launch, real_finish = folder / "order", Runner._launch, Runner.finish

    def strike(chunks, *kinds):
        try:
            kind, position = json.loads(order.read_text())
        except FileNotFoundError:
            return None, None, None
        victim = next((chunk for chunk in chunks if chunk.start + len(chunk.tokens) >= position), None)
        return (kind, victim, order.rename(folder / f"struck-{position}")) if victim and kind in kinds else (None,) * 3

    def launch(runner, chunks, plans):
        if victim := strike(chunks, "nan")[1]:
            for layer in runner.kv.layers:
                layer.values[victim.blocks, :, :, : layer.head_dim] = float("nan")
        real_launch(runner, chunks, plans)

    def lose(device):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nSome advice on debugging")

    def finish(runner, draws, following=()):
        kind, _, struck = strike(runner.under_way.chunks, "hold", "raise", "die", "lose")
        match kind:
            case "hold":
                while struck.exists():
                    time.sleep(0.002)
            case "raise":
                raise RuntimeError("an injected fault")
            case "die":
                raise SystemExit("an injected death")
            case "lose":  # as CUDA does, from a kernel's fault on
                Device.synchronize = lose
                lose(runner.device)
        return real_finish(runner, draws, following)

    Runner._launch, Runner.finish = launch, finish


if __name__ == "__main__":
    from llamita.server.cli import main

    obey(Path(sys.argv[1]))
    sys.exit(main(["serve"]))
