// How a key or a query of the int8 KV becomes codes: balanced, rotated and rounded, as in layouts/paged.py.
#pragma once

#include "rotate.h"

// A step is four neighbouring inputs. A short sum adds the first two, or the last two, of four steps.
constexpr int kHeadSumSteps = 4;

struct CodeLimits {
    float largest, pair, length;  // of a code, of the sum of a step's first or last two, and of a short sum's codes
};

// `head(i)` gives the inputs from i on. `buffer` holds two padded heads.
INLINE const float* rotate_head(const Args& op, float* buffer, auto head) {
    const int64_t width = padded_head_dim(op);
    for (int64_t i = 0; i < width; i += kLanes) store(buffer + i, head(i) * rotation_scale(width));
    return rotate(buffer, width, op.mix);
}

// The least scale in which the head keeps to the limits. NaN if any value is not finite.
INLINE float head_scale(const float* x, int64_t width, CodeLimits limits) {
    Floats largest = splat(1e-15f), pair = {}, longest = {}, total = {};
    for (int64_t first = 0; first < width; first += 4 * kHeadSumSteps) {
        Floats squares = {};
        UNROLL for (int i = 0; i < 4 * kHeadSumSteps; i += kLanes) {
            const Floats value = load(x + first + i);
            largest = max(abs(value), largest), squares = fma(value, value, squares);
            if (limits.pair < INFINITY) pair = max(abs(value + exchange<1>(value)), pair);
        }
        longest = max(add_lanes<kLanes, 4>(squares + exchange<1>(squares)), longest), total += squares;
    }
    const float by_size = max_of(max(largest * (1 / limits.largest), pair * (1 / limits.pair)));
    const float by_length = limits.length < INFINITY ? std::sqrt(max_of(longest)) / limits.length : 0;
    return std::max(by_size, by_length) + sum_of(total) * 0;
}
