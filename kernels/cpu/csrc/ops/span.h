// Attention over one span of the context: scores, their softmax, and the weighted sum of the values.
//
// A query's result over some spans is `width` weighted sums, then the largest score, then the sum of the weights.
#pragma once

#include "attention_tasks.h"

namespace attention {

// One pass of query rows against one span.
struct Pass {
    Blocks keys, values;
    Cursor values_ahead, keys_ahead;  // scoring fetches the span's values, and mixing the next span's keys
    int64_t length, width;            // tokens, and the padded head size
    const Operand* queries;
    int64_t group_stride;
    float *scores, *results;
    Operand* weights;
    int64_t result_stride;
};

// Meanwhile it fetches as much as it reads, a line at a time.
template <class Kv, class Dot, int kRows>
INLINE void add_chunk(Sums<Dot, kRows>& sums, const uint8_t* chunk, int64_t columns, const Operand* x, Cursor& ahead) {
    constexpr int kStepBytes = Sums<Dot, kRows>::kWidth * Dot::kDepth * Kv::kItemBytes;
    UNROLL for (int step = 0; step < kSteps<Dot>; ++step) {
        if (step * kStepBytes % 64 == 0) ahead.fetch(round_up(kStepBytes, 64));
        UNROLL for (int strip = 0; strip < Sums<Dot, kRows>::kStrips; ++strip)
            sums.add(strip, Kv::widen(chunk, columns, step, strip * kStripWidth), x + step);
    }
}

template <class Kv, class Dot = typename Kv::Dot>
struct Score {
    template <int kRows>
    static __attribute__((noinline)) void run(Pass& pass) {
        Cursor ahead = pass.values_ahead;
        for (int64_t block = 0; block * kBlock < pass.length; ++block)
            for (int column = 0; column < kBlock; column += Sums<Dot, kRows>::kWidth) {
                Sums<Dot, kRows> sums;
                sums.clear();
                PRAGMA(GCC unroll 1)
                for (uint64_t i = 0; i < uint64_t(pass.width); i += 8) {
                    const Operand* x = pass.queries + i / kGroup * pass.group_stride + i % kGroup / Dot::kDepth;
                    const uint8_t* chunk = pass.keys.list[block] + i * kBlock * Kv::kItemBytes;
                    add_chunk<Kv>(sums, chunk + column * Kv::kColumnBytes, kBlock, x, ahead);
                }
                sums.write(pass.scores + block * kBlock + column, kSpan);
            }
        pass.values_ahead = ahead;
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

template <class Kv, class Dot = typename Kv::Dot>
struct Mix {
    template <int kRows>
    static __attribute__((noinline)) void run(Pass& pass) {
        Cursor ahead = pass.keys_ahead;
        for (int64_t column = 0; column < pass.width; column += Sums<Dot, kRows>::kWidth) {
            Sums<Dot, kRows> sums;
            sums.clear();
            PRAGMA(GCC unroll 1)
            for (uint64_t i = 0; i < uint64_t(pass.length); i += 8) {
                const Operand* x = pass.weights + i / kGroup * kMaxRows * kGroupSteps<Dot> + i % kGroup / Dot::kDepth;
                const uint8_t* chunk = pass.values.list[i / kBlock] + i % kBlock * pass.width * Kv::kItemBytes;
                chunk += column * Kv::kColumnBytes;
                const int64_t tokens = Kv::kScaled ? 8 : pass.length - i;  // an integer is never NaN
                alignas(64) uint8_t tail[4 * kTailPitch];
                if (tokens < 8) [[unlikely]] copy_tail(chunk, 4 * pass.width, tokens, Sums<Dot, kRows>::kWidth, tail);
                add_chunk<Kv>(sums, tokens < 8 ? tail : chunk, tokens < 8 ? kTile : pass.width, x, ahead);
            }
            sums.write(pass.results + column, pass.result_stride);
        }
        pass.keys_ahead = ahead;
    }
};

template <class Kv>
void score(Pass& pass, int64_t rows) { with_rows<Score<Kv>>(rows, pass); }

template <class Kv>
void mix(Pass& pass, int64_t rows) { with_rows<Mix<Kv>>(rows, pass); }

// Turns a row's first `visible` scores into weights, and the rest, up to the pass's length, into zeros.
template <class Kv, class Dot = typename Kv::Dot>
void softmax(const Pass& pass, int64_t row, int64_t visible, float scale) {
    float *scores = pass.scores + row * kSpan, *result = pass.results + row * pass.result_stride;
    Operand* weights = pass.weights + row * kGroupSteps<Dot>;
    const uint64_t length = round_up(pass.length, kBlock);
    for (uint64_t i = 0; Kv::kScaled && i < length; i += kLanes)
        store(scores + i, load(scores + i) * load(pass.values.key_scales(i)));
    for (uint64_t i = visible / kLanes * kLanes; i < length; i += kLanes)
        store(scores + i, lane_numbers() + int(i) < int(visible) ? load(scores + i) : splat(-INFINITY));
    Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)}, total = {};
    for (uint64_t i = 0; i < length; i += kStripWidth)
        peaks[0] = max(load(scores + i), peaks[0]), peaks[1] = max(load(scores + i + kLanes), peaks[1]);
    const float peak = visible ? max_of(max(peaks[0], peaks[1])) * scale : 0;
    for (uint64_t i = 0; i < length; i += kStripWidth) {
        Floats low = exp2(fma(load(scores + i), splat(scale), splat(-peak)));
        Floats high = exp2(fma(load(scores + i + kLanes), splat(scale), splat(-peak)));
        total += low + high;
        if constexpr (Kv::kScaled) {  // the scale of a token that is not visible may be anything
            low = low > 0 ? low * load(pass.values.value_scales(i)) : low;
            high = high > 0 ? high * load(pass.values.value_scales(i + kLanes)) : high;
        }
        Dot::stage(weights + i / kGroup * kMaxRows * kGroupSteps<Dot> + i % kGroup / Dot::kDepth, low, high);
    }
    result[pass.width] = peak;
    result[pass.width + 1] = sum_of(total);
}

inline void merge(float* total, const float* part, int64_t width, bool first) {
    if (first) return void(std::memcpy(total, part, 4 * (width + 2)));
    const float peak = std::max(total[width], part[width]);
    const Floats old = exp2(splat(total[width] - peak)), added = exp2(splat(part[width] - peak));
    for (int64_t i = 0; i < width; i += kLanes) store(total + i, fma(load(total + i), old, load(part + i) * added));
    total[width] = peak;
    total[width + 1] = total[width + 1] * old[0] + part[width + 1] * added[0];
}

}  // namespace attention
