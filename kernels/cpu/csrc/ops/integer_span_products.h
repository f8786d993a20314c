// Attention's two products on the int8 KV. Their sums are exact, so the rows beside a row cannot change its bits.
//
// Queries have 8 bits. Softmax weights count up to 15, since one token may outweigh each of the others by thousands.
// Long sums multiply by their two bytes in turn. Short sums take one byte, and a factor for each 8 tokens.
#pragma once

#include "attention.h"
#include "quantize_head.h"

namespace attention {

constexpr int kChunk = 32, kChunkSteps = kChunk / 4;  // inputs that are packed together: dimensions, or a block's tokens
static_assert(kChunk == kBlock);

// What is added to a code, for a dot product that wants one side unsigned.
constexpr uint8_t kOffset = kZero - ByteDot::kSubtracted;

struct alignas(64) QueryChunk {
    uint32_t steps[kChunkSteps];
    uint32_t starts[kChunkSteps / kHeadSumSteps];  // of short sums: minus what the offset adds to each half
};

struct alignas(64) WeightChunk {
    uint32_t steps[kChunkSteps];
    uint32_t rest[kChunkSteps];  // with long sums, the low bytes; with short ones, first the factors, in pairs
};

struct IntegerBuffers {
    int64_t width, result_stride, chunk_stride;
    int64_t fetched;            // bytes, for each vector's width of a chunk that is read
    const QueryChunk* queries;  // [chunk][row], from this pass's first
    const int32_t* query_sums;
    const float* query_scales;
    alignas(64) float scores[kMaxRows][kSpan];  // first as the bits of integers, and last as weights
    WeightChunk weights[kSpan / kChunk][kMaxRows];
    int32_t weight_sums[kMaxRows];  // only with long sums
    float weight_scales[kMaxRows];
};

// One step of codes, each plus the offset, times each row's four signed bytes.
template <int kRows, int kVectors, class Chunk>
INLINE void add_bytes(Words (&sums)[kRows][kVectors], const uint8_t* codes, const Chunk* x, int word) {
    UNROLL for (int pair = 0; pair < kVectors; pair += 2) {
        const Bytes low = load<Bytes>(codes + 4 * kLanes * pair) + kOffset;
        const Bytes high = load<Bytes>(codes + 4 * kLanes * (pair + 1)) + kOffset;
        UNROLL for (int row = 0; row < kRows; ++row) {
            const Words operand = Words{} + load<uint32_t>(reinterpret_cast<const uint8_t*>(x + row) + 4 * word);
            sums[row][pair] = ByteDot::dot(sums[row][pair], low, operand);
            sums[row][pair + 1] = ByteDot::dot(sums[row][pair + 1], high, operand);
        }
    }
}

struct IntegerQk {
    template <int kRows, class Dot = ByteDot, int kVectors = vectors_for(kRows)>
    static NOINLINE void run(Pass& pass, IntegerBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        const int64_t chunks = in.width / kChunk;
        for (int64_t block = 0; block * kBlock < pass.length; ++block)
            for (int column = 0; column < kBlock; column += kVectors * kLanes) {
                if (!column) pass.values.fetch_scales(block);
                const uint8_t* keys = pass.keys.list[block] + 4 * column;
                float* scores = in.scores[0] + block * kBlock + column;
                Words sums[kRows][kVectors];
#define SCORE (scores + row * kSpan + i * kLanes)
                if constexpr (!Dot::kShortSums) EACH_SUM sums[row][i] = Words{} - kOffset * uint32_t(in.query_sums[row]);
                const auto add_chunk = [&](const QueryChunk* x, bool first) __attribute__((always_inline)) {
                    ahead.fetch(kVectors * in.fetched);
                    UNROLL for (int step = 0; step < kChunkSteps; ++step, keys += 4 * kBlock) {
                        if (Dot::kShortSums && step % kHeadSumSteps == 0)
                            EACH_SUM sums[row][i] = Words{} + x[row].starts[step / kHeadSumSteps];
                        add_bytes(sums, keys, x, step);
                        if constexpr (Dot::kShortSums)
                            if ((step + 1) % kHeadSumSteps == 0) {
                                EACH_SUM {
                                    const Words before = first && step < kHeadSumSteps ? Words{} : load<Words>(SCORE);
                                    store(SCORE, before + Dot::add_halves(sums[row][i]));
                                }
                                asm volatile("" ::: "memory");  // else GCC keeps copies of the scores, and spills them
                            }
                    }
                };
                add_chunk(in.queries, true);
                PRAGMA(GCC unroll 1)
                for (int64_t chunk = 1; chunk < chunks; ++chunk) add_chunk(in.queries + chunk * in.chunk_stride, false);
                if constexpr (!Dot::kShortSums) EACH_SUM store(SCORE, sums[row][i]);
#undef SCORE
            }
        pass.ahead = ahead;
    }
};

struct IntegerPv {
    template <int kRows, class Dot = ByteDot, int kVectors = vectors_for(kRows)>
    static NOINLINE void run(Pass& pass, IntegerBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        for (int64_t column = 0; column < in.width; column += kVectors * kLanes) {
            Words totals[kRows][kVectors];
            EACH_SUM totals[row][i] = Words{};
            if constexpr (Dot::kShortSums) add_short<Dot>(totals, pass, in, column, ahead);
            else add_long(totals, pass, in, column, ahead);
            EACH_SUM store(pass.results + row * in.result_stride + column + i * kLanes,
                           to_floats(Ints(totals[row][i])) * in.weight_scales[row]);
        }
        pass.ahead = ahead;
    }

    // Here the weights are the unsigned side.
    template <class Dot, int kRows, int kVectors>
    static INLINE void add_short(Words (&totals)[kRows][kVectors], const Pass& pass, const IntegerBuffers& in,
                                 int64_t column, KvPrefetch& ahead) {
        const int64_t pitch = 4 * in.width;
        PRAGMA(GCC unroll 1)
        for (int64_t block = 0; block * kBlock < pass.length; ++block) {
            const uint8_t* values = pass.values.list[block] + 4 * column;
            const WeightChunk* x = in.weights[block];
            Words sums[kRows][kVectors];
            ahead.fetch(kVectors * in.fetched);
            UNROLL for (int step = 0; step < kChunkSteps; ++step, values += pitch) {
                EACH_SUM {
                    const Bytes weights = Bytes(Words{} + x[row].steps[step]);
                    const Words codes = load<Words>(values + 4 * kLanes * i);
                    if (step % kHeadSumSteps) sums[row][i] = Dot::dot(sums[row][i], weights, codes);
                    else sums[row][i] = Dot::product(weights, codes);
                }
                if ((step + 1) % kHeadSumSteps) continue;
                asm volatile("" : : "r"(totals) : "memory");  // the registers are for the sums
                EACH_SUM totals[row][i] += Dot::add_halves(sums[row][i], x[row].rest[step / kHeadSumSteps]);
            }
        }
    }

    template <int kRows, int kVectors>
    static INLINE void add_long(Words (&totals)[kRows][kVectors], const Pass& pass, const IntegerBuffers& in,
                                int64_t column, KvPrefetch& ahead) {
        const int64_t pitch = 4 * in.width;
        UNROLL for (int low = 0; low < 2; ++low) {
            EACH_SUM totals[row][i] <<= 8;
            PRAGMA(GCC unroll 1)
            for (int64_t block = 0; block * kBlock < pass.length; ++block) {
                const uint8_t* values = pass.values.list[block] + 4 * column;
                ahead.fetch(kVectors * in.fetched / 2);
                UNROLL for (int step = 0; step < kChunkSteps; ++step, values += pitch)
                    add_bytes(totals, values, in.weights[block], low * kChunkSteps + step);
            }
        }
        EACH_SUM totals[row][i] -= kOffset * uint32_t(in.weight_sums[row]);
    }
};

struct IntegerProducts {
    static INLINE void prepare(int /*rows*/) {}
    static void qk(Pass& pass, IntegerBuffers& in) { with_rows<IntegerQk>(pass.rows, pass, in); }
    static void pv(Pass& pass, IntegerBuffers& in) { with_rows<IntegerPv>(pass.rows, pass, in); }
};

}  // namespace attention
