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
        inverses[block] = 1 / __builtin_convertvector(factors, Floats);
        const Words pairs = Words(factors) | Words(exchange<2>(factors)) << 16;
        std::memcpy(to[block][row].rest, &pairs, 8);
    }
}

INLINE void stage_in_one_byte(const float* weights, int64_t blocks, const Floats* inverses, WeightChunk (*to)[kMaxRows], int64_t row) {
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
        return rows * (shape.width / kChunk * sizeof(QueryChunk) + 8) + kMaxRows * 2 * 4 * shape.width;
    }

    IntegerSpan(const Shape& shape, int64_t rows, float* memory) : scale_(shape.scale) {
        const int64_t most_rows = shape.task_rows + kMaxRows;
        buffers_.width = shape.width, buffers_.result_stride = shape.result, buffers_.chunk_stride = rows;
        room_ = memory;
        queries_ = reinterpret_cast<QueryChunk*>(room_ + kMaxRows * 2 * shape.width);
        query_units_ = reinterpret_cast<float*>(queries_ + most_rows * shape.width / kChunk);
        query_sums_ = reinterpret_cast<int32_t*>(query_units_ + most_rows);
        Products::prepare(pass_height(rows));
    }

    // Each stage is done for all the rows, here and in the softmax, since one row's would wait for the one before.
    void stage(const Args& op, int64_t kv_head, int64_t first_row, int64_t rows, const float* const* queries) {
        const int64_t width = buffers_.width;
        const float* rotated[kMaxRows];
        float inverses[kMaxRows];
        for (int64_t row = 0; row < rows; ++row)
            rotated[row] = rotate_head(op, room_ + row * 2 * width, [&](int64_t i) {
                return load_part(queries[row] + i, op.head_dim - i) * load(op.balance + kv_head * width + i);
            });
        for (int64_t row = 0; row < rows; ++row) {
            const float unit = head_unit(rotated[row], width, kQueryLimits);
            inverses[row] = 1 / unit, query_units_[first_row + row] = unit * scale_;
        }
        for (int64_t row = 0; row < rows; ++row) stage_codes(first_row + row, rotated[row], inverses[row]);
    }

    void open() { scaled_tokens_ = 0; }

    void attend(Pass& pass) {
        // The products leave to the softmax its share of the fetching, so that memory is never idle.
        const int64_t read = kChunk * kLanes, left = read - read * pass.rows * kSoftmaxFetch / (2 * kBlock * buffers_.width);
        buffers_.fetched = std::max(left, read / 2);
        buffers_.queries = queries_ + pass.first_row, buffers_.query_sums = query_sums_ + pass.first_row;
        Products::score(pass, buffers_);
        softmax(pass);
        Products::mix(pass, buffers_);
    }

private:
    static constexpr int kVectors = kBlock / kLanes;
    static constexpr int kSoftmaxFetch = 512;  // bytes for each row and block

    INLINE void stage_codes(int64_t row, const float* rotated, float inverse) {
        QueryChunk* chunk = queries_ + row;
        uint32_t total = 0;
        for (int64_t first = 0; first < buffers_.width; first += kChunk, chunk += buffers_.chunk_stride) {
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
        query_sums_[row] = total;
    }

    static INLINE Ints is_seen(int64_t first, int64_t hidden, int64_t visible) {
        return Words(lane_numbers() + int(first - hidden)) < uint32_t(visible - hidden);
    }

    // Visits the blocks that a row sees, and says of each whether part of it is to be masked.
    static INLINE void for_blocks(int64_t hidden, int64_t visible, auto visit) {
        uint64_t first = hidden / kBlock * kBlock;
        if (hidden % kBlock) visit(first, true), first += kBlock;
        for (; first + kBlock <= uint64_t(visible); first += kBlock) visit(first, false);
        if (first < uint64_t(visible)) visit(first, true);
    }

    // A weight takes in its value's scale. The unit is set by the largest that the row can see: no other may matter.
    INLINE void scale_values(const Pass& pass, int64_t hidden, int64_t visible) {
        if (scaled_hidden_ == hidden && scaled_tokens_ == visible) return;
        scaled_hidden_ = hidden, scaled_tokens_ = visible;
        Floats largest[2] = {splat(1e-30f), splat(1e-30f)}, totals[2] = {};
        for_blocks(hidden, visible, [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            const uint8_t* scales = pass.values.value_scales(first / kBlock);
            UNROLL for (int i = 0; i < kVectors; ++i) {
                Floats scale = load(scales + 4 * kLanes * i);
                if (masked) scale = is_seen(first + i * kLanes, hidden, visible) ? scale : Floats{};
                largest[i % 2] = max(scale, largest[i % 2]), totals[i % 2] += scale;
                store(value_scales_ + first + i * kLanes, scale);
            }
        });
        weight_unit_ = max_of(max(largest[0], largest[1])) / kLargestWeight + sum_of(totals[0] + totals[1]) * 0;
        const float inverse = 1 / weight_unit_;
        for (int64_t first = hidden / kBlock * kBlock; first < visible; first += kBlock)
            UNROLL for (int i = 0; i < kBlock; i += kLanes) store(value_scales_ + first + i, load(value_scales_ + first + i) * inverse);
    }

    // Turns each row's visible scores into weights, and the rest, up to the pass's length, into zeros.
    __attribute__((noinline)) void softmax(Pass& pass) {
        Cursor ahead = pass.ahead;
        const int64_t fetched = ceil_div(pass.length, kBlock) * kSoftmaxFetch / (ByteDot::kShortSums ? 6 : 4);
        for (int64_t row = 0; row < pass.rows; ++row) ahead.fetch(fetched), find_peak(pass, row);
        for (int64_t row = 0; row < pass.rows; ++row) weigh(pass, row, ahead);
        for (int64_t row = 0; ByteDot::kShortSums && row < pass.rows; ++row) {
            ahead.fetch(fetched);
            find_factors(scores_of(row), ceil_div(pass.visible[row], kBlock), inverses_[row], buffers_.weights, row);
        }
        for (int64_t row = 0; row < pass.rows; ++row) {
            const int64_t blocks = ceil_div(pass.visible[row], kBlock);
            ahead.fetch(fetched);
            if constexpr (ByteDot::kShortSums) stage_in_one_byte(scores_of(row), blocks, inverses_[row], buffers_.weights, row);
            else buffers_.weight_sums[row] = stage_in_two_bytes(scores_of(row), blocks, buffers_.weights, row);
            for (int64_t block = blocks; block * kBlock < pass.length; ++block) buffers_.weights[block][row] = {};
        }
        pass.ahead = ahead;
    }

    // The integer scores give way to floats, and those to weights.
    float* scores_of(int64_t row) { return reinterpret_cast<float*>(buffers_.scores[row]); }

    INLINE void find_peak(const Pass& pass, int64_t row) {
        const int64_t hidden = pass.hidden[row], visible = pass.visible[row];
        float* scores = scores_of(row);
        Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)};
        for_blocks(hidden, visible, [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            const uint8_t* key_scales = pass.values.key_scales(first / kBlock);
            UNROLL for (int i = 0; i < kBlock; i += kLanes) {
                Floats score = __builtin_convertvector(load<Ints>(scores + first + i), Floats) * load(key_scales + 4 * i);
                if (masked) score = is_seen(first + i, hidden, visible) ? score : splat(-INFINITY);
                store(scores + first + i, score);
                peaks[i / kLanes % 2] = max(score, peaks[i / kLanes % 2]);
            }
        });
        pass.results[row * buffers_.result_stride + buffers_.width] = max_of(max(peaks[0], peaks[1])) * query_units_[pass.first_row + row];
    }

    INLINE void weigh(const Pass& pass, int64_t row, Cursor& ahead) {
        const int64_t start = pass.hidden[row] / kBlock * kBlock, visible = pass.visible[row];
        float *scores = scores_of(row), *result = pass.results + row * buffers_.result_stride + buffers_.width;
        buffers_.weight_units[row] = 0;
        if (!visible) return;
        scale_values(pass, pass.hidden[row], visible);
        if (start) std::memset(scores, 0, 4 * start);
        const Floats unit = splat(query_units_[pass.first_row + row]), below = splat(-result[0]);
        Floats totals[2] = {};
        for (int64_t first = start; first < visible; first += kBlock) {
            ahead.fetch(kSoftmaxFetch / 2);
            Floats weights[kVectors];
            UNROLL for (int i = 0; i < kVectors; ++i) weights[i] = fma(load(scores + first + i * kLanes), unit, below);
            rough_exp2(weights);
            UNROLL for (int i = 0; i < kVectors; ++i) {
                totals[i % 2] += weights[i];
                store(scores + first + i * kLanes, weights[i] * load(value_scales_ + first + i * kLanes));
            }
        }
        buffers_.weight_units[row] = weight_unit_, result[1] = sum_of(totals[0] + totals[1]);
    }

    IntegerBuffers buffers_;
    alignas(64) float value_scales_[kSpan];  // in units of the weights
    Floats inverses_[kMaxRows][kSpanBlocks];  // of the factors
    int64_t scaled_hidden_ = 0, scaled_tokens_ = 0;  // for which the factors are made
    float weight_unit_ = 0;
    float scale_, *room_, *query_units_;
    QueryChunk* queries_;
    int32_t* query_sums_;
};

}  // namespace attention
