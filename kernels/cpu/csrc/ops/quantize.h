// From a row of activations to the operands of a linear op on rotated weights: balanced, rotated and rounded to int8.
#pragma once

namespace integer {

// The weights of a slab stay in L1 while every row of a block passes over them. AVX-512 reads whole lines in order,
// which L2 serves fast enough, so it gains more from the fewer passes of a longer slab.
constexpr int kSlabRuns = kLanes == 16 ? 24 : 8, kSlabSteps = kSlabRuns * kRunSteps;

// How many steps are added in 16 bits before they are widened, where sums are that short. Narrow codes have small
// levels, and can bear coarser operands.
constexpr int sum_steps(int bits) { return !ByteDot::kShortSums ? kRunSteps : bits == 8 ? 4 : bits == 6 ? 8 : 16; }

// No short sum may overflow. A pair of operands stays within 32767 / (2 * kZero). The operands of one sum have a length
// of at most 172, against at most 190 for its weights. These leave room for rounding.
constexpr float kLargest = 127, kLargestPair = 135, kLongest = 169;

// One row's share of a slab. A step is four inputs, which lie kGroup / 4 apart.
struct Operands {
    uint32_t steps[kSlabSteps];
    uint32_t starts[kSlabSteps / 4];  // of short sums: minus what kZero adds to each half
};

struct Row {
    float scale;
    int32_t start;  // of long sums: minus what kZero adds
};

INLINE Floats load_steps(const float* x, uint64_t step, int input) {
    constexpr int kApart = kGroup / 4;
    return load(x + step / kApart * kGroup + step % kApart + input * kApart);
}

// The least scale in which the row keeps to the limits. NaN if any value is not finite.
template <int kSumSteps, int kStepsAtOnce = std::max(kLanes, kSumSteps)>
INLINE float least_scale(const float* x, int64_t steps) {
    Floats largest = {}, pair = {}, longest = {}, total = {};
    for (int64_t first = 0; first < steps; first += kStepsAtOnce)
        UNROLL for (int half = 0; half < 4; half += 2) {
            Floats squares = {};
            UNROLL for (int i = 0; i < kStepsAtOnce; i += kLanes) {
                const Floats a = load_steps(x, first + i, half), b = load_steps(x, first + i, half + 1);
                largest = max(max(abs(a), abs(b)), largest), pair = max(abs(a + b), pair);
                squares += fma(a, a, b * b);
            }
            longest = max(add_lanes<kSumSteps>(squares), longest), total += squares;
        }
    float scale = std::max(max_of(largest) / kLargest, 1e-18f);
    if (ByteDot::kShortSums)
        scale = std::max({scale, max_of(pair) / kLargestPair, std::sqrt(max_of(longest)) / kLongest});
    return scale + sum_of(total) * 0;
}

// `buffer` holds two padded rows. The row's slabs lie `slab_stride` apart.
template <int kSumSteps, int kStepsAtOnce = std::max(kLanes, kSumSteps)>
Row quantize_row(const Args& op, const float* x, float* buffer, Operands* to, int64_t slab_stride) {
    const int64_t inputs = op.inputs, width = round_up(inputs, kGroup);
    const float *gain = op.gain, *balance = op.balance;
    const int64_t whole = inputs / kLanes * kLanes;
    if (gain) for (int64_t i = 0; i < whole; i += kLanes) store(buffer + i, load(x + i) * load(balance + i) * load(gain + i));
    else for (int64_t i = 0; i < whole; i += kLanes) store(buffer + i, load(x + i) * load(balance + i));
    for (int64_t i = whole; i < width; i += kLanes) {
        const Floats value = load_part(x + i, inputs - i) * load(balance + i);
        store(buffer + i, gain ? value * load_part(gain + i, inputs - i) : value);
    }
    const float* rotated = rotate(buffer, width, op.mix);
    const float scale = least_scale<kSumSteps>(rotated, width / 4), inverse = 1 / scale;

    Words total = {};
    for (uint64_t first = 0; first < uint64_t(width) / 4; first += kStepsAtOnce) {
        Operands& slab = to[first / kSlabSteps * slab_stride];
        Words halves = {};  // the sum of each step's first pair, plus 2^16 times that of its second
        UNROLL for (int i = 0; i < kStepsAtOnce; i += kLanes) {
            Words q[4];
            UNROLL for (int j = 0; j < 4; ++j) q[j] = Words(to_ints(load_steps(rotated, first + i, j) * inverse));
            const Words packed = (q[0] & 255) | (q[1] & 255) << 8 | (q[2] & 255) << 16 | q[3] << 24;
            store(slab.steps + first % kSlabSteps + i, packed);
            if constexpr (ByteDot::kShortSums) halves += q[0] + q[1] + ((q[2] + q[3]) << 16);
            else total += q[0] + q[1] + q[2] + q[3];
        }
        if constexpr (ByteDot::kShortSums) {
            halves = add_lanes<kSumSteps>(halves);
            halves += (halves & 0x8000) << 1;  // gives back what a negative low half borrowed
            const Words starts = Words(Halves(halves) * uint16_t(-kZero));
            UNROLL for (int i = 0; i < kStepsAtOnce; i += kSumSteps)
                slab.starts[(first % kSlabSteps + i) / kSumSteps] = starts[i];
        }
    }
    uint32_t sum = 0;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += total[lane];
    const float norm = gain ? inverse_rms(x, op.inputs, op.epsilon) : 1;
    return {scale * norm * rotation_scale(width), int32_t(-sum * (kZero - ByteDot::kSubtracted))};
}

}  // namespace integer
