"""Alternating runs, and the row of the table that they give."""

import sys
import time
from collections.abc import Callable, Iterable
from statistics import median
from typing import Any, NamedTuple


class Row(NamedTuple):
    work: str
    against: str
    unit: str
    ours: list[float]  # a figure for each round
    theirs: list[float]

    def cells(self) -> list[str]:
        ratios = [ours / theirs for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        figures = (
            f"{median(side):,.{int(median(side) < 100)}f} {self.unit}"
            for side in (self.ours, self.theirs)
        )
        return [
            self.work,
            self.against,
            *figures,
            f"{median(ratios):.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
        ]


def row(
    work: str, against: str, ours: Iterable[float], theirs: Iterable[float], unit: str = "tok/s"
) -> Row:
    result = Row(work, against, unit, list(ours), list(theirs))
    print(*result.cells(), sep=" | ", file=sys.stderr)
    return result


def alternate(rounds: int, *sides: Callable[[int], Any]) -> list[list[Any]]:
    """Each side's results, by round. Round 0 only warms up, and every other round runs the sides backwards."""
    results: list[list[Any]] = [[] for _ in sides]
    for number in range(rounds + 1):
        for side, kept in list(zip(sides, results, strict=True))[:: -1 if number % 2 else 1]:
            time.sleep(0.2)  # so that the last side's threads have stopped spinning
            kept.append(side(number))
    return [kept[1:] for kept in results]
