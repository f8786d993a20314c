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

    order, real_start, real_sample = folder / "order", Runner._start, Runner.sample

    def strike(runner, *kinds):
        """The kind, the victim's blocks, and the file that says that it has struck."""
        try:
            kind, position = json.loads(order.read_text())
        except FileNotFoundError:
            return None, None, None
        victims = [
            blocks.tolist() for _, end, blocks in runner.batch.per_sequence() if end >= position
        ]
        if victims and kind in kinds:
            return kind, victims[0], order.rename(folder / f"struck-{position}")
        return None, None, None

    def start(runner, plans):
        if blocks := strike(runner, "nan")[1]:
            for layer in runner.kv.layers:
                layer.scales[blocks, :, 1] = float("nan")  # those of the values
        return real_start(runner, plans)

    def lose(device):
        raise RuntimeError(
            "CUDA error: an illegal memory access was encountered\nSome advice on debugging"
        )

    def sample(runner, masks=None, staged=None):
        kind, _, struck = strike(runner, "hold", "raise", "die", "lose")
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
                lose(None)
        return real_sample(runner, masks, staged)

    Runner._start, Runner.sample = start, sample


if __name__ == "__main__":
    from llamita.server.cli import main

    obey(Path(sys.argv[1]))
    sys.exit(main(["serve"]))
