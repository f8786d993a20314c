// The first product and the softmax of a tall pass, with its rows across the lanes.
//
// A run's scores stay in registers, and its peak and its sum take no shuffles. Each lane does the arithmetic of
// IntegerSoftmax<RunCodes> in the same order, so a row has the same bits by either.
#pragma once

#include "integer_span_softmax.h"

namespace attention {

// In reduce_each's order.
template <int kCount>
INLINE Floats add_in_pairs(const Floats* vectors) {
    if constexpr (kCount > 1) return add_in_pairs<kCount / 2>(vectors) + add_in_pairs<kCount / 2>(vectors + kCount / 2);
    return *vectors;
}

class TallSoftmax {
public:
    static constexpr int kLeastRows = 11;  // fewer are faster with tokens across the lanes
    static constexpr uint32_t kQueryOffset = 0x80808080;  // here the queries are the unsigned side

    void open() { has_starts_ = false; }

    // `queries` is [step][row], with `stride` rows.
    NOINLINE void run(Pass& pass, IntegerBuffers& in, const uint32_t* queries, int64_t stride) {
        KvPrefetch ahead = pass.ahead;
        if (!std::exchange(has_starts_, true)) find_starts(pass, in);
        in.scales.read(pass.values, RunCodes::kLargest);

        Ints begins = {}, ends = {};
        int64_t common_begin = 0, common_end = kSpan;
        for (int64_t row = 0; row < pass.rows; ++row) {
            begins[row] = pass.key_begin[row], ends[row] = pass.key_end[row];
            common_begin = std::max(common_begin, pass.key_begin[row]);
            common_end = std::min(common_end, pass.key_end[row]);
        }
        const Floats query_scales = lane_numbers() < int(pass.rows) ? load(in.query_scales) : Floats{};

        int64_t run = 0;
        for (int64_t first = 0; first < pass.length; first += kRun, ++run) {
            Words sums[kRun];
            UNROLL for (int i = 0; i < kRun; ++i) sums[i] = Words{} + starts_[first + i];
            const uint8_t* keys = pass.keys.list[first / kBlock] + 4 * (first % kBlock);
            ahead.fetch(kRun * in.width);
            PRAGMA(GCC unroll 1)
            for (int64_t step = 0; step < in.width / 4; ++step, keys += 4 * kBlock) {
                const Bytes query = load<Bytes>(queries + step * stride);
                UNROLL for (int i = 0; i < kRun; ++i)
                    sums[i] = ByteDot::dot(sums[i], query, Words{} + load<uint32_t>(keys + 4 * i));
            }
            const bool all_see_it = first >= common_begin && first + kRun <= common_end;
            if (all_see_it) weigh<false>(in, run, sums, query_scales, begins, ends);
            else weigh<true>(in, run, sums, query_scales, begins, ends);
        }
        for (; run < kSpanRuns; ++run) peaks_[run] = splat(kBelowAll), totals_[run] = Floats{};
        finish(pass, in);
        pass.ahead = ahead;
    }

private:
    // The keys are signed, so each token's sum starts from minus what the queries' offset adds to it.
    INLINE void find_starts(const Pass& pass, const IntegerBuffers& in) {
        for (int64_t block = 0; block < pass.keys.count; ++block) {
            pass.values.fetch_scales(block);
            Words sums[kBlockVectors] = {};
            for (int64_t step = 0; step < in.width / 4; ++step)
                UNROLL for (int i = 0; i < kBlockVectors; ++i) {
                    const Words keys = load<Words>(pass.keys.list[block] + 4 * (step * kBlock + i * kLanes));
                    sums[i] = ByteDot::dot(sums[i], Bytes(Words{} + kQueryOffset), keys);
                }
            UNROLL for (int i = 0; i < kBlockVectors; ++i) store(starts_ + block * kBlock + i * kLanes, -sums[i]);
        }
    }

    template <bool kMasked>
    INLINE void weigh(IntegerBuffers& in, int64_t run, const Words (&sums)[kRun], Floats query_scales, Ints begins,
                      Ints ends) {
        const int first = run * kRun;
        const auto is_seen = [&](int i) { return Words(first + i - begins) < Words(ends - begins); };
        Floats weights[kRun], peaks[4];
        UNROLL for (int i = 0; i < kRun; ++i) {
            weights[i] = to_floats(Ints(sums[i])) * in.scales.keys[first + i];
            if (kMasked) weights[i] = is_seen(i) ? weights[i] : splat(-INFINITY);
            const Floats size = fma(weights[i], query_scales, splat(in.scales.value_logs[first + i]));
            peaks[i % 4] = i < 4 ? size : max(size, peaks[i % 4]);
        }
        const Floats peak = max(max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3])), unknown(kBelowAll));
        Floats totals[kRun / 4];
        UNROLL for (int step = 0; step < kRun / 4; ++step) {
            Floats four[4];
            UNROLL for (int i = 0; i < 4; ++i) four[i] = fma(weights[4 * step + i], query_scales, -peak);
            rough_exp2(four);
            totals[step] = add_in_pairs<4>(four);
            Words bytes = Words{} + (kRounderBits ^ kRounderBits << 8);  // later ones are shifted out
            UNROLL for (int i = 0; i < 4; ++i) {
                Floats scale = splat(in.scales.values[first + 4 * step + i]);
                if (kMasked) scale = is_seen(4 * step + i) ? scale : Floats{};
                bytes ^= rounded_product(four[i], scale) << 8 * i;
            }
            store(in.tall_weights[first / 4 + step], bytes);
        }
        peaks_[run] = peak, totals_[run] = add_in_pairs<kRun / 4>(totals);
    }

    INLINE void finish(const Pass& pass, IntegerBuffers& in) {
        Floats peak = peaks_[0], totals = {};
        UNROLL for (int run = 1; run < kSpanRuns; ++run) peak = max(peaks_[run], peak);
        UNROLL for (int run = 0; run < kSpanRuns; ++run) {
            const Floats scale = RunCodes::scale_of(peaks_[run], peak);
            store(in.tall_scales[run], scale), totals += totals_[run] * scale;
        }
        totals *= RunCodes::kLaneShare;
        for (int64_t row = 0; row < pass.rows; ++row)
            store(total_of(pass, in, row), splat(totals[row])), peak_of(pass, in, row) = peak[row];
    }

    static constexpr uint32_t kRounderBits = 0x4b400000;  // those of rounded_product above its integer

    Floats peaks_[kSpanRuns], totals_[kSpanRuns];
    alignas(64) uint32_t starts_[kSpan];
    bool has_starts_ = false;
};

}  // namespace attention
