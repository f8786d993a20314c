// The softmax between attention's two products on the int8 KV: from integer scores to weights.
//
// A weight takes in its value's scale. So the peak that is taken from the scores is that of score + log2(scale), and
// the largest weight then fills its code.
#pragma once

#include "integer_span_values.h"

namespace attention {

// 2 to the x, for x up to 127, within 1.1e-4. It is never below 2^-60, and NaN stays NaN.
// Each line is done for all the vectors, since one alone would wait on its own results.
INLINE void rough_exp2(BlockFloats& x) {
    constexpr float kBiased = 0x1.8p23f + 127;
    BlockFloats shifted, power;
#define EACH UNROLL for (int i = 0; i < kBlockVectors; ++i)
    EACH x[i] = max(unknown(-60), x[i]);
    EACH shifted[i] = x[i] + kBiased;
    EACH x[i] -= shifted[i] - kBiased;
    EACH power[i] = fma(splat(5.50089e-2f), x[i], splat(2.42211e-1f));
    EACH power[i] = fma(power[i], x[i], splat(6.93283e-1f));
    EACH power[i] = fma(power[i], x[i], splat(1));
    EACH x[i] = power[i] * Floats(Words(shifted[i]) << 23);
#undef EACH
}

// Above log2(x) by at most 0.09, and finite for any bits.
INLINE Floats rough_log2(Floats x) { return fma(to_floats(Ints(x)), splat(0x1p-23f), splat(0.087f - 127)); }

// Lane i gets the largest of vector i % kCount, from among the kCount lanes that it is in.
template <int kCount>
INLINE Floats max_of_each(const Floats* vectors) {
    if constexpr (kCount > 1) {
        const Floats low = max_of_each<kCount / 2>(vectors), high = max_of_each<kCount / 2>(vectors + kCount / 2);
        const Ints upper = (lane_numbers() & kCount / 2) != 0;
        return max(upper ? high : low, exchange<kCount / 2>(upper ? low : high));
    }
    return *vectors;
}

template <class Codes>
class IntegerSoftmax {
public:
    void open() { has_scales_ = false; }

    // Each part is done for all the rows, since within one row it would wait for the end of the last.
    NOINLINE void run(Pass& pass, IntegerBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        const int64_t fetched = ceil_div(pass.length, kBlock) * kSoftmaxFetch / (ByteDot::kShortSums ? 6 : 2);
        if (!std::exchange(has_scales_, true)) read_scales(pass.values);
        for (int64_t row = 0; row < pass.rows; ++row) {
            const int64_t key_begin = pass.key_begin[row], key_end = pass.key_end[row];
            ahead.fetch(fetched);
            if (key_end - key_begin == kSpan) scale_scores(in, row, 0, kSpan);  // its peaks stay in registers
            else scale_scores(in, row, key_begin, key_end);
        }
        find_peaks(pass, in);
        for (int64_t row = 0; row < pass.rows; ++row) weigh(pass, in, row, ahead);
        Codes::finish(pass, in, ahead);
        pass.ahead = ahead;
    }

private:
    // Finite, so that a masked score less it is -inf.
    static constexpr float kBelowAll = std::numeric_limits<float>::lowest();

    static INLINE float& peak_of(const Pass& pass, const IntegerBuffers& in, int64_t row) {
        return pass.results[row * in.result_stride + in.width + kLanes];
    }

    static INLINE Ints in_range(int64_t first, int64_t key_begin, int64_t key_end) {
        return Words(lane_numbers() + int(first - key_begin)) < uint32_t(key_end - key_begin);
    }

    // Visits the blocks that a row sees, and says of each whether part of it is to be masked.
    static INLINE void for_blocks(int64_t key_begin, int64_t key_end, auto visit) {
        if (key_end - key_begin == kSpan) [[likely]] {
            UNROLL for (int first = 0; first < kSpan; first += kBlock) visit(first, false);
            return;
        }
        uint64_t first = key_begin / kBlock * kBlock;
        if (key_begin % kBlock) visit(first, true), first += kBlock;
        for (; first + kBlock <= uint64_t(key_end); first += kBlock) visit(first, false);
        if (first < uint64_t(key_end)) visit(first, true);
    }

    INLINE void read_scales(const Blocks& values) {
        for (int64_t block = 0; block < values.count; ++block)
            UNROLL for (int i = 0; i < kBlock; i += kLanes) {
                const int64_t token = block * kBlock + i;
                const Floats scale = load(values.value_scales(block) + 4 * i);
                // A code cannot be NaN, so the score is if the value is, or if it could outweigh rough_exp2's floor.
                store(key_scales_ + token, fma(scale * 0x1p90f, Floats{}, load(values.key_scales(block) + 4 * i)));
                store(value_scales_ + token, scale * Codes::kLargest);
                store(value_logs_ + token, rough_log2(scale));
            }
    }

    // Finds the peak of each run too, or else that of each lane.
    INLINE void scale_scores(IntegerBuffers& in, int64_t row, int64_t key_begin, int64_t key_end) {
        const Floats query_scale = splat(in.query_scales[row]);
        float* scores = in.scores[row];
        Floats whole = splat(kBelowAll), peaks[kSpanRuns];
        if constexpr (Codes::kScalesRuns) UNROLL for (Floats& peak : peaks) peak = whole;
        for_blocks(key_begin, key_end, [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            Floats peak = {};
            UNROLL for (int i = 0; i < kBlock; i += kLanes) {
                Floats score = to_floats(load<Ints>(scores + first + i)) * load(key_scales_ + first + i);
                if (masked) score = in_range(first + i, key_begin, key_end) ? score : splat(-INFINITY);
                store(scores + first + i, score);
                const Floats size = fma(score, query_scale, load(value_logs_ + first + i));
                peak = i % (Codes::kScalesRuns ? kRun : kBlock) ? max(size, peak) : size;
                if (Codes::kScalesRuns && (i + kLanes) % kRun == 0) peaks[(first + i) / kRun] = peak;
            }
            if constexpr (!Codes::kScalesRuns) whole = max(peak, whole);
        });
        if constexpr (!Codes::kScalesRuns) store(peaks_[row], whole);
        else
            UNROLL for (int i = 0; i < kSpanRuns; i += kLanes)
                store(peaks_[row] + i, max(max_of_each<kLanes>(peaks + i), whole));
    }

    INLINE void find_peaks(const Pass& pass, IntegerBuffers& in) {
        constexpr int kLast = Codes::kScalesRuns ? kSpanRuns - kLanes : 0;
        for (int64_t row = 0; row < pass.rows; ++row)
            peak_of(pass, in, row) = max_of(max(load(peaks_[row]), load(peaks_[row] + kLast)));
        for (int64_t row = 0; Codes::kScalesRuns && row < pass.rows; ++row)
            UNROLL for (int i = 0; i < kSpanRuns; i += kLanes) {
                const Floats share = exp2(load(peaks_[row] + i) - peak_of(pass, in, row));
                store(in.run_scales[row] + i, share * (1 / Codes::kLargest));
            }
    }

    INLINE void weigh(const Pass& pass, IntegerBuffers& in, int64_t row, KvPrefetch& ahead) {
        const int64_t key_begin = pass.key_begin[row], key_end = pass.key_end[row];
        const Floats query_scale = splat(in.query_scales[row]), row_peak = splat(peak_of(pass, in, row));
        Floats totals[2] = {};
        for_blocks(key_begin, key_end, [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            const auto run_of = [first](int i) { return first / kRun + i * kLanes / kRun; };
            BlockFloats weights, scales;
            ahead.fetch(kSoftmaxFetch / 2);
            UNROLL for (int i = 0; i < kBlockVectors; ++i) {
                const Floats peak = Codes::kScalesRuns ? splat(peaks_[row][run_of(i)]) : row_peak;
                weights[i] = fma(load(in.scores[row] + first + i * kLanes), query_scale, -peak);
            }
            rough_exp2(weights);
            UNROLL for (int i = 0; i < kBlockVectors; ++i) {
                Floats& total = totals[i % 2];
                if constexpr (Codes::kScalesRuns) total = fma(weights[i], splat(in.run_scales[row][run_of(i)]), total);
                else total += weights[i];
                scales[i] = load(value_scales_ + first + i * kLanes);
                if (masked) scales[i] = in_range(first + i * kLanes, key_begin, key_end) ? scales[i] : Floats{};
            }
            Codes::put(in, row, first / kBlock, weights, scales);
        });
        const float unit = Codes::kScalesRuns ? Codes::kLargest : 1;
        store(pass.results + row * in.result_stride + in.width, (totals[0] + totals[1]) * unit);
    }

    alignas(64) float key_scales_[kSpan], value_scales_[kSpan], value_logs_[kSpan], peaks_[kMaxRows][kSpanRuns];
    bool has_scales_ = false;
};

}  // namespace attention
