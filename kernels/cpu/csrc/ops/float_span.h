// Attention over one span of the bf16 KV: scores, their softmax, and the weighted sum of the values.
#pragma once

#include "attention.h"

namespace attention {

struct FloatBuffers {
    int64_t width, result_stride, group_stride;
    const Operand* queries;  // of this pass
    float* scores;
    Operand* weights;
};

// A chunk is 8 steps along the summed dimension, each `columns` wide. Meanwhile it fetches as much as it reads.
template <int kRows, class Dot = Bf16Dot>
INLINE void add_chunk(Sums<Dot, kRows>& sums, const uint8_t* chunk, int64_t columns, const Operand* x, KvPrefetch& ahead) {
    ahead.fetch(8 * 2 * Sums<Dot, kRows>::kWidth);
    UNROLL for (int step = 0; step < kSteps<Dot>; ++step) {
        const uint8_t* pairs = chunk + step * Dot::kDepth / 2 * columns * 4;
        UNROLL for (int strip = 0; strip < Sums<Dot, kRows>::kStrips; ++strip)
            sums.add(strip, widen_pairs(pairs + strip * kStripWidth * 4, step % 2), x + step);
        if constexpr (kLanes == 4)  // with no fma, GCC would leave the additions to the end, and spill the products
            UNROLL for (auto& row : sums.lanes) UNROLL for (auto& sum : row) asm volatile("" : VECTOR_REGISTER(sum));
    }
}

INLINE int64_t weight_offset(uint64_t token) {
    return token / kGroup * kMaxRows * kGroupSteps<Bf16Dot> + token % kGroup / Bf16Dot::kDepth;
}

struct FloatQk {
    template <int kRows, class Dot = Bf16Dot>
    static NOINLINE void run(Pass& pass, const FloatBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        for (int64_t block = 0; block * kBlock < pass.length; ++block)
            for (int column = 0; column < kBlock; column += Sums<Dot, kRows>::kWidth) {
                Sums<Dot, kRows> sums;
                sums.clear();
                PRAGMA(GCC unroll 1)
                for (uint64_t i = 0; i < uint64_t(in.width); i += 8) {
                    const Operand* x = in.queries + i / kGroup * in.group_stride + i % kGroup / Dot::kDepth;
                    add_chunk(sums, pass.keys.list[block] + i * kBlock * 2 + column * 4, kBlock, x, ahead);
                }
                sums.write(in.scores + block * kBlock + column, kSpan);
            }
        pass.ahead = ahead;
    }
};

constexpr int kTailPitch = 4 * kTile;

// Values past the context get no weight, but an old NaN would survive that, so the last chunk is read through a copy.
INLINE void copy_tail(const uint8_t* pairs, int64_t pitch, int64_t tokens, int columns, uint8_t* tail) {
    for (int pair = 0; pair < 4; ++pair) {
        const uint32_t mask = tokens > 2 * pair + 1 ? ~0u : tokens > 2 * pair ? 0xffff : 0;
        for (int byte = 0; byte < 4 * columns; byte += sizeof(Words))
            store(tail + pair * kTailPitch + byte, load<Words>(pairs + pair * pitch + byte) & mask);
    }
}

struct FloatPv {
    template <int kRows, class Dot = Bf16Dot>
    static NOINLINE void run(Pass& pass, const FloatBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        for (int64_t column = 0; column < in.width; column += Sums<Dot, kRows>::kWidth) {
            Sums<Dot, kRows> sums;
            sums.clear();
            PRAGMA(GCC unroll 1)
            for (uint64_t i = 0; i < uint64_t(pass.length); i += 8) {
                const uint8_t* chunk = pass.values.list[i / kBlock] + i % kBlock * in.width * 2 + column * 4;
                const Operand* x = in.weights + weight_offset(i);
                const int64_t tokens = pass.length - i;
                alignas(64) uint8_t tail[4 * kTailPitch];
                if (tokens < 8) [[unlikely]] copy_tail(chunk, 4 * in.width, tokens, Sums<Dot, kRows>::kWidth, tail);
                add_chunk(sums, tokens < 8 ? tail : chunk, tokens < 8 ? kTile : in.width, x, ahead);
            }
            sums.write(pass.results + column, in.result_stride);
        }
        pass.ahead = ahead;
    }
};

struct FloatProducts {
    static INLINE void prepare(int /*rows*/) {}
    static void qk(Pass& pass, const FloatBuffers& in) { with_rows<FloatQk>(pass.rows, pass, in); }
    static void pv(Pass& pass, const FloatBuffers& in) { with_rows<FloatPv>(pass.rows, pass, in); }
};

template <class Products = FloatProducts>
class FloatSpan {
public:
    static int64_t bytes(const Shape& shape) {
        return 4 * (2 * kMaxRows * kSpan + (shape.task_rows + kMaxRows) * ceil_div(shape.width, kGroup) * kRowSteps);
    }

    static int64_t height(int64_t rows) { return pass_height(rows); }

    FloatSpan(const Shape& shape, int64_t rows, float* memory) : softmax_scale_(shape.scale) {
        Operand* weights = reinterpret_cast<Operand*>(memory + kMaxRows * kSpan);
        queries_ = weights + kMaxRows * kSpan;
        buffers_ = {shape.width, shape.result, rows * kRowSteps, nullptr, memory, weights};
        Products::prepare(pass_height(rows));
    }

    void pack(const Args& op, int64_t /*kv_head*/, int64_t first_row, int64_t rows, const float* const* queries) {
        for (int64_t row = 0; row < rows; ++row)
            for (int64_t i = 0; i < buffers_.width; i += kStripWidth) {
                Operand* group = queries_ + i / kGroup * buffers_.group_stride + (first_row + row) * kRowSteps;
                Bf16Dot::pack(group + i % kGroup / Bf16Dot::kDepth, load_part(queries[row] + i, op.head_dim - i),
                               load_part(queries[row] + i + kLanes, op.head_dim - i - kLanes));
            }
    }

    void open() {}

    void attend(Pass& pass) {
        buffers_.queries = queries_ + pass.first_row * kRowSteps;
        Products::qk(pass, buffers_);
        for (int64_t row = 0; row < pass.rows; ++row) softmax(pass, row);
        Products::pv(pass, buffers_);
    }

private:
    // Turns a row's visible scores into weights, and the rest, up to the pass's length, into zeros.
    void softmax(const Pass& pass, int64_t row) const {
        float *scores = buffers_.scores + row * kSpan, *result = pass.results + row * buffers_.result_stride;
        Operand* weights = buffers_.weights + row * kGroupSteps<Bf16Dot>;
        const uint64_t length = round_up(pass.length, kBlock), key_end = pass.key_end[row];
        for (uint64_t i = key_end / kLanes * kLanes; i < length; i += kLanes)
            store(scores + i, lane_numbers() + int(i) < int(key_end) ? load(scores + i) : splat(-INFINITY));
        std::fill_n(scores, pass.key_begin[row], -INFINITY);
        Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)}, total = {};
        for (uint64_t i = 0; i < length; i += kStripWidth)
            peaks[0] = max(load(scores + i), peaks[0]), peaks[1] = max(load(scores + i + kLanes), peaks[1]);
        const float scale = softmax_scale_, peak = key_end ? max_of(max(peaks[0], peaks[1])) * scale : 0;
        for (uint64_t i = 0; i < length; i += kStripWidth) {
            const Floats low = exp2(fma(load(scores + i), splat(scale), splat(-peak)));
            const Floats high = exp2(fma(load(scores + i + kLanes), splat(scale), splat(-peak)));
            total += low + high;
            Bf16Dot::pack(weights + weight_offset(i), low, high);
        }
        store(result + buffers_.width, total);
        result[buffers_.width + kLanes] = peak;
    }

    static constexpr int kRowSteps = kGroupSteps<Bf16Dot>;

    float softmax_scale_;
    Operand* queries_;  // [group][row][kRowSteps], with spare rows after the last for AMX to read
    FloatBuffers buffers_;
};

}  // namespace attention
