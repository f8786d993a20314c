// The matrix product inside both linear and attention.
//
// Outputs lie across lanes and each activation is broadcast, so every sum runs along the inputs in one order, whatever
// the number of rows beside it. That is what gives a request the same bits alone, batched or chunked.
#pragma once

constexpr int kStripWidth = 2 * kLanes;
template <class Dot>
constexpr int kSteps = 8 / Dot::kDepth;  // dot products in a chunk of 8 inputs
template <class Dot>
constexpr int kGroupSteps = kGroup / Dot::kDepth;  // and in a group

// Rows are multiplied in passes of equal height. A pass's operands are staged as [group][row][kGroupSteps].
template <class Dot>
struct Passes {
    static constexpr int kRowStride = kGroupSteps<Dot>;
    int64_t count, height, groups;

    Passes(int64_t rows, int64_t inputs)
        : count(ceil_div(rows, kMaxRows)), height(ceil_div(rows, count)), groups(ceil_div(inputs, kGroup)) {}
    int64_t group_stride() const { return height * kRowStride; }
    int64_t row_offset(int64_t row) const { return row / height * groups * group_stride() + row % height * kRowStride; }
    int64_t input_offset(int64_t input) const { return input / kGroup * group_stride() + input % kGroup / Dot::kDepth; }
    static int64_t floats(int64_t rows, int64_t inputs) {
        return (rows < kMaxRows ? rows : round_up(rows, kMaxRows)) * round_up(inputs, kGroup) / Dot::kDepth;
    }
};

constexpr int strips(int64_t rows) { return kStripWidth < kTile && 2 * rows <= kMaxRows ? 2 : 1; }

// The running sums of kRows rows, in registers. They span as much of a tile as fits.
template <class Dot, int kRows>
struct Sums {
    static constexpr int kStrips = strips(kRows);
    static constexpr int kWidth = kStrips * kStripWidth;

    Floats lanes[kRows][2 * kStrips];

    INLINE void clear() {
        UNROLL for (int row = 0; row < kRows; ++row)
            UNROLL for (int i = 0; i < 2 * kStrips; ++i) lanes[row][i] = Floats{};
    }

    INLINE void add(int strip, Strip weights, const float* x) {
        UNROLL for (int row = 0; row < kRows; ++row) {
            lanes[row][2 * strip] = Dot::dot(lanes[row][2 * strip], weights.low, x + row * kGroupSteps<Dot>);
            lanes[row][2 * strip + 1] = Dot::dot(lanes[row][2 * strip + 1], weights.high, x + row * kGroupSteps<Dot>);
        }
    }

    INLINE void write(float* to, int64_t stride) const {
        UNROLL for (int row = 0; row < kRows; ++row)
            UNROLL for (int i = 0; i < 2 * kStrips; ++i) store(to + row * stride + i * kLanes, lanes[row][i]);
    }
};

// bf16 pairs whose rows, one for every two inputs, are `pitch` bytes apart.
INLINE Strip widen_bf16(const uint8_t* pairs, int64_t pitch, int step, int column) {
    return widen_pairs(pairs + step * RealDot::kDepth / 2 * pitch + 4 * column, step % 2);
}

// One step of a chunk of a weight tile, in units of code_unit(format).
template <Format format>
INLINE Strip widen(const uint8_t* chunk, int step, int column) {
    if constexpr (format == kBf16) {
        return widen_bf16(chunk, 4 * kTile, step, column);
    } else {
        const int line = step * CodeDot::kDepth / 2;  // of 64 bytes: a pair of inputs for each output
        const uint8_t* at = chunk + 2 * column;
        if (format != kFp6 || line < 3) return widen_codes<format>(load<Codes>(at + 64 * line), step % 2);
        // The fourth line is in the top bits of the other three.
        const Codes low = load<Codes>(at) >> 6, middle = load<Codes>(at + 64) >> 4, high = load<Codes>(at + 128) >> 2;
        return widen_codes<format>((low & 0x0303) | (middle & 0x0c0c) | (high & 0x3030), step % 2);
    }
}

// Calls Kernel::run<rows>(args...).
template <class Kernel, int kRows = 1, class... Arguments>
INLINE void with_rows(int64_t rows, Arguments&&... args) {
    if (rows == kRows) Kernel::template run<kRows>(args...);
    else if constexpr (kRows < kMaxRows) with_rows<Kernel, kRows + 1>(rows, args...);
}
