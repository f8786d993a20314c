"""LoRA adapters that each row of a step chooses among. They are further ops beside the base's products."""

from dataclasses import dataclass, replace

from torch import Tensor

from llamita.kernels.batch import Batch
from llamita.kernels.layouts.factors import Factors
from llamita.kernels.layouts.weights import Weight
from llamita.kernels.ops import Gate, Linear, LowRank, Op


@dataclass(frozen=True)
class Adapters:
    sizes: dict[str, int]  # in bytes, by name
    factors: dict[Weight, Factors]  # for each matrix that any of them changes
    room: Tensor  # bytes, for a step's product before its gate

    def number(self, name: str) -> int:
        """0 is the base."""
        return 1 + list(self.sizes).index(name)

    def add_to(self, ops: list[Op], batch: Batch) -> list[Op]:
        adapted: list[Op] = []
        for op in ops:
            if isinstance(op, Linear) and op.weight in self.factors:
                adapted += self._adapt(op, batch)
            else:
                adapted.append(op)
        return adapted

    def _adapt(self, op: Linear, batch: Batch) -> list[Op]:
        choices = batch.adapters if op.live is batch.rows else batch.logit_adapters
        low_rank = LowRank(op.x, self.factors[op.weight], choices, op.out, op.live, op.norm)
        if op.epilogue != "swiglu" and op.epilogue != "geglu":
            return [op, low_rank]
        rows, width = len(op.out), op.weight.outputs
        whole = self.room.view(op.out.dtype)[: rows * width].view(rows, width)
        product = replace(op, out=whole, epilogue="store")
        return [product, replace(low_rank, out=whole), Gate(whole, op.out, op.live, op.epilogue)]
