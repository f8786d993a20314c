// The softmax between attention's two products on the int8 KV: from integer scores to weights.
//
// A weight takes in its value's scale. So the peak that is taken from the scores is that of score + log2(scale), and
// the largest weight then fills its code.
#pragma once

#include "integer_span_values.h"

namespace attention {

constexpr float kBelowAll = std::numeric_limits<float>::lowest();  // finite, so that a masked score less it is -inf

// 2 to the x, for x up to 127, within 1.1e-4. It is never below 2^-60, and NaN stays NaN.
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

// Lane i gets the largest or the sum of vector i % kCount, from among the kCount lanes that it is in.
template <bool kMax, int kCount = kLanes>
INLINE Floats reduce_each(const Floats* vectors) {
    if constexpr (kCount > 1) {
        const Floats low = reduce_each<kMax, kCount / 2>(vectors);
        const Floats high = reduce_each<kMax, kCount / 2>(vectors + kCount / 2);
        const Ints upper = (lane_numbers() & kCount / 2) != 0;
        const Floats own = upper ? high : low, other = exchange<kCount / 2>(upper ? low : high);
        return kMax ? max(own, other) : own + other;
    }
    return *vectors;
}

INLINE float* total_of(const Pass& pass, const IntegerBuffers& in, int64_t row) {
    return pass.results + row * in.result_stride + in.width;
}

INLINE float& peak_of(const Pass& pass, const IntegerBuffers& in, int64_t row) { return total_of(pass, in, row)[kLanes]; }

template <class Codes>
class IntegerSoftmax {
public:
    // Each part is done for all the rows, since within one row it would wait for the end of the last.
    NOINLINE void run(Pass& pass, IntegerBuffers& in) {
        KvPrefetch ahead = pass.ahead;
        const int64_t fetched = ceil_div(pass.length, kBlock) * kSoftmaxFetch / (ByteDot::kShortSums ? 6 : 2);
        in.scales.read(pass.values, Codes::kLargest);
        for (int64_t row = 0; row < pass.rows; ++row) {
            const int64_t key_begin = pass.key_begin[row], key_end = pass.key_end[row];
            ahead.fetch(fetched);
            if (key_end - key_begin == kSpan) scale_scores(in, row, 0, kSpan);  // its peaks stay in registers
            else scale_scores(in, row, key_begin, key_end);
        }
        find_peaks(pass, in);
        for (int64_t row = 0; row < pass.rows; ++row) {
            const int64_t key_begin = pass.key_begin[row], key_end = pass.key_end[row];
            const float peak = peak_of(pass, in, row);
            if (key_end - key_begin == kSpan) store(total_of(pass, in, row), weigh(in, row, 0, kSpan, peak, ahead));
            else store(total_of(pass, in, row), weigh(in, row, key_begin, key_end, peak, ahead));
        }
        Codes::finish(pass, in, ahead);
        pass.ahead = ahead;
    }

private:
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

    // Finds the peak of each run too, or else that of each lane.
    INLINE void scale_scores(IntegerBuffers& in, int64_t row, int64_t key_begin, int64_t key_end) {
        const Floats query_scale = splat(in.query_scales[row]);
        float* scores = in.scores[row];
        Floats whole = splat(kBelowAll), peaks[kSpanRuns];
        if constexpr (Codes::kScalesRuns) UNROLL for (Floats& peak : peaks) peak = whole;
        for_blocks(key_begin, key_end, [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            Floats peak = {};
            UNROLL for (int i = 0; i < kBlock; i += kLanes) {
                Floats score = to_floats(load<Ints>(scores + first + i)) * load(in.scales.keys + first + i);
                if (masked) score = in_range(first + i, key_begin, key_end) ? score : splat(-INFINITY);
                store(scores + first + i, score);
                const Floats size = fma(score, query_scale, load(in.scales.value_logs + first + i));
                peak = i % (Codes::kScalesRuns ? kRun : kBlock) ? max(size, peak) : size;
                if (Codes::kScalesRuns && (i + kLanes) % kRun == 0) peaks[(first + i) / kRun] = peak;
            }
            if constexpr (!Codes::kScalesRuns) whole = max(peak, whole);
        });
        if constexpr (!Codes::kScalesRuns) store(peaks_[row], whole);
        else
            UNROLL for (int i = 0; i < kSpanRuns; i += kLanes)
                store(peaks_[row] + i, max(reduce_each<true>(peaks + i), whole));
    }

    INLINE void find_peaks(const Pass& pass, IntegerBuffers& in) {
        constexpr int kLast = Codes::kScalesRuns ? kSpanRuns - kLanes : 0;
        for (int64_t row = 0; row < pass.rows; ++row)
            peak_of(pass, in, row) = max_of(max(load(peaks_[row]), load(peaks_[row] + kLast)));
        for (int64_t row = 0; Codes::kScalesRuns && row < pass.rows; ++row)
            UNROLL for (int i = 0; i < kSpanRuns; i += kLanes)
                store(in.run_scales[row] + i, RunCodes::scale_of(load(peaks_[row] + i), splat(peak_of(pass, in, row))));
    }

    // Returns lanes that add up to the sum of the weights.
    INLINE Floats weigh(IntegerBuffers& in, int64_t row, int64_t key_begin, int64_t key_end, float row_peak,
                        KvPrefetch& ahead) {
        const Floats query_scale = splat(in.query_scales[row]);
        Floats totals[Codes::kScalesRuns ? kSpanRuns : 2];
        UNROLL for (Floats& total : totals) total = Floats{};
        for_blocks(key_begin, key_end, [&](uint64_t first, bool masked) __attribute__((always_inline)) {
            const auto run_of = [first](int i) { return first / kRun + i * kLanes / kRun; };
            BlockFloats weights, scales;
            ahead.fetch(kSoftmaxFetch / 2);
            UNROLL for (int i = 0; i < kBlockVectors; ++i) {
                const Floats peak = splat(Codes::kScalesRuns ? peaks_[row][run_of(i)] : row_peak);
                weights[i] = fma(load(in.scores[row] + first + i * kLanes), query_scale, -peak);
            }
            rough_exp2(weights);
            UNROLL for (int i = 0; i < kBlockVectors; ++i) {
                Floats& total = totals[Codes::kScalesRuns ? run_of(i) : i % 2];
                total = Codes::kScalesRuns && i * kLanes % kRun == 0 ? weights[i] : total + weights[i];
                scales[i] = load(in.scales.values + first + i * kLanes);
                if (masked) scales[i] = in_range(first + i * kLanes, key_begin, key_end) ? scales[i] : Floats{};
            }
            Codes::put(in, row, first / kBlock, weights, scales);
        });
        if constexpr (!Codes::kScalesRuns) return totals[0] + totals[1];
        else {
            // In order, since under a window a run's number depends on the rows beside this one.
            float total = 0;
            UNROLL for (int i = 0; i < kSpanRuns; i += kLanes) {
                const Floats scaled = reduce_each<false>(totals + i) * load(in.run_scales[row] + i);
                UNROLL for (int lane = 0; lane < kLanes; ++lane) total += scaled[lane];
            }
            return splat(total * RunCodes::kLaneShare);
        }
    }

    alignas(64) float peaks_[kMaxRows][kSpanRuns];
};

}  // namespace attention
