"""The tile tables, and which tile and how many splits an op gets. A config is named like `16x64x128/4`."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from typing import NamedTuple

from llamita.kernels.device import Device

DECODE_ROWS = 16  # the smallest tile that tl.dot takes everywhere
# Up to here a step has too few tiles to fill a GPU, so the summed dimension may be split.
SPLIT_ROWS = 128
BUSY_WARPS = 7  # on average: nearly two for each of a processor's four schedulers, so one works while one waits


class Tile(NamedTuple):
    shape: tuple[int, ...]
    warps: int
    stages: int
    splits: int = 1

    @property
    def name(self) -> str:
        return f"{'x'.join(map(str, self.shape))}/{self.splits}"

    def options(self, device: Device) -> dict[str, int]:
        # An AMD compute unit has 64 KB of shared memory, which holds fewer stages.
        stages = 2 if device.arch.startswith("gfx") else self.stages
        return {"num_warps": self.warps, "num_stages": stages}


# By the most rows in the class, largest tile first. All fit the 99 KB of shared memory that the smaller GPUs have.
LINEAR = {  # rows x outputs x inputs
    DECODE_ROWS: (Tile((16, 128, 128), 4, 3), Tile((16, 64, 128), 4, 4)),
    SPLIT_ROWS: (Tile((64, 64, 128), 4, 3), Tile((32, 64, 128), 4, 4)),
    inf: (Tile((128, 128, 64), 8, 3), Tile((64, 128, 64), 4, 4)),
}
ATTENTION = {  # (token, query head) pairs x keys
    SPLIT_ROWS: (Tile((16, 64), 4, 5),),
    inf: (Tile((128, 64), 8, 3), Tile((64, 64), 4, 3)),
}


def candidates(table: Mapping[float, tuple[Tile, ...]], rows: int, most_splits: int) -> list[Tile]:
    tiles = next(tiles for limit, tiles in table.items() if rows <= limit)
    counts = [count for count in (2, 4, 8, 16) if rows <= SPLIT_ROWS and count <= most_splits]
    return [tile._replace(splits=count) for count in (1, *counts) for tile in tiles]


def choose(
    tiles: Sequence[Tile], config: str | None, programs: Callable[[Tile], int], device: Device
) -> Tile:
    """The named config. By default, the fewest splits and then the largest tile that keep every processor busy."""
    if config is not None:
        return {tile.name: tile for tile in tiles}[config]
    wanted = BUSY_WARPS * device.processors
    return next(
        (tile for tile in tiles if programs(tile) * tile.splits * tile.warps >= wanted), tiles[-1]
    )
