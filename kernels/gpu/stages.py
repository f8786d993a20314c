"""Groups a run of ops into the stages that a GPU backend may fuse: each product, with the ops that finish it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from llamita.kernels.ops import Gate, Linear, LowRank, Op, RopeStore


class Product(NamedTuple):
    op: Linear
    low_rank: LowRank | None = None  # on the same input and output
    gate: Gate | None = None
    rope: RopeStore | None = None

    @property
    def ops(self) -> list[Op]:
        return [each for each in (self.op, self.low_rank, self.gate, self.rope) if each]

    @property
    def gated(self) -> Linear:
        """The product with any gate as its epilogue."""
        gate = self.gate
        return replace(self.op, out=gate.out, epilogue=gate.epilogue) if gate else self.op


Stage = Product | Op


def into_stages(ops: Sequence[Op]) -> list[Stage]:
    stages: list[Stage] = []
    for op in ops:
        last = stages[-1] if stages else None
        if isinstance(op, Linear):
            stages.append(Product(op))
        elif isinstance(last, Product) and (longer := _extended(last, op)):
            stages[-1] = longer
        else:
            stages.append(op)
    return stages


def same(first: Tensor, second: Tensor) -> bool:
    """Whether they are the same rows of one buffer."""
    same_size = len(first) == len(second) and first.nbytes == second.nbytes
    return same_size and first.data_ptr() == second.data_ptr()


def _extended(product: Product, op: Op) -> Product | None:
    out, epilogue = product.op.out, product.op.epilogue
    if product.gate or product.rope:
        return None
    match op:
        case LowRank() if epilogue in ("store", "add") and not product.low_rank:
            if same(op.out, out) and same(op.x, product.op.x):
                return product._replace(low_rank=op)
        case Gate() if epilogue == "store" and same(op.x, out):
            return product._replace(gate=op)
        case RopeStore() if epilogue == "store" and same(op.qkv, out):
            return product._replace(rope=op)
    return None
