// From a row of activations to the operands of a linear op on rotated weights: balanced, rotated and rounded to int8.
#pragma once

namespace integer {

// The weights of a slab stay in L1 while every row of a block passes over them.
constexpr int kSlabRuns = 8, kSlabSteps = kSlabRuns * kRunSteps;

// One row's share of a slab. A step is four inputs, which lie kGroup / 4 apart.
struct Operands {
    uint32_t steps[kSlabSteps];
    uint32_t starts[kSlabRuns];  // for sums in 16 bits: minus what kZero adds to each half of a run
};

struct Row {
    float unit;
    int32_t start;  // for sums in 32 bits: minus what the weights' offset adds
};

// Where sums are kept in 16 bits, nothing may saturate. A pair of operands stays within 32767 / (2 * kZero), and half a
// run has a length of at most 172, against at most 190 for weights. These leave room for rounding.
constexpr float kLargest = 127, kLargestPair = 135, kLongestHalfRun = 170;

constexpr int kStepsAtOnce = std::max(kLanes, kRunSteps);

// Gives each lane the sum over its run.
template <class Vector>
INLINE Vector sum_runs(Vector value) {
    value += exchange<1>(value), value += exchange<2>(value);
    if constexpr (kLanes > 4) value += exchange<4>(value);
    return value;
}

INLINE Floats load_steps(const float* x, uint64_t step, int input) {
    constexpr int kApart = kGroup / 4;
    return load(x + step / kApart * kGroup + step % kApart + input * kApart);
}

// The least unit in which the row keeps to the limits. NaN if any value is not finite.
inline float least_unit(const float* x, int64_t steps) {
    Floats largest = {}, pair = {}, longest = {}, total = {};
    for (int64_t first = 0; first < steps; first += kStepsAtOnce)
        UNROLL for (int half = 0; half < 4; half += 2) {
            Floats squares = {};
            UNROLL for (int i = 0; i < kStepsAtOnce; i += kLanes) {
                const Floats a = load_steps(x, first + i, half), b = load_steps(x, first + i, half + 1);
                largest = max(max(abs(a), abs(b)), largest), pair = max(abs(a + b), pair);
                squares += fma(a, a, b * b);
            }
            longest = max(sum_runs(squares), longest), total += squares;
        }
    const float unit = std::max(std::max(max_of(largest) / kLargest, max_of(pair) / kLargestPair),
                                std::max(std::sqrt(max_of(longest)) / kLongestHalfRun, 1e-18f));
    return unit + sum_of(total) * 0;
}

// `room` holds two padded rows. The row's slabs lie `slab_stride` apart.
inline Row stage_row(const Args& op, const float* x, float* room, Operands* to, int64_t slab_stride) {
    const int64_t inputs = op.inputs, width = round_up(inputs, kGroup);
    const float *gain = op.gain, *balance = op.balance;
    for (int64_t i = 0; i < width; i += kLanes) {
        const Floats value = load_part(x + i, inputs - i) * load(balance + i);
        store(room + i, gain ? value * load_part(gain + i, inputs - i) : value);
    }
    const float* rotated = rotate(room, width, op.mix);
    const float unit = least_unit(rotated, width / 4), inverse = 1 / unit;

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
            halves = sum_runs(halves);
            halves += (halves & 0x8000) << 1;  // gives back what a negative low half borrowed
            slab.starts[first % kSlabSteps / kRunSteps] = Words(Halves(halves) * uint16_t(-kZero))[0];
        }
    }
    uint32_t sum = 0;
    UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += total[lane];
    const float norm = gain ? inverse_rms(x, op.inputs, op.epsilon) : 1;
    return {unit * norm * rotation_scale(width), int32_t(-sum * (kZero - ByteDot::kSubtracted))};
}

}  // namespace integer
