// Sampling without a sort: top-k and top-p are thresholds on the weights, found by bisection. A task is one row.
#pragma once

namespace sample {

constexpr int kRun = 256;  // arrays of weights are padded with zeros to this
constexpr int kSlice = 64;  // tokens that are passed over together, if the largest logit among them is too small

// At most 0.09 below the logarithm, and never above.
INLINE Floats rough_log2(Floats value) {
    return fma(to_floats(Ints(value)), splat(0x1p-23f), splat(-127.001f));
}

// A row of logits. The largest has the weight 1.
struct Row {
    const float* logits;
    int64_t vocab;
    float* maxima;  // of each slice
    float max_logit = -INFINITY, inverse_t = 0;

    INLINE Floats at(int64_t i) const { return load_part(logits + i, vocab - i, splat(-INFINITY)); }
    INLINE Floats weights(int64_t i) const { return exp2((at(i) - max_logit) * inverse_t); }

    // Calls `visit(start, power)` for the slices that may reach `floor`. No weight in one is above 2 to that power.
    INLINE void for_slices(float floor, auto visit) const {
        const float least = rough_log2(splat(floor))[0];
        for (int64_t start = 0; start < vocab; start += kSlice)
            if (const float power = (maxima[start / kSlice] - max_logit) * inverse_t; power >= least) visit(start, power);
    }

    // Returns the first token with the largest logit, or -1 if that is not finite or any is NaN.
    int32_t scan() {
        Ints unordered = {};
        int64_t token = 0;
        for (int64_t start = 0; start < vocab; start += kSlice) {
            Floats peaks = splat(-INFINITY);
            UNROLL for (int i = 0; i < kSlice; i += kLanes) {
                const Floats value = at(start + i);
                peaks = max(value, peaks), unordered |= value != value;
            }
            const float largest = maxima[start / kSlice] = max_of(peaks);
            if (largest > max_logit) max_logit = largest, token = start;
        }
        for (int lane = 0; lane < kLanes; ++lane)
            if (unordered[lane] || !std::isfinite(max_logit)) return -1;
        return std::find(logits + token, logits + vocab, max_logit) - logits;
    }

    // The sum of the weights that are at least `floor`, but for those too small to show in it.
    double mass(float floor) const {
        double total = 0;
        for_slices(std::max(floor, 0x1p-44f), [&](int64_t start, float) {
            Floats sum = {};
            UNROLL for (int i = 0; i < kSlice; i += kLanes) {
                const Floats weight = weights(start + i);
                sum += weight >= floor ? weight : Floats{};
            }
            total += sum_of(sum);
        });
        return total;
    }

    // Lists the weights that are at least `floor`, and returns how many there are.
    int64_t gather(float floor, float* list) const {
        int64_t count = 0;
        for_slices(floor, [&](int64_t start, float) {
            for (int i = 0; i < kSlice; i += kLanes) {
                const Floats weight = weights(start + i);
                if (max_of(weight) < floor) continue;
                UNROLL for (int lane = 0; lane < kLanes; ++lane)
                    list[count] = weight[lane], count += weight[lane] >= floor;
            }
        });
        std::fill(list + count, list + round_up(count, kRun), 0.0f);
        return count;
    }
};

// The number, or the sum, of the weights that are at least `floor`, which is positive.
template <bool kCount>
double measure(const float* weights, int64_t length, float floor) {
    double total = 0;
    for (int64_t run = 0; run < length; run += kRun) {
        Floats sums[2] = {};
        UNROLL for (int i = 0; i < kRun / kLanes; ++i) {
            const Floats weight = load(weights + run + i * kLanes);
            sums[i % 2] += weight >= floor ? (kCount ? splat(1) : weight) : Floats{};
        }
        total += sum_of(sums[0] + sums[1]);
    }
    return total;
}

// The maxima threshold, not below `floor`, whose measure reaches `target`.
template <bool kCount>
float threshold(const Row& row, float floor, double target, float* list) {
    float low = 1;  // a few coarse steps leave a short list to bisect
    int64_t count;
    do count = row.gather(low = std::max(low / 32, floor), list);
    while (low > floor && measure<kCount>(list, count, low) < target);

    uint32_t enough = std::bit_cast<uint32_t>(low), too_high = std::bit_cast<uint32_t>(1.0f) + 1;
    while (too_high - enough > 1) {  // positive floats are ordered as their bits are
        const uint32_t middle = (enough + too_high) / 2;
        (measure<kCount>(list, count, std::bit_cast<float>(middle)) >= target ? enough : too_high) = middle;
    }
    return std::bit_cast<float>(enough);
}

INLINE Words mix(Words bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352d;
    bits = (bits ^ bits >> 15) * 0x846ca68b;
    return bits ^ bits >> 16;
}

INLINE Floats uniforms(Words bits) { return to_floats(Ints(bits >> 1 | 1)) * 0x1p-31f; }

// Each token's noise is -log(1 - uniform), from a hash of the seed and the token's id.
struct GumbelNoise {
    Words keys;

    explicit INLINE GumbelNoise(float seed)
        : keys(mix(Words{} + uint32_t(seed * 0x1p24f)) + Words(lane_numbers()) * 0x9e3779b1) {}
    INLINE Words hashes(uint32_t token) const { return mix(keys + token * 0x9e3779b1); }
    INLINE Floats uniforms(uint32_t token) const { return sample::uniforms(hashes(token)); }
};

// The token with the most weight for its noise, which is at least `uniform`. That bound rules out nearly every token
// with no logarithm and no power taken.
inline int32_t gumbel_max(const Row& row, float floor, float seed, int32_t winner) {
    const GumbelNoise noise(seed);
    float best = 0;
    row.for_slices(floor, [&](int64_t start, float power) {
        Words least = ~Words{};
        UNROLL for (int i = 0; i < kSlice; i += kLanes) {
            const Words bits = noise.hashes(start + i);
            least = bits < least ? bits : least;
        }
        if (max_of(power - rough_log2(uniforms(least) * best)) < 0) return;
        for (int64_t i = start; i < start + kSlice; i += kLanes) {
            const Floats weights = row.weights(i), uniform = noise.uniforms(i);
            for (int lane = 0; lane < kLanes; ++lane) {
                if (weights[lane] < floor || weights[lane] <= best * uniform[lane]) continue;
                const float score = weights[lane] / -std::log1p(-uniform[lane]);
                if (score > best) best = score, winner = i + lane;
            }
        }
    });
    return winner;
}

// Each slice's largest logit, then a list of weights.
inline int64_t buffer_bytes(int64_t vocab) { return 4 * (ceil_div(vocab, kSlice) + round_up(vocab, kRun)); }

inline int32_t token_of(const float* logits, int64_t vocab, const float* settings, float* buffer) {
    Row row = {logits, vocab, buffer};
    float* list = buffer + ceil_div(vocab, kSlice);
    const float temperature = settings[0], top_k = settings[1], top_p = settings[2], min_p = settings[3];
    const int32_t first_largest = row.scan();
    if (first_largest < 0 || temperature <= 0 || top_k == 1) return first_largest;

    row.inverse_t = std::min(kLog2E / temperature, 1e30f);
    float floor = 0x1p-126f;
    if (0 < top_k && top_k < row.vocab) floor = threshold<true>(row, floor, top_k, list);
    if (top_p < 1) floor = threshold<false>(row, floor, top_p * row.mass(floor), list);
    floor = std::max(floor, min_p);
    return gumbel_max(row, floor, settings[4], first_largest);
}

inline Scratch scratch(const Args& op) { return {buffer_bytes(op.inputs)}; }

inline void run(const Args& op, int64_t row, Worker& worker) {
    float* buffer = worker.floats();
    op.index[row] = token_of(op.x + row * op.x_stride, op.inputs, op.sampling + 5 * row, buffer);
}

}  // namespace sample
