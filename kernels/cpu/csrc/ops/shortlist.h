// What can be known of a sample from a row of logits of which most are only upper bounds.
//
// A token's score is its logit plus its Gumbel noise. The best score wins, if the filters keep that token. Whatever is
// too close to call is left undecided, so an answer here is always that of sample::token_of on the rescored row.
#pragma once

#include "sample.h"

namespace head {

// Of each tile of a row. `rescored` ones hold their final logits.
struct Tiles {
    float *max_logit, *max_score;  // the second is an upper bound
    uint8_t* rescored;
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
          temperature_(settings[0] <= 0 || top_k_ == 1 ? 0 : std::max(settings[0] / kLog2E, 1e-30f)),
          slack_(1e-4f * (1 + temperature_)), noise_(settings[4]) {}

    // A NaN makes the tile's max_logit infinite.
    INLINE void summarize(int64_t tile) const {
        Floats max_logit = splat(-INFINITY), max_score = max_logit;
        const bool whole = (tile + 1) * kTile <= vocab_;
        UNROLL for (int within = 0; within < kTile; within += kLanes) {
            const int64_t i = tile * kTile + within;
            const Floats logits = whole ? load(logits_ + i) : at(i);
            max_logit = max(min(logits, unknown(INFINITY)), max_logit);
            if (temperature_) max_score = max(max_scores(logits, i), max_score);
        }
        tiles_.max_logit[tile] = max_of(max_logit);
        tiles_.max_score[tile] = temperature_ ? max_of(max_score) : tiles_.max_logit[tile];
    }

    bool is_finite() const { return largest(tiles_.max_logit) < INFINITY; }

    int64_t best_tile() const {
        const float most = largest(tiles_.max_score);
        int64_t found = 0;
        for_tiles_from(tiles_.max_score, most, [&](int64_t tile) { found = tile; });
        return found;
    }

    // Visits those whose value, of `max_logit` or of `max_score`, reaches the cutoff.
    INLINE void for_tiles_from(const float* values, float cutoff, auto visit) const {
        for (int64_t first = 0; first < tiles_.count; first += kStride) {
            if (largest_of_stride(values, first) < cutoff) continue;
            for (int64_t tile = first; tile < std::min(first + kStride, tiles_.count); ++tile)
                if (values[tile] >= cutoff) visit(tile);
        }
    }

    // Among the rescored tiles.
    Winner winner() const {
        Winner best;
        const auto search = [&](int64_t tile) {
            if (!tiles_.rescored[tile] || tiles_.max_score[tile] < cutoff(best)) return;
            for (int64_t i = tile * kTile; i < (tile + 1) * kTile; i += kLanes) {
                const Floats logits = at(i), bounds = max_scores(logits, i), uniforms = noise_.uniforms(i);
                for (int lane = 0; lane < kLanes; ++lane) {
                    if (bounds[lane] < cutoff(best) || logits[lane] == -INFINITY) continue;
                    const double score = logits[lane] + (temperature_ ? temperature_ * gumbel(uniforms[lane]) : 0);
                    best.second = std::max(best.second, std::min(score, best.score));
                    if (score > best.score) best.token = i + lane, best.logit = logits[lane], best.score = score;
                }
            }
        };
        const int64_t first = best_tile();  // it raises the cutoff for the rest
        search(first);
        for_tiles_from(tiles_.max_score, cutoff(best), [&](int64_t tile) { tile == first ? void() : search(tile); });
        return best;
    }

    // The score that a token needs to be a threat.
    float cutoff(const Winner& winner) const { return winner.score - slack_ - 1e-6 * std::abs(winner.logit); }

    // The logit of a token that weighs 8 to the `depth` times less.
    float level(const Winner& winner, int depth) const { return winner.logit - slack_ - 3 * depth * temperature_; }

    // False if that is unknown. `lighter` has room for the whole row.
    bool passes_filters(const Winner& winner, float* lighter) const {
        const bool by_count = 0 < top_k_ && top_k_ < vocab_;
        if (!temperature_ || (!by_count && top_p_ >= 1 && min_p_ <= 0)) return true;

        // Tokens that may be heavier count against it, and lighter ones that are rescored for it. Its own weight is 1.
        const float above = level(winner, 0), below = level(winner, 4), inverse_t = 1 / temperature_;
        int64_t heavier = -1, known = 0;
        double heavier_mass = -1;
        float peak = winner.logit;
        for_tiles_from(tiles_.max_logit, below, [&](int64_t tile) {
            if (tiles_.max_logit[tile] < above && !tiles_.rescored[tile]) return;
            peak = std::max(peak, tiles_.max_logit[tile]);
            for (int64_t i = tile * kTile; i < (tile + 1) * kTile; i += kLanes) {
                const Floats logits = at(i), weights = exp2(-max((winner.logit - logits) * inverse_t, splat(-100)));
                heavier -= add_lanes<kLanes>(logits >= above)[0];
                heavier_mass += sum_of(logits >= above ? weights : Floats{});
                if (!tiles_.rescored[tile]) continue;
                UNROLL for (int lane = 0; lane < kLanes; ++lane)
                    lighter[known] = weights[lane], known += (logits[lane] < above) & (logits[lane] >= below);
            }
        });
        if (!heavier) return true;
        if (by_count && heavier >= top_k_) return false;
        if (std::exp2((winner.logit - peak) * inverse_t) < min_p_ * 1.001f) return false;
        if (top_p_ >= 1) return true;
        if (const int64_t left = top_k_ - 1 - heavier; by_count && left < known)
            std::nth_element(lighter, lighter + left, lighter + std::exchange(known, left), std::greater());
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

    // The noise is -log(1 - uniform), so at least `uniform`.
    INLINE Floats max_scores(Floats logits, int64_t i) const {
        return fma(sample::rough_log2(noise_.uniforms(i)), splat(-temperature_), logits);
    }

    // It can round to 1, which would make the noise infinite.
    static double gumbel(double uniform) { return -std::log2(-std::log1p(-std::min(uniform, 1 - 1e-15))); }

    const float* logits_;
    int64_t vocab_;
    Tiles tiles_;
    float top_k_, top_p_, min_p_;
    float temperature_;  // over log2(e); 0 if greedy
    float slack_;
    sample::GumbelNoise noise_;
};

}  // namespace head
