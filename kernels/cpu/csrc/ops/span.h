// Attention over one span of the context: scores, their softmax, and the weighted sum of the values.
//
// A query's result over some spans is `width` weighted sums, then the largest score, then the sum of the weights.
#pragma once

namespace attention {

using Dot = RealDot;

constexpr int kSpan = 256;

// The blocks of one span in the order that they are read: keys, values, and then the first keys of the next span.
// They lie apart, where the hardware cannot guess them, so a cursor fetches them some blocks before they are needed.
struct Blocks {
    static constexpr int kLead = 4, kChunkBytes = 16 * kTile;
    const uint8_t* list[2 * kSpan / kTile + kLead];
    int64_t count, bytes, next = 0, offset = 0;

    const uint8_t* keys(int64_t block) const { return list[block]; }
    const uint8_t* values(int64_t block) const { return list[count + block]; }

    INLINE void fetch_chunk() {
        UNROLL for (int line = 0; line < kChunkBytes; line += 64) prefetch(list[next] + offset + line);
        if ((offset += kChunkBytes) == bytes) offset = 0, ++next;
    }
};

// One pass of query rows against one span.
struct Pass {
    Blocks blocks;
    int64_t length, width;  // tokens, and the padded head size
    bool cold;              // the first pass fetches ahead
    const float* queries;
    int64_t group_stride;
    float *scores, *weights, *results;
    int64_t result_stride;
};

template <int kRows>
INLINE void add_chunk(Sums<Dot, kRows>& sums, const uint8_t* pairs, int64_t pitch, const float* x) {
    UNROLL for (int step = 0; step < kSteps<Dot>; ++step)
        UNROLL for (int strip = 0; strip < Sums<Dot, kRows>::kStrips; ++strip)
            sums.add(strip, widen_bf16(pairs, pitch, step, strip * kStripWidth), x + step);
}

struct Score {
    template <int kRows>
    static __attribute__((noinline)) void run(Pass& pass) {
        for (int64_t block = 0; block * kTile < pass.length; ++block)
            for (int column = 0; column < kTile; column += Sums<Dot, kRows>::kWidth) {
                Sums<Dot, kRows> sums;
                sums.clear();
                PRAGMA(GCC unroll 1)
                for (uint64_t i = 0; i < uint64_t(pass.width); i += 8) {
                    if (pass.cold && !column) pass.blocks.fetch_chunk();
                    const float* x = pass.queries + i / kGroup * pass.group_stride + i % kGroup / Dot::kDepth;
                    add_chunk(sums, pass.blocks.keys(block) + i * 2 * kTile + 4 * column, 4 * kTile, x);
                }
                sums.write(pass.scores + block * kTile + column, kSpan);
            }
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

struct Mix {
    template <int kRows>
    static __attribute__((noinline)) void run(Pass& pass) {
        const int64_t pitch = 4 * pass.width;
        for (int64_t column = 0; column < pass.width; column += Sums<Dot, kRows>::kWidth) {
            Sums<Dot, kRows> sums;
            sums.clear();
            PRAGMA(GCC unroll 1)
            for (uint64_t i = 0; i < uint64_t(pass.length); i += 8) {
                if (pass.cold && column % kTile == 0) pass.blocks.fetch_chunk();
                const float* x = pass.weights + i / kGroup * kMaxRows * kGroupSteps<Dot> + i % kGroup / Dot::kDepth;
                const uint8_t* pairs = pass.blocks.values(i / kTile) + i % kTile / 2 * pitch + 4 * column;
                const int64_t tokens = pass.length - i;
                alignas(64) uint8_t tail[4 * kTailPitch];
                if (tokens < 8) [[unlikely]] copy_tail(pairs, pitch, tokens, Sums<Dot, kRows>::kWidth, tail);
                add_chunk(sums, tokens < 8 ? tail : pairs, tokens < 8 ? kTailPitch : pitch, x);
            }
            sums.write(pass.results + column, pass.result_stride);
        }
    }
};

// Turns a row's first `visible` scores into weights, and the rest, up to the pass's length, into zeros.
inline void soften(const Pass& pass, int64_t row, int64_t visible, float scale) {
    float *scores = pass.scores + row * kSpan, *weights = pass.weights + row * kGroupSteps<Dot>;
    float* result = pass.results + row * pass.result_stride;
    const uint64_t length = round_up(pass.length, kTile);
    for (uint64_t i = visible / kLanes * kLanes; i < length; i += kLanes)
        store(scores + i, lane_numbers() + int(i) < int(visible) ? load(scores + i) : splat(-INFINITY));
    Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)}, total = {};
    for (uint64_t i = 0; i < length; i += kStripWidth)
        peaks[0] = max(load(scores + i), peaks[0]), peaks[1] = max(load(scores + i + kLanes), peaks[1]);
    const float peak = visible ? max_of(max(peaks[0], peaks[1])) * scale : 0;
    for (uint64_t i = 0; i < length; i += kStripWidth) {
        const Floats low = exp2(fma(load(scores + i), splat(scale), splat(-peak)));
        const Floats high = exp2(fma(load(scores + i + kLanes), splat(scale), splat(-peak)));
        total += low + high;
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
