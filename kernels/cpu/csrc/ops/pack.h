// From a row of activations to the operands of a linear op on plain weights.
#pragma once

template <class Dot>
constexpr bool kIntegers = std::is_same_v<typename Dot::Vector, Ints>;

// Integer operands share a scale for each group of this many inputs, and their sums become floats at its end.
constexpr int kScaleGroup = 4 * kGroup;

// The least power of two in units of which each value fits an int16 and, against weights below 2^14, their sum fits an
// int32. That leaves a typical value the precision of a bf16. NaN and infinity give infinity, which spoils the sums.
inline float integer_scale(const Floats* values, int count) {
    Floats peak = {}, total = {};
    for (int i = 0; i < count; ++i) {
        const Floats size = abs(values[i]);
        peak = max(peak, size), total += size;
    }
    const float least = std::max(sum_of(total) / (0x20000 - kScaleGroup), std::max(max_of(peak) / 0x7fff, 0x1p-100f));
    return least < INFINITY ? std::bit_cast<float>((std::bit_cast<uint32_t>(least) + 0x7fffff) & 0x7f800000) : INFINITY;
}

// Normalizes a row, if the op has a norm, and writes its operands and the scale of each such group.
template <class Dot>
void pack_row(const Args& op, const float* x, const Passes<Dot>& passes, Operand* to, float* scales) {
    const float norm = op.gain ? inverse_rms(x, op.inputs, op.epsilon) : 1;
    const float* gain = op.gain;
    for (int64_t start = 0; start < op.inputs; start += kScaleGroup) {
        const int count = std::min<int64_t>(kScaleGroup, passes.groups * kGroup - start) / kLanes;
        const int64_t left = op.inputs - start;
        Floats values[kScaleGroup / kLanes];
        for (int i = 0; i < count; ++i) {
            values[i] = load_part(x + start + i * kLanes, left - i * kLanes);
            if (gain) values[i] *= norm * load_part(gain + start + i * kLanes, left - i * kLanes);
        }
        const float inverse = kIntegers<Dot> ? 1 / (scales[start / kScaleGroup] = integer_scale(values, count)) : 1;
        for (int first = 0; first < count; first += kGroup / kLanes) {
            Operand* group = to + (start + first * kLanes) / kGroup * passes.group_stride();
            UNROLL for (int i = 0; i < kGroup / kLanes; i += 2)
                Dot::pack(group + i * kLanes / Dot::kDepth, values[first + i] * inverse,
                           values[first + i + 1] * inverse);
        }
    }
}
