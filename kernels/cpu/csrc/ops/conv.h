// A short causal filter on each channel. A task takes a strip of the channels through all of one sequence's rows.
#pragma once

namespace conv {

constexpr int kStrip = 512, kMaxTaps = 8;

inline int64_t strips(const Args& op) { return ceil_div(op.outputs, kStrip); }

inline Scratch scratch(const Args& op) { return {4 * op.taps * kStrip}; }

// The filter is in `scale`. Scratch is a ring of the latest inputs.
inline void run(const Args& op, int64_t task, Worker& worker) {
    const int64_t sequence = task / strips(op), first = task % strips(op) * kStrip;
    const int64_t channels = op.outputs, size = std::min<int64_t>(kStrip, channels - first), taps = op.taps;
    const auto saved = [&](int64_t index, int64_t tap) {
        return op.state + index * op.state_stride + tap * channels + first;
    };
    float* lines[kMaxTaps];  // oldest first
    for (int64_t tap = 0; tap < taps; ++tap) lines[tap] = worker.floats() + tap * kStrip;
    for (int64_t tap = 0, source = op.state_sources[sequence]; tap + 1 < taps; ++tap) {
        if (source < 0) std::memset(lines[tap], 0, 4 * size);
        else std::memcpy(lines[tap], saved(source, tap), 4 * size);
    }

    const float *filter = op.scale + first, *bias = op.bias ? op.bias + first : nullptr;
    const bool gated = op.gated;
    for (int64_t row = op.query_start[sequence], end = op.query_start[sequence + 1]; row < end; ++row) {
        const float* x = op.x + row * op.x_stride + first;
        float* out = op.out + row * channels + first;
        const int64_t ahead = row + 2 < end ? 2 * op.x_stride : 0;
        for (int64_t i = 0; i < size; i += kLanes) {
            const int64_t left = size - i;
            prefetch(x + ahead + i);
            Floats input = load_part(x + i, left), sum = bias ? load_part(bias + i, left) : Floats{};
            if (gated) {
                prefetch(x + ahead + channels + i), prefetch(x + ahead + 2 * channels + i);
                input *= load_part(x + 2 * channels + i, left);
            }
            store(lines[taps - 1] + i, input);
            for (int64_t tap = 0; tap < taps; ++tap)
                sum = fma(load_part(lines[tap] + i, left), load_part(filter + tap * channels + i, left), sum);
            store_part(out + i, gated ? sum * load_part(x + channels + i, left) : silu(sum), left);
        }
        float* oldest = lines[0];
        for (int64_t tap = 0; tap + 1 < taps; ++tap) lines[tap] = lines[tap + 1];
        lines[taps - 1] = oldest;
        for (int64_t tap = 0; op.state_saves[row] >= 0 && tap + 1 < taps; ++tap)
            std::memcpy(saved(op.state_saves[row], tap), lines[tap], 4 * size);
    }
}

}  // namespace conv
