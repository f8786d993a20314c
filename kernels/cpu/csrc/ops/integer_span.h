// Attention over one span of the int8 KV: the queries' codes, and the order of the work.
#pragma once

#include "integer_span_tall.h"

namespace attention {

// Against keys, these keep short sums from overflowing, as quantize.h's do against weights.
constexpr CodeLimits kQueryLimits = {integer::kLargest, ByteDot::kShortSums ? integer::kLargestPair : INFINITY,
                                     ByteDot::kShortSums ? integer::kLongest : INFINITY};

struct IntegerProducts {
    using LongSumCodes = std::conditional_t<ByteDot::kSubtracted == 0, RunCodes, TwoByteCodes>;
    using Codes = std::conditional_t<ByteDot::kShortSums, ShortSumCodes, LongSumCodes>;

    static INLINE void prepare(int /*rows*/) {}
    static void qk(Pass& pass, IntegerBuffers& in) { with_rows<IntegerQk>(pass.rows, pass, in); }

    template <class Weights = Codes>
    static void pv(Pass& pass, IntegerBuffers& in) {
        for (int64_t first = 0; first < pass.rows; first += Codes::kMostRows) {
            const int64_t rows = std::min<int64_t>(pass.rows - first, Codes::kMostRows);
            with_rows<IntegerPv<Weights>, Codes::kMostRows>(rows, pass, in, first);
        }
    }
};

template <class Products = IntegerProducts>
class IntegerSpan {
    // Only AVX-512 has the registers for a run's scores.
    static constexpr bool kHasTall = Products::Codes::kScalesRuns && kLanes == kRun;

public:
    static int64_t bytes(const Shape& shape) {
        const int64_t rows = shape.task_rows + kMaxPassRows;  // AMX and a tall pass read past the last
        const int64_t each = shape.width / kChunk * sizeof(QueryChunk) + kHasTall * shape.width + 4;
        return rows * each + kMaxRows * 2 * 4 * shape.width;
    }

    static int64_t height(int64_t rows) { return kHasTall && rows > kMaxRows ? kLanes : pass_height(rows); }

    IntegerSpan(const Shape& shape, int64_t rows, float* memory) : softmax_scale_(shape.scale) {
        const int64_t most_rows = shape.task_rows + kMaxPassRows;
        buffers_.width = shape.width, buffers_.result_stride = shape.result, buffers_.chunk_stride = rows;
        buffer_ = memory;
        queries_ = reinterpret_cast<QueryChunk*>(buffer_ + kMaxRows * 2 * shape.width);
        query_scales_ = reinterpret_cast<float*>(queries_ + most_rows * shape.width / kChunk);
        if (kHasTall && rows >= TallSoftmax::kLeastRows)
            tall_queries_ = reinterpret_cast<uint32_t*>(query_scales_ + most_rows);
        Products::prepare(pass_height(rows));
    }

    // Each part is done for all the rows, as in the softmax.
    void pack(const Args& op, int64_t kv_head, int64_t first_row, int64_t rows, const float* const* queries) {
        const int64_t width = buffers_.width;
        const float* rotated[kMaxRows];
        float inverses[kMaxRows];
        for (int64_t row = 0; row < rows; ++row)
            rotated[row] = rotate_head(op, buffer_ + row * 2 * width, [&](int64_t i) {
                return load_part(queries[row] + i, op.head_dim - i) * load(op.balance + kv_head * width + i);
            });
        for (int64_t row = 0; row < rows; ++row) {
            const float scale = head_scale(rotated[row], width, kQueryLimits);
            inverses[row] = 1 / scale, query_scales_[first_row + row] = scale * softmax_scale_;
        }
        for (int64_t row = 0; row < rows; ++row) quantize(first_row + row, rotated[row], inverses[row]);
    }

    void open() { buffers_.scales.are_read = false, tall_.open(); }

    void attend(Pass& pass) {
        // The products leave to the softmax its share of the fetching, so that memory is never idle.
        const int64_t read = kChunk * kLanes;
        const int64_t left = read - read * pass.rows * kSoftmaxFetch / (2 * kBlock * buffers_.width);
        buffers_.fetched = std::max(left, read / 2);
        buffers_.queries = queries_ + pass.first_row;
        buffers_.query_scales = query_scales_ + pass.first_row;
        if constexpr (kHasTall)
            if (pass.rows >= TallSoftmax::kLeastRows) {
                tall_.run(pass, buffers_, tall_queries_ + pass.first_row, buffers_.chunk_stride);
                return Products::template pv<TallRunCodes>(pass, buffers_);
            }
        Products::qk(pass, buffers_);
        softmax_.run(pass, buffers_);
        Products::pv(pass, buffers_);
    }

private:
    INLINE void quantize(int64_t row, const float* rotated, float inverse) {
        QueryChunk* chunk = queries_ + row;
        Words total = {};
        for (int64_t first = 0; first < buffers_.width; first += kChunk, chunk += buffers_.chunk_stride) {
            constexpr int kSumVectors = 4 * kHeadSumSteps / kLanes;
            Words codes[kChunk / kLanes];
            UNROLL for (int sum = 0; sum < kChunkSteps / kHeadSumSteps; ++sum) {
                Words halves = {};
                UNROLL for (int i = sum * kSumVectors; i < (sum + 1) * kSumVectors; ++i)
                    halves += codes[i] = Words(to_ints(load(rotated + first + i * kLanes) * inverse));
                total += halves;
                if constexpr (!ByteDot::kShortSums) continue;
                halves = add_lanes<kLanes, 4>(halves + exchange<1>(halves));
                chunk->starts[sum] = (halves[0] * -kOffset & 0xffff) | halves[2] * -kOffset << 16;
            }
            store_bytes(chunk->steps, codes);
            if (!kHasTall || !tall_queries_) continue;
            uint32_t* to = tall_queries_ + first / 4 * buffers_.chunk_stride + row;
            UNROLL for (int step = 0; step < kChunkSteps; ++step)
                to[step * buffers_.chunk_stride] = chunk->steps[step] ^ TallSoftmax::kQueryOffset;
        }
        if constexpr (!ByteDot::kShortSums) queries_[row].starts[0] = add_lanes<kLanes>(total)[0] * -kOffset;
    }

    IntegerBuffers buffers_;
    IntegerSoftmax<typename Products::Codes> softmax_;
    TallSoftmax tall_;
    uint32_t* tall_queries_ = nullptr;  // [step][row]
    float softmax_scale_, *buffer_, *query_scales_;
    QueryChunk* queries_;
};

}  // namespace attention
