// Penalties, bias and masks. A task is one row.
#pragma once

namespace process {

constexpr int32_t kIsEnd = 2, kOnce = 4;  // in the counts; see token_tables.py
constexpr float kDiscouraged = -1e9f;

// A row of Batch.processing.
struct Settings {
    float penalized, masked, scored, sequence, repetition_penalty, presence_penalty, frequency_penalty, below_min_tokens,
        first_draft, drafts, top_logprobs, target;
};

INLINE Settings settings_of(const Args& op, int64_t row) {
    return load<Settings>(op.processing + row * sizeof(Settings) / sizeof(float));
}

INLINE Floats penalize(const Args& op, const Settings& settings, int64_t token, Floats logits) {
    const int64_t at = int64_t(settings.sequence) * op.table_stride + token;
    const int32_t* drafts = op.drafts + int64_t(settings.first_draft);
    Ints entries = load<Ints>(op.counts + at);
    for (int i = 0; i < int(settings.drafts); ++i) entries += (lane_numbers() + int32_t(token) == drafts[i]) & kOnce;

    const Floats counts = to_floats(entries / kOnce);
    const Floats penalty = (entries & ~kIsEnd) != 0 ? splat(settings.repetition_penalty) : splat(1);
    Floats added = load(op.logit_bias + at);
    added = counts > 0 ? added - settings.presence_penalty - settings.frequency_penalty * counts : added;
    if (settings.below_min_tokens) added = (entries & kIsEnd) != 0 ? splat(kDiscouraged) : added;
    return (logits > 0 ? logits / penalty : logits * penalty) + added;
}

// Writes these tokens of a row of `out`, from that row of `logits`, which may be the same.
INLINE void tokens(const Args& op, int64_t row, const float* logits, int64_t first, int64_t end) {
    const Settings settings = settings_of(op, row);
    const uint32_t* mask = op.masks + row * (op.table_stride / 32);
    float* out = op.out + row * op.outputs;
    for (int64_t token = first; token < end; token += kLanes) {
        Floats values = load_part(logits + token, end - token);
        if (settings.penalized) values = penalize(op, settings, token, values);
        if (settings.masked) {
            const Words bits = (Words{} + (mask[token / 32] >> token % 32)) >> Words(lane_numbers());
            values = (bits & 1) != 0 ? values : values - INFINITY;  // NaN stays NaN
        }
        store_part(out + token, values, end - token);
    }
}

inline void run(const Args& op, int64_t row) { tokens(op, row, op.x + row * op.x_stride, 0, op.outputs); }

}  // namespace process
