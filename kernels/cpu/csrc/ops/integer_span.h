// Attention over one span of the int8 KV: the operands of its two products, and the softmax between them.
#pragma once

#include "integer_span_products.h"

namespace attention {

// Against keys, these keep short sums from overflowing, as integer_staging.h's do against weights.
constexpr CodeLimits kQueryLimits = {integer::kLargest, ByteDot::kShortSums ? integer::kLargestPair : INFINITY,
                                     ByteDot::kShortSums ? integer::kLongest : INFINITY};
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
// overflow. A block's four lie across four lanes. The work is in two loops, since one would wait for each division.
INLINE void stage_with_factors(const float* weights, int64_t blocks, WeightChunk (*to)[kMaxRows], int64_t row) {
    constexpr int kHalf = kBlock / 2;
    const Ints even = (lane_numbers() & 1) == 0;
    Floats inverses[kSpan / kBlock];
    for (int64_t block = 0; block < blocks; ++block) {
        const float* at = weights + block * kBlock;
        Floats first = load(at), second = load(at + kHalf);
        UNROLL for (int i = kLanes; i < kHalf; i += kLanes) first += load(at + i), second += load(at + kHalf + i);
        const Floats sums = add_lanes<kLanes, 4>((even ? first : second) + exchange<1>(even ? second : first));
        const Ints factors = __builtin_convertvector(fma(sums, splat(1 / 255.f), splat(1)), Ints);
        inverses[block] = 1 / __builtin_convertvector(factors, Floats);
        const Words pairs = Words(factors) | Words(exchange<2>(factors)) << 16;
        std::memcpy(to[block][row].rest, &pairs, 8);
    }
    for (int64_t block = 0; block < blocks; ++block) {
        const Floats own = inverses[block], other = exchange<1>(own), halves[] = {even ? own : other, even ? other : own};
        Words codes[kBlock / kLanes];
        UNROLL for (int i = 0; i < kBlock; i += kLanes)  // as in to_ints
            codes[i / kLanes] = Words(fma(load(weights + block * kBlock + i), halves[i / kHalf], splat(0x1.8p23f)));
        store_bytes(to[block][row].steps, codes);
    }
}

// Returns the sum of the rounded weights.
INLINE int32_t stage_in_two_bytes(const float* weights, int64_t blocks, WeightChunk (*to)[kMaxRows], int64_t row) {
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

template <class Products = IntegerProducts>
class IntegerSpan {
public:
    static int64_t bytes(const Shape& shape) {
        const int64_t rows = shape.task_rows + kMaxRows;  // AMX reads past a short pass
        return rows * (shape.width / kChunk * sizeof(QueryChunk) + 8) + 2 * 4 * shape.width;
    }

    IntegerSpan(const Shape& shape, int64_t rows, float* memory) : scale_(shape.scale) {
        const int64_t most_rows = shape.task_rows + kMaxRows;
        buffers_.width = shape.width, buffers_.result_stride = shape.result, buffers_.chunk_stride = rows;
        room_ = memory;
        queries_ = reinterpret_cast<QueryChunk*>(room_ + 2 * shape.width);
        query_units_ = reinterpret_cast<float*>(queries_ + most_rows * shape.width / kChunk);
        query_sums_ = reinterpret_cast<int32_t*>(query_units_ + most_rows);
        Products::prepare(pass_height(rows));
    }

    void stage(const Args& op, int64_t kv_head, int64_t row, const float* query) {
        const int64_t width = buffers_.width;
        const float* rotated = rotate_head(op, room_, [&](int64_t i) {
            return load_part(query + i, op.head_dim - i) * load(op.balance + kv_head * width + i);
        });
        const float unit = head_unit(rotated, width, kQueryLimits), inverse = 1 / unit;
        QueryChunk* chunk = queries_ + row;
        uint32_t total = 0;
        for (int64_t first = 0; first < width; first += kChunk, chunk += buffers_.chunk_stride) {
            constexpr int kSumVectors = 4 * kHeadSumSteps / kLanes;
            Words codes[kChunk / kLanes];
            UNROLL for (int sum = 0; sum < kChunkSteps / kHeadSumSteps; ++sum) {
                Words halves = {};
                UNROLL for (int i = sum * kSumVectors; i < (sum + 1) * kSumVectors; ++i)
                    halves += codes[i] = Words(to_ints(load(rotated + first + i * kLanes) * inverse));
                halves = add_lanes<kLanes, 4>(halves + exchange<1>(halves));
                chunk->starts[sum] = (halves[0] * -kOffset & 0xffff) | halves[2] * -kOffset << 16;
                total += halves[0] + halves[2];
            }
            store_bytes(chunk->steps, codes);
        }
        query_units_[row] = unit * scale_, query_sums_[row] = total;
    }

    void open(const Pass& pass) {
        scaled_tokens_ = 0;
        if (pass.values.count < kSpanBlocks) pass.values.fetch();  // scoring would fetch only part of them
        for (int64_t token = 0; token < pass.values.count * kBlock; token += 16)
            prefetch(pass.values.key_scales(token)), prefetch(pass.values.value_scales(token));
    }

    void attend(Pass& pass) {
        buffers_.queries = queries_ + pass.first_row, buffers_.query_sums = query_sums_ + pass.first_row;
        Products::score(pass, buffers_);
        for (int64_t row = 0; row < pass.rows; ++row) pass.hidden[row] ? softmax<true>(pass, row) : softmax<false>(pass, row);
        Products::mix(pass, buffers_);
    }

private:
    static INLINE Ints is_seen(int64_t first, int64_t hidden, int64_t visible) {
        return Words(lane_numbers() + int(first - hidden)) < uint32_t(visible - hidden);
    }

    // A weight takes in its value's scale. The unit is set by the largest that the row can see: no other may matter.
    INLINE void scale_values(const Blocks& values, int64_t hidden, int64_t visible) {
        if (scaled_hidden_ == hidden && scaled_tokens_ == visible) return;
        scaled_hidden_ = hidden, scaled_tokens_ = visible;
        const uint64_t length = round_up(visible, kBlock);
        Floats largest = splat(1e-30f), total = {};
        for (uint64_t i = 0; i < length; i += kLanes) {
            const Floats scale = is_seen(i, hidden, visible) ? load(values.value_scales(i)) : Floats{};
            largest = max(scale, largest), total += scale;
            store(value_factors_ + i, scale);
        }
        weight_unit_ = max_of(largest) / kLargestWeight + sum_of(total) * 0;
        const float inverse = 1 / weight_unit_;
        for (uint64_t i = 0; i < length; i += kLanes) store(value_factors_ + i, load(value_factors_ + i) * inverse);
    }

    // Turns a row's visible scores into weights, and the rest, up to the pass's length, into zeros.
    template <bool kHides>
    __attribute__((noinline)) void softmax(const Pass& pass, int64_t row) {
        constexpr int kVectors = kBlock / kLanes;
        const int64_t hidden = kHides ? pass.hidden[row] : 0, visible = pass.visible[row];
        const int64_t first_block = hidden / kBlock, blocks = ceil_div(visible, kBlock);
        for (int64_t block = blocks; block * kBlock < pass.length; ++block) buffers_.weights[block][row] = {};
        buffers_.weight_sums[row] = 0, buffers_.weight_units[row] = 0;
        if (!visible) return;
        scale_values(pass.values, hidden, visible);

        alignas(64) float scores[kSpan];
        Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)};
        const auto scale_scores = [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            const uint8_t* key_scales = pass.values.key_scales(first);
            UNROLL for (int i = 0; i < kBlock; i += kLanes) {
                const Floats sums = __builtin_convertvector(load<Ints>(buffers_.scores[row] + first + i), Floats);
                Floats score = sums * load(key_scales + 4 * i);
                if (masked) score = is_seen(first + i, hidden, visible) ? score : splat(-INFINITY);
                store(scores + first + i, score);
                peaks[i / kLanes % 2] = max(score, peaks[i / kLanes % 2]);
            }
        };
        if constexpr (kHides) std::fill_n(scores, first_block * kBlock, 0.f), scale_scores(first_block * kBlock, true);
        for (int64_t block = first_block + kHides; block < visible / kBlock; ++block)
            scale_scores(block * kBlock, false);
        if (visible % kBlock) scale_scores((blocks - 1) * kBlock, true);

        const float unit = query_units_[pass.first_row + row], peak = max_of(max(peaks[0], peaks[1])) * unit;
        Floats totals[2] = {};
        for (int64_t first = first_block * kBlock; first < visible; first += kBlock) {
            Floats weights[kVectors];
            UNROLL for (int i = 0; i < kVectors; ++i)
                weights[i] = fma(load(scores + first + i * kLanes), splat(unit), splat(-peak));
            rough_exp2(weights);
            UNROLL for (int i = 0; i < kVectors; ++i) {
                totals[i % 2] += weights[i];
                store(scores + first + i * kLanes, weights[i] * load(value_factors_ + first + i * kLanes));
            }
        }
        if constexpr (ByteDot::kShortSums) stage_with_factors(scores, blocks, buffers_.weights, row);
        else buffers_.weight_sums[row] = stage_in_two_bytes(scores, blocks, buffers_.weights, row);
        buffers_.weight_units[row] = weight_unit_;
        float* result = pass.results + row * buffers_.result_stride;
        result[buffers_.width] = peak;
        result[buffers_.width + 1] = sum_of(totals[0] + totals[1]);
    }

    IntegerBuffers buffers_;
    alignas(64) float value_factors_[kSpan];
    int64_t scaled_hidden_ = 0, scaled_tokens_ = 0;  // for which the factors are made
    float weight_unit_ = 0;
    float scale_, *room_, *query_units_;
    QueryChunk* queries_;
    int32_t* query_sums_;
};

}  // namespace attention
