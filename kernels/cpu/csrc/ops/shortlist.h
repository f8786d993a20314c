// What can be known of a draw from a row of logits of which most are only upper bounds.
//
// A token's score is its logit plus its noise. The best score is the draw, if the filters keep that token. Whatever is
// too close to call is left undecided, so an answer here is always that of sample::draw on the settled row.
#pragma once

#include "sample.h"

namespace head {

// Of each tile of a row. `settled` ones hold their final logits.
struct Tiles {
    float *top, *luck;  // the largest logit, and a bound on the best score
    uint8_t* settled;
    int64_t count;
};

struct Winner {
    int32_t token = -1;
    float logit = -INFINITY;
    double score = -INFINITY, second = -INFINITY;
};

class Shortlist {
public:
    Shortlist(const float* logits, int64_t vocab, const float* settings, Tiles tiles)
        : logits_(logits), vocab_(vocab), tiles_(tiles), top_k_(settings[1]), top_p_(settings[2]), min_p_(settings[3]),
          heat_(settings[0] <= 0 || top_k_ == 1 ? 0 : std::max(settings[0] / kLog2E, 1e-30f)),
          slack_(1e-4f * (1 + heat_)), noise_(settings[4]) {}

    // A NaN makes the tile's top infinite.
    INLINE void survey(int64_t tile) const {
        Floats top = splat(-INFINITY), luck = top;
        const bool whole = (tile + 1) * kTile <= vocab_;
        UNROLL for (int within = 0; within < kTile; within += kLanes) {
            const int64_t i = tile * kTile + within;
            const Floats logits = whole ? load(logits_ + i) : at(i);
            top = max(min(logits, unknown(INFINITY)), top);
            if (heat_) luck = max(score_bounds(logits, i), luck);
        }
        tiles_.top[tile] = max_of(top);
        tiles_.luck[tile] = heat_ ? max_of(luck) : tiles_.top[tile];
    }

    bool is_finite() const { return largest(tiles_.top) < INFINITY; }

    int64_t luckiest() const {
        const float most = largest(tiles_.luck);
        int64_t found = 0;
        for_tiles_from(tiles_.luck, most, [&](int64_t tile) { found = tile; });
        return found;
    }

    // Visits those whose value, of `top` or of `luck`, reaches the bar.
    INLINE void for_tiles_from(const float* values, float bar, auto visit) const {
        for (int64_t first = 0; first < tiles_.count; first += kStride) {
            if (largest_of_stride(values, first) < bar) continue;
            for (int64_t tile = first; tile < std::min(first + kStride, tiles_.count); ++tile)
                if (values[tile] >= bar) visit(tile);
        }
    }

    // Among the settled tiles.
    Winner winner() const {
        Winner best;
        const auto search = [&](int64_t tile) {
            if (!tiles_.settled[tile] || tiles_.luck[tile] < bar(best)) return;
            for (int64_t i = tile * kTile; i < (tile + 1) * kTile; i += kLanes) {
                const Floats logits = at(i), bounds = score_bounds(logits, i), chances = noise_.chances(i);
                for (int lane = 0; lane < kLanes; ++lane) {
                    if (bounds[lane] < bar(best) || logits[lane] == -INFINITY) continue;
                    const double score = logits[lane] - (heat_ ? heat_ * std::log2(-std::log1p(-bounded(chances[lane]))) : 0);
                    best.second = std::max(best.second, std::min(score, best.score));
                    if (score > best.score) best.token = i + lane, best.logit = logits[lane], best.score = score;
                }
            }
        };
        const int64_t likeliest = luckiest();  // it raises the bar for the rest
        search(likeliest);
        for_tiles_from(tiles_.luck, bar(best), [&](int64_t tile) { tile == likeliest ? void() : search(tile); });
        return best;
    }

    // The score that a token needs to be a threat.
    float bar(const Winner& winner) const { return winner.score - slack_ - 1e-6 * std::abs(winner.logit); }

    // The logit of a token that weighs 8 to the `depth` times less.
    float level(const Winner& winner, int depth) const { return winner.logit - slack_ - 3 * depth * heat_; }

    // False if that is unknown. `lighter` has room for the whole row.
    bool surely_kept(const Winner& winner, float* lighter) const {
        const bool by_count = 0 < top_k_ && top_k_ < vocab_;
        if (!heat_ || (!by_count && top_p_ >= 1 && min_p_ <= 0)) return true;

        // Tokens that may be heavier count against it, and lighter ones that are settled for it. Its own weight is 1.
        const float above = level(winner, 0), below = level(winner, 4), sharpness = 1 / heat_;
        int64_t heavier = -1, known = 0;
        double heavier_mass = -1;
        float peak = winner.logit;
        for_tiles_from(tiles_.top, below, [&](int64_t tile) {
            if (tiles_.top[tile] < above && !tiles_.settled[tile]) return;
            peak = std::max(peak, tiles_.top[tile]);
            for (int64_t i = tile * kTile; i < (tile + 1) * kTile; i += kLanes) {
                const Floats logits = at(i), weights = exp2(-max((winner.logit - logits) * sharpness, splat(-100)));
                heavier -= add_lanes<kLanes>(logits >= above)[0];
                heavier_mass += sum_of(logits >= above ? weights : Floats{});
                if (!tiles_.settled[tile]) continue;
                UNROLL for (int lane = 0; lane < kLanes; ++lane)
                    lighter[known] = weights[lane], known += (logits[lane] < above) & (logits[lane] >= below);
            }
        });
        if (!heavier) return true;
        if (by_count && heavier >= top_k_) return false;
        if (std::exp2((winner.logit - peak) * sharpness) < min_p_ * 1.001f) return false;
        if (top_p_ >= 1) return true;
        if (const int64_t room = top_k_ - 1 - heavier; by_count && room < known)
            std::nth_element(lighter, lighter + room, lighter + std::exchange(known, room), [](float a, float b) { return a > b; });
        double rest = 1;
        for (int64_t i = 0; i < known; ++i) rest += lighter[i];
        return heavier_mass * 1.001 < top_p_ * (heavier_mass + rest);
    }

private:
    static constexpr int kStride = 4 * kLanes;  // tiles that are passed over together

    INLINE float largest_of_stride(const float* values, int64_t first) const {
        Floats most = splat(-INFINITY);
        UNROLL for (int i = 0; i < kStride; i += kLanes)
            most = max(load_part(values + first + i, tiles_.count - first - i, most), most);
        return max_of(most);
    }

    float largest(const float* values) const {
        float most = -INFINITY;
        for (int64_t first = 0; first < tiles_.count; first += kStride)
            most = std::max(most, largest_of_stride(values, first));
        return most;
    }

    INLINE Floats at(int64_t i) const { return load_part(logits_ + i, vocab_ - i, splat(-INFINITY)); }

    // The noise is -log(1 - chance), so at least `chance`.
    INLINE Floats score_bounds(Floats logits, int64_t i) const {
        return fma(sample::rough_log2(noise_.chances(i)), splat(-heat_), logits);
    }

    // A chance can round to 1, which would make the noise infinite.
    static double bounded(double chance) { return std::min(chance, 1 - 1e-15); }

    const float* logits_;
    int64_t vocab_;
    Tiles tiles_;
    float top_k_, top_p_, min_p_;
    float heat_;  // the logits that double a weight; 0 if greedy
    float slack_;
    sample::Noise noise_;
};

}  // namespace head
