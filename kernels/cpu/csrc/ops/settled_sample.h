// The draw of a head in two stages. A token's logit is the lesser of its bound and its exact logit. The row holds one
// of the two for every token, and a tile is settled, by computing the other, only if it could matter.
//
// The op runs in rounds. In an even one, each row draws, or else lists tiles. In an odd one, all threads settle them.
#pragma once

#include "bound_logits.h"
#include "process_logits.h"
#include "shortlist.h"

namespace head {

constexpr int kProbes = 3;           // the luckiest tiles are settled first, which raises the bar for the rest
constexpr int kWaves = 2;            // then those far above it, which raise it for the many that are just above
constexpr int kSettleTaskTiles = 8;  // no more than this are settled at once by the row's own task
constexpr int kDepths = 3;           // tries at proving that the filters keep the winner, before the whole head is read

// In shared scratch, followed by its arrays.
struct alignas(64) RowState {
    int32_t listed, probes, waves, depth;
    bool drawn, whole;
};

inline int64_t state_bytes(const Args& op) { return round_up(sizeof(RowState) + 13 * op.tiles, 64); }

inline RowState& state_of(const Args& op, uint8_t* shared, int64_t row) {
    return *reinterpret_cast<RowState*>(shared + row * state_bytes(op));
}

class Drawing {
public:
    Drawing(const Args& op, int64_t row, Worker& worker)
        : op_(op), row_(row), worker_(worker), state_(state_of(op, worker.shared, row)),
          list_(reinterpret_cast<int32_t*>(&state_ + 1)), logits_(op.out + row * op.outputs),
          tiles_{reinterpret_cast<float*>(list_ + op.tiles), reinterpret_cast<float*>(list_ + 2 * op.tiles),
                 reinterpret_cast<uint8_t*>(list_ + 3 * op.tiles), op.tiles},
          shortlist_(logits_, op.outputs, op.sampling + 5 * row, tiles_) {}

    void start() {
        const Shortlist own = shortlist_;  // which no store can alias
        for (int64_t tile = 0; tile < op_.tiles; ++tile) own.survey(tile);
        std::fill_n(tiles_.settled, op_.tiles, false);
        state_ = {};
        if (!shortlist_.is_finite()) finish(-1);
    }

    // Until it has drawn, or has listed too many tiles for one thread.
    void advance() {
        while (!state_.drawn) {
            state_.listed = 0;
            decide();
            if (state_.listed > kSettleTaskTiles) return;
            settle(0, state_.listed);
        }
    }

    void settle(int64_t first, int64_t end) {
        if (first == end) return;
        Args op = op_;
        op.spread = false;  // tiles are too short for it
        OneRow one(op, row_, worker_.scratch, std::exchange(worker_.staged, row_) == row_);
        for (int64_t i = first; i < end; ++i) {
            const int64_t tile = list_[i];
            int64_t next[kTilesAhead];
            for (int j = 0; j < kTilesAhead; ++j) next[j] = list_[std::min<int64_t>(i + 1 + j, state_.listed - 1)];
            float *logits = logits_ + tile * kTile, before[kTile];
            const int64_t count = std::min<int64_t>(kTile, op.outputs - tile * kTile);
            std::copy_n(logits, count, before);
            if (op.holds_bounds) one.write_exact(tile, next);
            else one.write_bounds(tile, (next[0] - tile) * one.rough_tile_bytes());
            // Processing keeps the order of a token's two values, so it may come before the lesser is taken.
            if (op.processing) process::tokens(op, row_, logits_, tile * kTile, tile * kTile + count);
            for (int64_t token = 0; token < count; ++token) logits[token] = std::min(logits[token], before[token]);
            shortlist_.survey(tile);
            tiles_.settled[tile] = true;
        }
    }

private:
    void decide() {
        float* room = reinterpret_cast<float*>(worker_.scratch + OneRow::bytes(op_));
        if (state_.whole) return finish(sample::draw(logits_, op_.outputs, op_.sampling + 5 * row_, room));
        if (state_.probes++ < kProbes)
            if (const int64_t tile = shortlist_.luckiest(); !tiles_.settled[tile]) return void(list_[state_.listed++] = tile);

        const Winner winner = shortlist_.winner();
        if (std::isfinite(winner.score)) {
            const float bar = shortlist_.bar(winner), lead = tiles_.luck[shortlist_.luckiest()] - bar;
            if (state_.waves++ < kWaves && list(tiles_.luck, bar + lead / 2)) return;
            if (list(tiles_.luck, bar)) return;
            if (winner.second < shortlist_.bar(winner)) {
                if (shortlist_.surely_kept(winner, room)) return finish(winner.token);
                while (state_.depth < kDepths)
                    if (list(tiles_.top, shortlist_.level(winner, state_.depth++))) return;
            }
        }
        state_.whole = true;
        list(tiles_.top, -INFINITY);
    }

    // Lists the unsettled tiles that reach the bar. One that is masked whole has nothing to settle.
    bool list(const float* values, float bar) {
        bar = std::max(bar, std::numeric_limits<float>::lowest());
        shortlist_.for_tiles_from(values, bar, [&](int64_t tile) {
            if (!tiles_.settled[tile]) list_[state_.listed++] = tile;
        });
        return state_.listed;
    }

    void finish(int32_t token) { op_.index[row_] = token, state_.drawn = true; }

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
    return {OneRow::bytes(op) + sample::room_bytes(op.outputs), op.max_rows * state_bytes(op)};
}

inline int64_t settle_tasks(const Args& op, uint8_t* shared, int64_t row) {
    return ceil_div(state_of(op, shared, row).listed, kSettleTaskTiles);
}

inline int64_t sample_tasks(const Args& op, uint8_t* shared, int64_t round) {
    if (round % 2 == 0) return *op.live;
    int64_t tasks = 0;
    for (int64_t row = 0; row < *op.live; ++row) tasks += settle_tasks(op, shared, row);
    return tasks;
}

inline void run_sample(const Args& op, int64_t task, Worker& worker) {
    if (worker.round % 2 == 0) {
        Drawing drawing(op, task, worker);
        if (!worker.round) drawing.start();
        return drawing.advance();
    }
    int64_t row = 0;
    for (int64_t tasks; task >= (tasks = settle_tasks(op, worker.shared, row)); ++row) task -= tasks;
    const int64_t first = task * kSettleTaskTiles, listed = state_of(op, worker.shared, row).listed;
    Drawing(op, row, worker).settle(first, std::min(listed, first + kSettleTaskTiles));
}

}  // namespace head
