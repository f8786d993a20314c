// Attention's first product on the int8 KV. Its sums are exact, so the rows beside a row cannot change its bits.
#pragma once

#include "attention.h"
#include "quantize_head.h"

namespace attention {

// Bytes that the softmax fetches for each row and block. It follows the softmax's share of the time.
constexpr int kSoftmaxFetch = kLanes == 8 && !ByteDot::kShortSums ? 768 : 512;
constexpr int kBlockVectors = kBlock / kLanes;
constexpr int kRun = 16, kSpanRuns = kSpan / kRun;  // tokens whose weights may have a scale of their own
constexpr int kChunk = 32, kChunkSteps = kChunk / 4;  // inputs packed together: dimensions, or a block's tokens
static_assert(kChunk == kBlock);

// What is added to a code, for a dot product that wants one side unsigned.
constexpr uint8_t kOffset = kZero - ByteDot::kSubtracted;

struct alignas(64) QueryChunk {
    uint32_t steps[kChunkSteps];
    // Minus what the offset adds to each short sum's halves, or to the long sum.
    uint32_t starts[kChunkSteps / kHeadSumSteps];
};

struct alignas(64) WeightChunk {
    uint32_t steps[kChunkSteps];
    uint32_t rest[kChunkSteps];  // the low bytes, or the factors in pairs
};

// Above log2(x) by at most 0.09, and finite for any bits.
INLINE Floats rough_log2(Floats x) { return fma(to_floats(Ints(x)), splat(0x1p-23f), splat(0.087f - 127)); }

// Those of a span's tokens, read once for all its passes.
struct TokenScales {
    alignas(64) float keys[kSpan], values[kSpan], value_logs[kSpan];
    bool are_read = false;

    INLINE void read(const Blocks& blocks, float largest_code) {
        if (std::exchange(are_read, true)) return;
        for (int64_t block = 0; block < blocks.count; ++block)
            UNROLL for (int i = 0; i < kBlock; i += kLanes) {
                const int64_t token = block * kBlock + i;
                const Floats scale = load(blocks.value_scales(block) + 4 * i);
                // A code cannot be NaN, so the score is if the value is, or if it could outweigh rough_exp2's floor.
                store(keys + token, fma(scale * 0x1p90f, Floats{}, load(blocks.key_scales(block) + 4 * i)));
                store(values + token, scale * largest_code);
                store(value_logs + token, rough_log2(scale));
            }
    }
};

struct IntegerBuffers {
    int64_t width, result_stride, chunk_stride;
    int64_t fetched;            // bytes, for each vector's width of a chunk that is read
    const QueryChunk* queries;  // [chunk][row], from this pass's first
    const float* query_scales;
    alignas(64) float scores[kMaxRows][kSpan];  // first as the bits of integers
    WeightChunk weights[kSpan / kChunk][kMaxRows];
    alignas(64) float run_scales[kMaxRows][kSpanRuns];
    alignas(64) uint32_t tall_weights[kSpan / 4][kLanes];  // as the two above, with rows across the lanes
    alignas(64) float tall_scales[kSpanRuns][kLanes];
    TokenScales scales;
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
                if constexpr (!Dot::kShortSums) EACH_SUM sums[row][i] = Words{} + in.queries[row].starts[0];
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

}  // namespace attention
