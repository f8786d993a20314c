// The softmax between attention's two products on the int8 KV: from integer scores to the bytes of the weights.
#pragma once

#include "integer_span_products.h"

namespace attention {

constexpr int kSoftmaxFetch = 512;       // bytes for each row and block
constexpr float kLargestWeight = 32000;  // both of its bytes can be signed, with room for the rounding of a peak

// 2 to the x, for x up to about 0, within 1.1e-4. It is never 0, and NaN stays NaN.
// Each line is done for all the vectors, since one alone would wait on its own results.
template <int kCount>
INLINE void rough_exp2(Floats (&x)[kCount]) {
    constexpr float kBiased = 0x1.8p23f + 127;
    Floats shifted[kCount], power[kCount];
#define EACH UNROLL for (int i = 0; i < kCount; ++i)
    EACH x[i] = max(unknown(-60), x[i]);
    EACH shifted[i] = x[i] + kBiased;
    EACH x[i] -= shifted[i] - kBiased;
    EACH power[i] = fma(splat(5.50089e-2f), x[i], splat(2.42211e-1f));
    EACH power[i] = fma(power[i], x[i], splat(6.93283e-1f));
    EACH power[i] = fma(power[i], x[i], splat(1));
    EACH x[i] = power[i] * Floats(Words(shifted[i]) << 23);
#undef EACH
}

// Gives each short sum a factor, by which its codes add up to 255 before rounding. So against values of 120, it cannot
// overflow. A block's four lie across four lanes.
INLINE void find_factors(const float* weights, int64_t blocks, Floats* inverses, WeightChunk (*to)[kMaxRows], int64_t row) {
    constexpr int kHalf = kBlock / 2;
    const Ints even = (lane_numbers() & 1) == 0;
    for (int64_t block = 0; block < blocks; ++block) {
        const float* at = weights + block * kBlock;
        Floats first = load(at), second = load(at + kHalf);
        UNROLL for (int i = kLanes; i < kHalf; i += kLanes) first += load(at + i), second += load(at + kHalf + i);
        const Floats sums = add_lanes<kLanes, 4>((even ? first : second) + exchange<1>(even ? second : first));
        const Ints factors = __builtin_convertvector(fma(sums, splat(1 / 255.f), splat(1)), Ints);
        inverses[block] = 1 / to_floats(factors);
        const Words pairs = Words(factors) | Words(exchange<2>(factors)) << 16;
        std::memcpy(to[block][row].rest, &pairs, 8);
    }
}

INLINE void to_one_byte(const float* weights, int64_t blocks, const Floats* inverses,
                              WeightChunk (*to)[kMaxRows], int64_t row) {
    constexpr int kHalf = kBlock / 2;
    const Ints even = (lane_numbers() & 1) == 0;
    for (int64_t block = 0; block < blocks; ++block) {
        const Floats own = inverses[block], other = exchange<1>(own), halves[] = {even ? own : other, even ? other : own};
        Words codes[kBlock / kLanes];
        UNROLL for (int i = 0; i < kBlock; i += kLanes)  // as in to_ints
            codes[i / kLanes] = Words(fma(load(weights + block * kBlock + i), halves[i / kHalf], splat(0x1.8p23f)));
        store_bytes(to[block][row].steps, codes);
    }
}

// Returns the sum of the rounded weights.
INLINE int32_t to_two_bytes(const float* weights, int64_t blocks, WeightChunk (*to)[kMaxRows], int64_t row) {
    Words codes[kBlock / kLanes], total = {};
    for (int64_t block = 0; block < blocks; ++block) {
        UNROLL for (int i = 0; i < kBlock / kLanes; ++i)
            total += codes[i] = Words(to_ints(load(weights + block * kBlock + i * kLanes)));
        store_bytes(to[block][row].rest, codes);
        UNROLL for (int i = 0; i < kBlock / kLanes; ++i) codes[i] = (codes[i] + 128) >> 8;
        store_bytes(to[block][row].steps, codes);
    }
    return add_lanes<kLanes>(total)[0];
}

class IntegerSoftmax {
public:
    void open() { scaled_end_ = 0; }

    // Turns each row's visible scores into weights, and the rest, up to the pass's length, into zeros.
    // Each part is done for all the rows, since within one row it would wait for the end of the last.
    NOINLINE void run(Pass& pass, IntegerBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        const int64_t fetched = ceil_div(pass.length, kBlock) * kSoftmaxFetch / (ByteDot::kShortSums ? 6 : 4);
        for (int64_t row = 0; row < pass.rows; ++row) ahead.fetch(fetched), find_max(pass, in, row);
        for (int64_t row = 0; row < pass.rows; ++row) weigh(pass, in, row, ahead);
        if constexpr (ByteDot::kShortSums)
            for (int64_t row = 0; row < pass.rows; ++row) {
                ahead.fetch(fetched);
                find_factors(in.scores[row], ceil_div(pass.key_end[row], kBlock), inverses_[row], in.weights, row);
            }
        for (int64_t row = 0; row < pass.rows; ++row) {
            const int64_t blocks = ceil_div(pass.key_end[row], kBlock);
            ahead.fetch(fetched);
            if constexpr (ByteDot::kShortSums) to_one_byte(in.scores[row], blocks, inverses_[row], in.weights, row);
            else in.weight_sums[row] = to_two_bytes(in.scores[row], blocks, in.weights, row);
            for (int64_t block = blocks; block * kBlock < pass.length; ++block) in.weights[block][row] = {};
        }
        pass.ahead = ahead;
    }

private:
    static constexpr int kVectors = kBlock / kLanes;

    static INLINE Ints in_range(int64_t first, int64_t key_begin, int64_t key_end) {
        return Words(lane_numbers() + int(first - key_begin)) < uint32_t(key_end - key_begin);
    }

    // Visits the blocks that a row sees, and says of each whether part of it is to be masked.
    static INLINE void for_blocks(int64_t key_begin, int64_t key_end, auto visit) {
        uint64_t first = key_begin / kBlock * kBlock;
        if (key_begin % kBlock) visit(first, true), first += kBlock;
        for (; first + kBlock <= uint64_t(key_end); first += kBlock) visit(first, false);
        if (first < uint64_t(key_end)) visit(first, true);
    }

    // A weight takes in its value's scale. The scale is set by the largest that the row can see: no other may matter.
    INLINE void scale_values(const Pass& pass, int64_t key_begin, int64_t key_end) {
        if (scaled_begin_ == key_begin && scaled_end_ == key_end) return;
        scaled_begin_ = key_begin, scaled_end_ = key_end;
        Floats largest[2] = {splat(1e-30f), splat(1e-30f)}, totals[2] = {};
        for_blocks(key_begin, key_end, [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            const uint8_t* scales = pass.values.value_scales(first / kBlock);
            UNROLL for (int i = 0; i < kVectors; ++i) {
                Floats scale = load(scales + 4 * kLanes * i);
                if (masked) scale = in_range(first + i * kLanes, key_begin, key_end) ? scale : Floats{};
                largest[i % 2] = max(scale, largest[i % 2]), totals[i % 2] += scale;
                store(value_scales_ + first + i * kLanes, scale);
            }
        });
        weight_scale_ = max_of(max(largest[0], largest[1])) / kLargestWeight + sum_of(totals[0] + totals[1]) * 0;
        const float inverse = 1 / weight_scale_;
        for (int64_t first = key_begin / kBlock * kBlock; first < key_end; first += kBlock)
            UNROLL for (int i = 0; i < kBlock; i += kLanes)
                store(value_scales_ + first + i, load(value_scales_ + first + i) * inverse);
    }

    static INLINE void find_max(const Pass& pass, IntegerBuffers& in, int64_t row) {
        const int64_t key_begin = pass.key_begin[row], key_end = pass.key_end[row];
        float* scores = in.scores[row];
        Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)};
        for_blocks(key_begin, key_end, [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            const uint8_t* key_scales = pass.values.key_scales(first / kBlock);
            UNROLL for (int i = 0; i < kBlock; i += kLanes) {
                Floats score = to_floats(load<Ints>(scores + first + i)) * load(key_scales + 4 * i);
                if (masked) score = in_range(first + i, key_begin, key_end) ? score : splat(-INFINITY);
                store(scores + first + i, score);
                peaks[i / kLanes % 2] = max(score, peaks[i / kLanes % 2]);
            }
        });
        pass.results[row * in.result_stride + in.width] = max_of(max(peaks[0], peaks[1])) * in.query_scales[row];
    }

    INLINE void weigh(const Pass& pass, IntegerBuffers& in, int64_t row, KvPrefetch& ahead) {
        const int64_t start = pass.key_begin[row] / kBlock * kBlock, key_end = pass.key_end[row];
        float *scores = in.scores[row], *result = pass.results + row * in.result_stride + in.width;
        in.weight_scales[row] = 0;
        if (!key_end) return;
        scale_values(pass, pass.key_begin[row], key_end);
        if (start) std::memset(scores, 0, 4 * start);
        const Floats scale = splat(in.query_scales[row]), below = splat(-result[0]);
        Floats totals[2] = {};
        for (int64_t first = start; first < key_end; first += kBlock) {
            ahead.fetch(kSoftmaxFetch / 2);
            Floats weights[kVectors];
            UNROLL for (int i = 0; i < kVectors; ++i) weights[i] = fma(load(scores + first + i * kLanes), scale, below);
            rough_exp2(weights);
            UNROLL for (int i = 0; i < kVectors; ++i) {
                totals[i % 2] += weights[i];
                store(scores + first + i * kLanes, weights[i] * load(value_scales_ + first + i * kLanes));
            }
        }
        in.weight_scales[row] = weight_scale_, result[1] = sum_of(totals[0] + totals[1]);
    }

    alignas(64) float value_scales_[kSpan];          // in units of the weights
    int64_t scaled_begin_ = 0, scaled_end_ = 0;  // for which those were made
    float weight_scale_ = 0;
    Floats inverses_[kMaxRows][kSpanBlocks];  // of the factors
};

}  // namespace attention
