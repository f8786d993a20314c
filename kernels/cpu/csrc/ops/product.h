// The matrix product inside attention, and inside linear on plain weights.
//
// Outputs lie across lanes and each activation is broadcast, so every sum runs along the inputs in one order, whatever
// the number of rows beside it. That is what gives a request the same bits alone, batched or chunked.
#pragma once

#include "passes.h"

constexpr int kStripWidth = 2 * kLanes;
template <class Dot>
constexpr int kSteps = 8 / Dot::kDepth;  // dot products in a chunk of 8 inputs
template <class Dot>
constexpr int kGroupSteps = kGroup / Dot::kDepth;  // and in a group

// Rows are multiplied in passes of equal height. A pass's operands are packed as [group][row][kGroupSteps].
template <class Dot>
struct Passes {
    static constexpr int kRowStride = kGroupSteps<Dot>;
    int64_t count, height, groups;

    Passes(int64_t rows, int64_t inputs)
        : count(ceil_div(rows, kMaxRows)), height(pass_height(rows)), groups(ceil_div(inputs, kGroup)) {}
    int64_t group_stride() const { return height * kRowStride; }
    int64_t row_offset(int64_t row) const { return row / height * groups * group_stride() + row % height * kRowStride; }
    int64_t input_offset(int64_t input) const { return input / kGroup * group_stride() + input % kGroup / Dot::kDepth; }
    static int64_t operands(int64_t rows, int64_t inputs) {
        return (rows < kMaxRows ? rows : round_up(rows, kMaxRows)) * round_up(inputs, kGroup) / Dot::kDepth;
    }
};

// The running sums of kRows rows, in registers. They span as much of a tile as fits.
template <class Dot, int kRows>
struct Sums {
    static constexpr int kVectors = vectors_for(kRows), kStrips = kVectors / 2, kWidth = kVectors * kLanes;

    typename Dot::Vector lanes[kRows][kVectors];

    INLINE void clear() {
        EACH_SUM lanes[row][i] = typename Dot::Vector{};
    }

    INLINE void add(int strip, StripOf<typename Dot::Vector> weights, const Operand* x) {
        UNROLL for (int row = 0; row < kRows; ++row) {
            lanes[row][2 * strip] = Dot::dot(lanes[row][2 * strip], weights.low, x + row * kGroupSteps<Dot>);
            lanes[row][2 * strip + 1] = Dot::dot(lanes[row][2 * strip + 1], weights.high, x + row * kGroupSteps<Dot>);
        }
        asm volatile("" ::: "memory");  // else compilers keep loaded values for the next step, and spill the sums
    }

    INLINE void write(float* to, int64_t stride) const {
        EACH_SUM store(to + row * stride + i * kLanes, lanes[row][i]);
    }
};
