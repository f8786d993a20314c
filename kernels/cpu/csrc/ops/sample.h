// Sampling without a sort: top-k and top-p are thresholds on the weights, found by bisection. A task is one row.
#pragma once

namespace sample {

constexpr int kRun = 256;  // arrays of weights are padded with zeros to this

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

// The highest threshold, not below `floor`, whose measure reaches `target`. The largest weight is 1.
template <bool kCount>
float threshold(const float* weights, int64_t length, float floor, double target, float* candidates) {
    float low = 1;  // a few coarse steps leave a short list to bisect
    do low = std::max(low / 32, floor);
    while (low > floor && measure<kCount>(weights, length, low) < target);

    int64_t count = 0;
    for (int64_t start = 0; start < length; start += 32) {
        Floats peak = {};
        UNROLL for (int i = 0; i < 32; i += kLanes) peak = max(peak, load(weights + start + i));
        if (max_of(peak) < low) continue;
        for (int64_t i = start; i < start + 32; ++i) candidates[count] = weights[i], count += weights[i] >= low;
    }
    std::fill(candidates + count, candidates + round_up(count, kRun), 0.0f);

    uint32_t enough = std::bit_cast<uint32_t>(low), too_high = std::bit_cast<uint32_t>(1.0f) + 1;
    while (too_high - enough > 1) {  // positive floats are ordered as their bits are
        const uint32_t middle = (enough + too_high) / 2;
        (measure<kCount>(candidates, count, std::bit_cast<float>(middle)) >= target ? enough : too_high) = middle;
    }
    return std::bit_cast<float>(enough);
}

inline int32_t pick(const float* weights, int64_t length, float floor, float uniform) {
    double left = uniform * measure<false>(weights, length, floor);
    int64_t chosen_run = 0;
    double left_in_run = 0;
    for (int64_t run = 0; run < length && left >= 0; run += kRun)
        if (const double mass = measure<false>(weights + run, kRun, floor); mass > 0)
            chosen_run = run, left_in_run = left, left -= mass;
    int64_t token = chosen_run;  // rounding may leave a remainder, and then the run's last kept token has it
    for (int64_t i = chosen_run; i < chosen_run + kRun && left_in_run >= 0; ++i)
        if (weights[i] >= floor) token = i, left_in_run -= weights[i];
    return int32_t(token);
}

// A row's weights, as powers of two.
struct Row {
    const float* logits;
    int64_t vocab;
    float peak, sharpness;

    INLINE Floats powers(int64_t i) const {
        return (load_part(logits + i, vocab - i, splat(-INFINITY)) - peak) * sharpness;
    }
};

INLINE Words mix(Words bits) {
    bits = (bits ^ bits >> 16) * 0x7feb352d;
    bits = (bits ^ bits >> 15) * 0x846ca68b;
    return bits ^ bits >> 16;
}

INLINE Floats chances(Words bits) { return __builtin_convertvector(Ints(bits >> 1 | 1), Floats) * 0x1p-31f; }

// At most 0.09 below the logarithm, and never above.
INLINE Floats rough_log2(Floats value) {
    return fma(__builtin_convertvector(Ints(value), Floats), splat(0x1p-23f), splat(-127.001f));
}

// The token with the most weight for its noise, which is -log(1 - chance) and so at least `chance`. That bound rules
// out nearly every token with no logarithm and no power taken.
inline int32_t race(const Row& row, float floor, float uniform, int32_t winner) {
    constexpr int kHeat = 64;
    const Words keys = mix(Words{} + uint32_t(uniform * 0x1p24f)) + Words(lane_numbers()) * 0x9e3779b1;
    const auto hashes = [&](uint32_t i) { return mix(keys + i * 0x9e3779b1); };
    const float least_power = rough_log2(splat(floor))[0];
    float best = 0;
    for (int64_t start = 0; start < row.vocab; start += kHeat) {
        Floats highest = splat(-INFINITY);
        UNROLL for (int i = 0; i < kHeat; i += kLanes) highest = max(highest, row.powers(start + i));
        const float power = max_of(highest);
        if (power < least_power) continue;
        Words luckiest = ~Words{};
        UNROLL for (int i = 0; i < kHeat; i += kLanes) {
            const Words bits = hashes(start + i);
            luckiest = bits < luckiest ? bits : luckiest;
        }
        if (max_of(power - rough_log2(chances(luckiest) * best)) < 0) continue;
        for (int64_t i = start; i < start + kHeat; i += kLanes) {
            const Floats weights = exp2(row.powers(i)), chance = chances(hashes(i));
            for (int lane = 0; lane < kLanes; ++lane) {
                if (weights[lane] < floor || weights[lane] <= best * chance[lane]) continue;
                const float score = weights[lane] / -std::log1p(-chance[lane]);
                if (score > best) best = score, winner = i + lane;
            }
        }
    }
    return winner;
}

inline int32_t draw(const float* logits, int64_t vocab, const float* settings, bool keyed, float* weights) {
    const float temperature = settings[0], top_k = settings[1], top_p = settings[2], min_p = settings[3];
    const Floats nothing = splat(-INFINITY);
    Floats peaks = nothing;
    Ints unordered = {}, places = {};
    for (int64_t i = 0; i < vocab; i += kLanes) {
        const Floats value = load_part(logits + i, vocab - i, nothing);
        places = value > peaks ? lane_numbers() + int(i) : places;
        peaks = max(value, peaks);
        unordered |= value != value;
    }
    const float peak = max_of(peaks);
    int32_t first_largest = INT32_MAX;
    for (int lane = 0; lane < kLanes; ++lane) {
        if (unordered[lane] || !std::isfinite(peak)) return -1;
        if (peaks[lane] == peak) first_largest = std::min(first_largest, int32_t(places[lane]));
    }
    if (temperature <= 0 || top_k == 1) return first_largest;

    const int64_t length = round_up(vocab, kRun);
    const Row row{logits, vocab, peak, std::min(kLog2E / temperature, 1e30f)};
    const bool counted = 0 < top_k && top_k < vocab;
    if (counted || top_p < 1 || !keyed)
        for (int64_t i = 0; i < length; i += kLanes) store(weights + i, exp2(row.powers(i)));
    float floor = 0x1p-126f;
    if (counted) floor = threshold<true>(weights, length, floor, top_k, weights + length);
    if (top_p < 1) {
        const double mass = top_p * measure<false>(weights, length, floor);
        floor = threshold<false>(weights, length, floor, mass, weights + length);
    }
    floor = std::max(floor, min_p);
    return keyed ? race(row, floor, settings[4], first_largest) : pick(weights, length, floor, settings[4]);
}

inline Scratch scratch(const Args& op) { return {2 * 4 * round_up(op.inputs, kRun)}; }

inline void run(const Args& op, int64_t row, Worker& worker) {
    float* weights = reinterpret_cast<float*>(worker.scratch);
    op.index[row] = draw(op.x + row * op.x_stride, op.inputs, op.sampling + 5 * row, op.keyed, weights);
}

}  // namespace sample
