// Sampling from a head in two stages. A token's logit is the lesser of its rough and its exact one. The row holds one
// of the two for every token, and a tile is rescored, by computing the other, only if it could matter.
//
// The op runs in rounds. In an even one, each row samples, or else lists tiles. In an odd one, all threads rescore them.
#pragma once

#include "rough_head.h"
#include "process_logits.h"
#include "shortlist.h"

namespace head {

constexpr int kProbes = 3;           // the best tiles are rescored first, which raises the cutoff for the rest
constexpr int kWaves = 2;            // then those far above it, which raise it for the many that are just above
constexpr int kRescoreTaskTiles = 8;  // no more than this are rescored at once by the row's own task
constexpr int kDepths = 3;           // tries at proving that the filters keep the winner, before the whole head is read

// In shared scratch, followed by its arrays.
struct alignas(64) RowState {
    int32_t listed, probes, waves, depth;
    bool done, whole;
};

inline int64_t state_bytes(const Args& op) { return round_up(sizeof(RowState) + 13 * op.tiles, 64); }

inline RowState& state_of(const Args& op, uint8_t* shared, int64_t row) {
    return *reinterpret_cast<RowState*>(shared + row * state_bytes(op));
}

class RowSampler {
public:
    RowSampler(const Args& op, int64_t row, Worker& worker)
        : op_(op), row_(row), worker_(worker), state_(state_of(op, worker.shared, row)),
          list_(reinterpret_cast<int32_t*>(&state_ + 1)), logits_(op.out + row * op.outputs),
          tiles_{reinterpret_cast<float*>(list_ + op.tiles), reinterpret_cast<float*>(list_ + 2 * op.tiles),
                 reinterpret_cast<uint8_t*>(list_ + 3 * op.tiles), op.tiles},
          shortlist_(logits_, op.outputs, op.sampling + 5 * row, tiles_) {}

    void start() {
        const Shortlist own = shortlist_;  // which no store can alias
        for (int64_t tile = 0; tile < op_.tiles; ++tile) own.summarize(tile);
        std::fill_n(tiles_.rescored, op_.tiles, false);
        state_ = {};
        if (!shortlist_.is_finite()) finish(-1);
    }

    // Until it has its token, or has listed too many tiles for one thread.
    void advance() {
        while (!state_.done) {
            state_.listed = 0;
            decide();
            if (state_.listed > kRescoreTaskTiles) return;
            rescore(0, state_.listed);
        }
    }

    void rescore(int64_t first, int64_t end) {
        if (first == end) return;
        Args op = op_;
        op.spread = false;  // tiles are too short for it
        OneRow one(op, row_, worker_.scratch, std::exchange(worker_.packed, row_) == row_);
        for (int64_t i = first; i < end; ++i) {
            const int64_t tile = list_[i];
            int64_t next[kTilesAhead];
            for (int j = 0; j < kTilesAhead; ++j) next[j] = list_[std::min<int64_t>(i + 1 + j, state_.listed - 1)];
            float *logits = logits_ + tile * kTile, before[kTile];
            const int64_t count = std::min<int64_t>(kTile, op.outputs - tile * kTile);
            std::copy_n(logits, count, before);
            if (op.rough_first) one.write_exact(tile, next);
            else one.write_rough(tile, (next[0] - tile) * one.rough_tile_bytes());
            // Processing keeps the order of a token's two values, so it may come before the lesser is taken.
            if (op.processing) process::tokens(op, row_, logits_, tile * kTile, tile * kTile + count);
            for (int64_t token = 0; token < count; ++token) logits[token] = std::min(logits[token], before[token]);
            shortlist_.summarize(tile);
            tiles_.rescored[tile] = true;
        }
    }

private:
    void decide() {
        float* buffer = reinterpret_cast<float*>(worker_.scratch + OneRow::bytes(op_));
        if (state_.whole) return finish(sample::token_of(logits_, op_.outputs, op_.sampling + 5 * row_, buffer));
        if (state_.probes++ < kProbes)
            if (const int64_t tile = shortlist_.best_tile(); !tiles_.rescored[tile])
                return void(list_[state_.listed++] = tile);

        const Winner winner = shortlist_.winner();
        if (std::isfinite(winner.score)) {
            const float cutoff = shortlist_.cutoff(winner), lead = tiles_.max_score[shortlist_.best_tile()] - cutoff;
            if (state_.waves++ < kWaves && list(tiles_.max_score, cutoff + lead / 2)) return;
            if (list(tiles_.max_score, cutoff)) return;
            if (winner.second < shortlist_.cutoff(winner)) {
                if (shortlist_.passes_filters(winner, buffer)) return finish(winner.token);
                while (state_.depth < kDepths)
                    if (list(tiles_.max_logit, shortlist_.level(winner, state_.depth++))) return;
            }
        }
        state_.whole = true;
        list(tiles_.max_logit, -INFINITY);
    }

    // Lists the tiles that reach the cutoff and are not yet rescored. One that is masked whole has nothing to rescore.
    bool list(const float* values, float cutoff) {
        cutoff = std::max(cutoff, std::numeric_limits<float>::lowest());
        shortlist_.for_tiles_from(values, cutoff, [&](int64_t tile) {
            if (!tiles_.rescored[tile]) list_[state_.listed++] = tile;
        });
        return state_.listed;
    }

    void finish(int32_t token) { op_.index[row_] = token, state_.done = true; }

    const Args& op_;
    int64_t row_;
    Worker& worker_;
    RowState& state_;
    int32_t* list_;
    float* logits_;
    Tiles tiles_;
    Shortlist shortlist_;
};

inline Scratch sample_scratch(const Args& op) {
    return {OneRow::bytes(op) + sample::buffer_bytes(op.outputs), op.max_rows * state_bytes(op)};
}

inline int64_t rescore_tasks(const Args& op, uint8_t* shared, int64_t row) {
    return ceil_div(state_of(op, shared, row).listed, kRescoreTaskTiles);
}

inline int64_t sample_tasks(const Args& op, uint8_t* shared, int64_t round) {
    if (round % 2 == 0) return *op.live;
    int64_t tasks = 0;
    for (int64_t row = 0; row < *op.live; ++row) tasks += rescore_tasks(op, shared, row);
    return tasks;
}

inline void run_sample(const Args& op, int64_t task, Worker& worker) {
    if (worker.round % 2 == 0) {
        RowSampler sampler(op, task, worker);
        if (!worker.round) sampler.start();
        return sampler.advance();
    }
    int64_t row = 0;
    for (int64_t tasks; task >= (tasks = rescore_tasks(op, worker.shared, row)); ++row) task -= tasks;
    const int64_t first = task * kRescoreTaskTiles, listed = state_of(op, worker.shared, row).listed;
    RowSampler(op, row, worker).rescore(first, std::min(listed, first + kRescoreTaskTiles));
}

}  // namespace head
