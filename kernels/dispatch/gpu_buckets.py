"""On a GPU each bucket costs a graph, so sizes are told apart only where that saves time."""

from llamita.kernels.ops import Mix, StepShape
from llamita.kernels.sizes import (
    FEW_LOGIT_ROWS,
    MANY_ROWS,
    MIN_CONTEXT_BUCKET,
    power_of_four,
    quarter_octave,
)


def gpu_bucket(step: StepShape, bucket: StepShape, fine_rows: bool, longest: int) -> StepShape:
    rows = quarter_octave(step.rows) if fine_rows else bucket.rows
    assert step.mix
    decodes, prompts = step.mix.short_rows, step.mix.prompts
    most = max(step.logit_rows, decodes, prompts, FEW_LOGIT_ROWS)
    few = min(power_of_four(most), rows)
    if rows <= Mix.FEW_ROWS:
        mix = None
    elif not prompts:
        mix = Mix(rows, 0)
    else:
        mix = Mix(0, 1) if (decodes, prompts) == (0, 1) else Mix(few, few)
    late_prompt = step.needs_gather and bucket.context > MIN_CONTEXT_BUCKET
    context = longest if rows > MANY_ROWS or late_prompt else bucket.context
    return StepShape(rows, few if step.needs_gather else rows, context, step.needs_gather, mix)
