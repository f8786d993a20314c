"""Which slot each sequence's recurrent layers read their state from, and which they save it to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

NO_SLOT = -1


class StateSlots(NamedTuple):
    source: int  # NO_SLOT starts from zeros
    saves: Mapping[int, int]  # a slot for the state after so many tokens. One may be the source


class StateTable(NamedTuple):
    """The arrays of a batch that it writes and reads."""

    slots: int  # in the pool
    sources: NDArray[np.int32]  # by sequence
    saves: NDArray[np.int32]  # by row
    query_start: NDArray[np.int32]
    cached: NDArray[np.int32]

    def fill(self, states: Sequence[StateSlots | None]) -> None:
        """A sequence that names none keeps its state in the slot of its place in the step."""
        rows = self.query_start[: len(states) + 1].tolist()
        self.saves[: rows[-1]] = NO_SLOT
        for place, start in enumerate(self.cached[: len(states)].tolist()):
            end = start + rows[place + 1] - rows[place]
            source, saves = states[place] or (place if start else NO_SLOT, {end: place})
            if not NO_SLOT <= source < self.slots:
                raise ValueError("a state is outside the pool")
            self.sources[place] = source
            for tokens, slot in saves.items():
                if not (start < tokens <= end and 0 <= slot < self.slots):
                    raise ValueError("a state is outside the pool, or is saved outside its segment")
                self.saves[rows[place] + tokens - start - 1] = slot
