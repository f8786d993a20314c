// Adapters' low-rank products, in the layout of layouts/factors.py.
//
// A task takes a few rows that have the same adapter, wherever they lie, so its factors are read once for them all.
#pragma once

namespace low_rank {

constexpr int kStrip = 16, kParts = 4, kGroupRows = kMaxRows / 2;
constexpr int kLookahead = 2048;  // bytes

struct Part {
    int32_t first_line, rank, first_output, outputs, pitch;
};

struct Group {
    int32_t adapter, count, rows[kGroupRows];
};

using Sums = float[kGroupRows][kStrip];

// One strip of outputs. Even and odd inputs have their own sums, so that a single row does not wait on each addition.
struct Multiply {
    template <int kRows>
    static INLINE void run(const uint8_t* strip, int64_t inputs, const float* x, int64_t stride, Sums& sums) {
        constexpr int kVectors = kStrip / kLanes;
        Floats parts[2][kRows][kVectors] = {};
        for (int64_t input = 0; input < inputs; input += 2, strip += 4 * kStrip) {
            prefetch(strip + kLookahead);
            UNROLL for (int odd = 0; odd < 2; ++odd) {
                EACH_SUM {
                    const Words pairs = load<Words>(strip + 4 * kLanes * i);
                    const Floats weights = Floats(odd ? pairs & 0xffff0000 : pairs << 16);
                    parts[odd][row][i] = fma(weights, splat(x[row * stride + input + odd]), parts[odd][row][i]);
                }
                asm volatile("" ::: "memory");  // else GCC loads both inputs' operands at once, and spills the sums
            }
        }
        EACH_SUM store(sums[row] + i * kLanes, parts[0][row][i] + parts[1][row][i]);
    }
};

// Each of a group's rows has its inputs, and then their products with the first factor.
inline int64_t row_floats(const Args& op) { return round_up(op.inputs, kStrip) + round_up(op.rank, kStrip); }

inline Scratch scratch(const Args& op) { return {4 * kGroupRows * row_floats(op), op.max_rows * int64_t(sizeof(Group))}; }

inline const Part* parts_of(const Args& op, int64_t adapter) {
    return reinterpret_cast<const Part*>(op.parts) + adapter * kParts;
}

inline int64_t begin(const Args& op, uint8_t* shared) {
    Group* groups = reinterpret_cast<Group*>(shared);
    int64_t count = 0;
    for (int32_t row = 0; row < *op.live; ++row) {
        const int32_t adapter = op.index[row];
        if (!parts_of(op, adapter)->rank) continue;
        int64_t last = count - 1;
        while (last >= 0 && groups[last].adapter != adapter) --last;
        if (last < 0 || groups[last].count == kGroupRows) groups[last = count++] = {adapter};
        groups[last].rows[groups[last].count++] = row;
    }
    return count;
}

inline void pack(const Args& op, const float* x, float* to) {
    if (op.gain) rms_norm(x, op.gain, op.inputs, op.epsilon, to);
    else std::copy_n(x, op.inputs, to);
    if (op.inputs % 2) to[op.inputs] = 0;
}

template <int kRows>
void add_part(const Args& op, const Group& group, const Part part, float* x) {
    const int64_t stride = row_floats(op), inputs = round_up(op.inputs, 2), rank = round_up(part.rank, 2);
    const uint8_t* strip = op.weight + int64_t(part.first_line) * 4 * kStrip;
    float* reduced = x + round_up(op.inputs, kStrip);
    float* outs[kRows];
    for (int row = 0; row < kRows; ++row) outs[row] = op.out + group.rows[row] * op.outputs + part.first_output;
    Sums sums;
    for (int64_t first = 0; first < rank; first += kStrip, strip += 2 * kStrip * inputs) {
        Multiply::run<kRows>(strip, inputs, x, stride, sums);
        for (int row = 0; row < kRows; ++row) std::memcpy(reduced + row * stride + first, sums[row], sizeof *sums);
    }
    for (int64_t first = 0; first < part.outputs; first += kStrip, strip += 2 * kStrip * rank) {
        Multiply::run<kRows>(strip, rank, reduced, stride, sums);
        UNROLL for (int row = 0; row < kRows; ++row) {
            float* out = outs[row] + first / kStrip * part.pitch;
            UNROLL for (int i = 0; i < kStrip; i += kLanes) {
                const int64_t left = part.outputs - first - i;
                store_part(out + i, load_part(out + i, left) + load(sums[row] + i), left);
            }
        }
    }
}

struct AddParts {
    template <int kRows>
    static void run(const Args& op, const Group& group, float* x) {
        const Part* parts = parts_of(op, group.adapter);
        for (int i = 0; i < kParts && parts[i].rank; ++i) add_part<kRows>(op, group, parts[i], x);
    }
};

inline void run(const Args& op, int64_t task, Worker& worker) {
    const Group& group = reinterpret_cast<const Group*>(worker.shared)[task];
    float* x = worker.floats();
    const uint8_t* factors = op.weight + int64_t(parts_of(op, group.adapter)->first_line) * 4 * kStrip;
    for (int line = 0; line < kLookahead; line += 64) prefetch(factors + line);
    for (int row = 0; row < group.count; ++row) {
        pack(op, op.x + group.rows[row] * op.x_stride, x + row * row_floats(op));
        prefetch_row(op.out + group.rows[row] * op.outputs, op.outputs);
    }
    with_rows<AddParts, kGroupRows>(group.count, op, group, x);
}

}  // namespace low_rank
