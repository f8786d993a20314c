// How the softmax's weights become bytes, and their product with the int8 values.
//
// One token may outweigh each of the others by thousands, so a byte in one scale for the whole span is too coarse.
// Each kind of dot product has its own way around that: a Codes class, with
//
//   kLargest        what the largest weight counts, with room for the rounding of a peak
//   kScalesRuns     whether that is so in each run of tokens, or only in the span
//   put             takes one block of a row's weights, and their values' scales
//   finish          follows the last row
//   multiply        gives the sums of up to kMostRows rows and some columns, in the unit of the row's peak
#pragma once

#include "integer_span_keys.h"

namespace attention {

using BlockFloats = Floats[kBlockVectors];

// Its low bits are the nearest integer to a * b, as in to_ints.
INLINE Words rounded_product(Floats a, Floats b) { return Words(fma(a, b, splat(0x1.8p23f))); }

// The product takes every row to the pass's length.
INLINE void clear_unseen(const Pass& pass, IntegerBuffers& in) {
    for (int64_t row = 0; row < pass.rows; ++row) {
        for (int64_t block = 0; block < pass.key_begin[row] / kBlock; ++block) in.weights[block][row] = {};
        for (int64_t block = ceil_div(pass.key_end[row], kBlock); block * kBlock < pass.length; ++block)
            in.weights[block][row] = {};
    }
}

// For long sums with an unsigned side, as VNNI's: one byte, and a scale for each run. That of an unseen run is 0.
// Runs of a whole block would have 1.3 times the error.
struct RunCodes {
    static constexpr float kLargest = 253;
    static constexpr bool kScalesRuns = true;
    static constexpr int kMostRows = kMaxRows / 2;  // the registers hold both their sums and their totals
    static constexpr float kLaneShare = kLargest / kLanes;  // from the sum of the scaled weights to a lane of a result

    static INLINE Floats scale_of(Floats run_peak, Floats peak) { return exp2(run_peak - peak) * (1 / kLargest); }

    static INLINE void put(IntegerBuffers& in, int64_t row, int64_t block, BlockFloats& weights, BlockFloats& scales) {
        Words codes[kBlockVectors];
        UNROLL for (int i = 0; i < kBlockVectors; ++i) codes[i] = rounded_product(weights[i], scales[i]);
        store_bytes(in.weights[block][row].steps, codes);
    }

    static INLINE void finish(const Pass&, IntegerBuffers&, KvPrefetch&) {}

    template <int kRows, int kVectors, bool kTall = false>
    static INLINE void multiply(Floats (&totals)[kRows][kVectors], const Pass& pass, const IntegerBuffers& in,
                                int64_t first_row, int64_t column, KvPrefetch& ahead) {
        const int64_t pitch = 4 * in.width;
        EACH_SUM totals[row][i] = Floats{};
        PRAGMA(GCC unroll 1)
        for (int64_t block = 0; block * kBlock < pass.length; ++block) {
            const uint8_t* values = pass.values.list[block] + 4 * column;
            const auto weights_of = [&](int row, int step) {
                if (kTall) return (in.tall_weights[block * kChunkSteps + step] + first_row)[row];
                return in.weights[block][first_row + row].steps[step];
            };
            const auto run_scale = [&](int row, int64_t run) {
                return kTall ? (in.tall_scales[run] + first_row)[row] : in.run_scales[first_row + row][run];
            };
            ahead.fetch(kVectors * in.fetched);
            UNROLL for (int run = 0; run < kBlock / kRun; ++run) {
                Words sums[kRows][kVectors];
                EACH_SUM sums[row][i] = Words{};
                UNROLL for (int step = run * kRun / 4; step < (run + 1) * kRun / 4; ++step, values += pitch) {
                    EACH_SUM {
                        const Bytes weights = Bytes(Words{} + weights_of(row, step));
                        sums[row][i] = ByteDot::dot(sums[row][i], weights, load<Words>(values + 4 * kLanes * i));
                    }
                }
                EACH_SUM {
                    const Floats scale = splat(run_scale(row, block * (kBlock / kRun) + run));
                    totals[row][i] = fma(to_floats(Ints(sums[row][i])), scale, totals[row][i]);
                }
            }
        }
    }
};

// The same, as a tall pass leaves them.
struct TallRunCodes : RunCodes {
    template <int kRows, int kVectors>
    static INLINE void multiply(Floats (&totals)[kRows][kVectors], auto&&... arguments) {
        RunCodes::multiply<kRows, kVectors, true>(totals, arguments...);
    }
};

// For signed long sums, as Arm's and AMX's: 15 bits, multiplied a byte at a time.
struct TwoByteCodes {
    static constexpr float kLargest = 32000;
    static constexpr bool kScalesRuns = false;
    static constexpr int kMostRows = kMaxRows;

    static INLINE void put(IntegerBuffers& in, int64_t row, int64_t block, BlockFloats& weights, BlockFloats& scales) {
        Words low[kBlockVectors], high[kBlockVectors];
        UNROLL for (int i = 0; i < kBlockVectors; ++i)
            low[i] = rounded_product(weights[i], scales[i]), high[i] = (low[i] + 128) >> 8;
        store_bytes(in.weights[block][row].steps, high), store_bytes(in.weights[block][row].rest, low);
    }

    static INLINE void finish(const Pass& pass, IntegerBuffers& in, KvPrefetch&) { clear_unseen(pass, in); }

    template <int kRows, int kVectors>
    static INLINE void multiply(Floats (&results)[kRows][kVectors], const Pass& pass, const IntegerBuffers& in,
                                int64_t first_row, int64_t column, KvPrefetch& ahead) {
        const int64_t pitch = 4 * in.width;
        Words totals[kRows][kVectors];
        EACH_SUM totals[row][i] = Words{};
        UNROLL for (int low = 0; low < 2; ++low) {
            EACH_SUM totals[row][i] <<= 8;
            PRAGMA(GCC unroll 1)
            for (int64_t block = 0; block * kBlock < pass.length; ++block) {
                const uint8_t* values = pass.values.list[block] + 4 * column;
                ahead.fetch(kVectors * in.fetched / 2);
                UNROLL for (int step = 0; step < kChunkSteps; ++step, values += pitch)
                    add_bytes(totals, values, in.weights[block] + first_row, low * kChunkSteps + step);
            }
        }
        EACH_SUM results[row][i] = to_floats(Ints(totals[row][i])) * (1 / kLargest);
    }
};

// For short sums, as AVX2's: one unsigned byte, and a factor for each sum, by which its codes add up to 255 before
// rounding. So against values of 120, it cannot overflow. A block's four factors lie across four lanes.
struct ShortSumCodes {
    static constexpr float kLargest = 32000;
    static constexpr bool kScalesRuns = false;
    static constexpr int kMostRows = kMaxRows;
    static constexpr int kHalf = kBlock / 2;

    static INLINE void put(IntegerBuffers& in, int64_t row, int64_t block, BlockFloats& weights, BlockFloats& scales) {
        UNROLL for (int i = 0; i < kBlockVectors; ++i)
            store(in.scores[row] + block * kBlock + i * kLanes, weights[i] * scales[i]);
    }

    static INLINE void finish(const Pass& pass, IntegerBuffers& in, KvPrefetch& ahead) {
        const int64_t fetched = ceil_div(pass.length, kBlock) * kSoftmaxFetch / 6;
        Floats inverses[kMaxRows][kSpanBlocks];
        const auto each_block = [&](auto visit) __attribute__((always_inline)) {
            for (int64_t row = 0; row < pass.rows; ++row) {
                const int64_t end = ceil_div(pass.key_end[row], kBlock);
                ahead.fetch(fetched);
                for (int64_t block = pass.key_begin[row] / kBlock; block < end; ++block)
                    visit(in.scores[row] + block * kBlock, inverses[row][block], in.weights[block][row]);
            }
        };
        each_block([](const float* weights, Floats& inverse, WeightChunk& to) { inverse = find_factors(weights, to); });
        each_block([](const float* weights, Floats& inverse, WeightChunk& to) { divide(weights, inverse, to); });
        clear_unseen(pass, in);
    }

    // Returns their inverses.
    static INLINE Floats find_factors(const float* weights, WeightChunk& to) {
        const Ints even = (lane_numbers() & 1) == 0;
        Floats first = load(weights), second = load(weights + kHalf);
        UNROLL for (int i = kLanes; i < kHalf; i += kLanes)
            first += load(weights + i), second += load(weights + kHalf + i);
        const Floats sums = add_lanes<kLanes, 4>((even ? first : second) + exchange<1>(even ? second : first));
        const Ints factors = __builtin_convertvector(fma(sums, splat(1 / 255.f), splat(1)), Ints);
        const Words pairs = Words(factors) | Words(exchange<2>(factors)) << 16;
        std::memcpy(to.rest, &pairs, 8);
        return 1 / to_floats(factors);
    }

    static INLINE void divide(const float* weights, Floats inverses, WeightChunk& to) {
        const Ints even = (lane_numbers() & 1) == 0;
        const Floats other = exchange<1>(inverses), halves[] = {even ? inverses : other, even ? other : inverses};
        Words codes[kBlockVectors];
        UNROLL for (int i = 0; i < kBlock; i += kLanes)
            codes[i / kLanes] = rounded_product(load(weights + i), halves[i / kHalf]);
        store_bytes(to.steps, codes);
    }

    template <int kRows, int kVectors, class Dot = ByteDot>
    static INLINE void multiply(Floats (&results)[kRows][kVectors], const Pass& pass, const IntegerBuffers& in,
                                int64_t first_row, int64_t column, KvPrefetch& ahead) {
        const int64_t pitch = 4 * in.width;
        Words totals[kRows][kVectors];
        EACH_SUM totals[row][i] = Words{};
        PRAGMA(GCC unroll 1)
        for (int64_t block = 0; block * kBlock < pass.length; ++block) {
            const uint8_t* values = pass.values.list[block] + 4 * column;
            const WeightChunk* x = in.weights[block] + first_row;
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
        EACH_SUM results[row][i] = to_floats(Ints(totals[row][i])) * (1 / kLargest);
    }
};

template <class Codes>
struct IntegerPv {
    template <int kRows, int kVectors = vectors_for(kRows * kMaxRows / Codes::kMostRows)>
    static NOINLINE void run(Pass& pass, IntegerBuffers& in, int64_t first_row) {
        KvPrefetch ahead = pass.ahead;
        for (int64_t column = 0; column < in.width; column += kVectors * kLanes) {
            Floats results[kRows][kVectors];
            Codes::multiply(results, pass, in, first_row, column, ahead);
            EACH_SUM store(pass.results + (first_row + row) * in.result_stride + column + i * kLanes, results[row][i]);
        }
        pass.ahead = ahead;
    }
};

}  // namespace attention
