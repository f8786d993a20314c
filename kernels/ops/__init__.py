"""The ops that a model is written in, and the backends that run them."""

from llamita.kernels.ops.backend import Backend, Op
from llamita.kernels.ops.llama import (
    GATED,
    Attention,
    Embed,
    Gated,
    Gather,
    Linear,
    Mix,
    Norm,
    ProcessLogits,
    RopeStore,
    Sample,
    StepShape,
    TopLogprobs,
)
from llamita.kernels.ops.others import (
    AddNorm,
    AddRows,
    Conv,
    DeltaRule,
    Gate,
    LayerNorm,
    LowRank,
    SigmoidGate,
)
from llamita.kernels.program import Launch

__all__ = [
    "GATED",
    "AddNorm",
    "AddRows",
    "Attention",
    "Backend",
    "Conv",
    "DeltaRule",
    "Embed",
    "Gate",
    "Gated",
    "Gather",
    "Launch",
    "LayerNorm",
    "Linear",
    "LowRank",
    "Mix",
    "Norm",
    "Op",
    "ProcessLogits",
    "RopeStore",
    "Sample",
    "SigmoidGate",
    "StepShape",
    "TopLogprobs",
]
