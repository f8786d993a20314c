// Upper bounds of the logits, from the head's 2-bit copy. rough_head.py has the layout and the reasoning.
#pragma once

#include "integer_linear.h"

namespace head {

constexpr int kRoughTaskTiles = 16;
constexpr int kTilesAhead = 4;  // that are on their way while one is scored
constexpr int kDirections = 4, kTileTerms = (3 + kDirections) * kTile;
constexpr int kRoughGroupBytes = kGroup * kTile / 4;

// What the rough logits of one row share.
struct RowTerms {
    float codes_sum;  // of its operands, times the code that stands for zero
    float shift;      // the logit of the head's mean row
    float along[kDirections], distance;  // from the usual input: in each direction, and in all others
};

// The op for one of its rows alone, packed in a thread's own scratch. It serves the real weights and the copy alike.
class OneRow {
public:
    static int64_t bytes(const Args& op) { return round_up(integer::Sizes(narrow(op, 0)).scratch().each, 64) + 64; }

    OneRow(const Args& op, int64_t row, uint8_t* scratch, bool packed)
        : op_(narrow(op, row)), task_(op_, 0), memory_(op_, task_, {scratch + 64, nullptr}),
          terms_(*reinterpret_cast<RowTerms*>(scratch)) {
        if (!packed) pack();
    }

    // `next` has the tiles that will be asked for after this one.
    void write_exact(int64_t tile, const int64_t (&next)[kTilesAhead]) const {
        integer::with_bits(op_.bits, [&]<int kBits>() { multiply<kBits>(tile, next); });
    }

    template <class Dot = ByteDot>
    void write_rough(int64_t tile, int64_t lookahead) const {
        constexpr int kVectors = kTile / kLanes;
        const int64_t groups = ceil_div(op_.inputs, kGroup);
        const uint8_t* lines = op_.rough + tile * rough_tile_bytes();
        const Prefetch fetch(op_.spread);
        Words totals[kVectors] = {};  // four times the sums
        for (uint64_t group = 0; group < uint64_t(groups); ++group) {
            const uint32_t* x = operands_of(group);
            Words sums[2][kVectors] = {};  // an odd step's codes are not shifted down, so they count four times
            UNROLL for (int line = 0; line < 4; ++line, lines += kLineBytes) {
                fetch(lines + lookahead), fetch(lines + lookahead + 64);
                UNROLL for (int step = 0; step < 4; step += 2)
                    UNROLL for (int i = 0; i < kVectors; ++i) {
                        const Bytes codes = Bytes(load<Halves>(lines + 4 * kLanes * i) >> 2 * step);
                        sums[0][i] = Dot::dot(sums[0][i], codes & 3, Words{} + x[4 * line + step]);
                        sums[1][i] = Dot::dot(sums[1][i], codes & 12, Words{} + x[4 * line + step + 1]);
                    }
            }
            UNROLL for (int i = 0; i < kVectors; ++i) {
                if constexpr (Dot::kShortSums)
                    totals[i] += Dot::add_halves(Words(Halves(sums[0][i]) * 4 + Halves(sums[1][i])));
                else totals[i] += 4 * sums[0][i] + sums[1][i];
            }
        }
        const float* terms = op_.rough_terms + tile * kTileTerms;  // scales, offsets, margins and slopes
        UNROLL for (int i = 0; i < kTile; i += kLanes) {
            const Floats sum = to_floats(Ints(totals[i / kLanes]) >> 2) - terms_.codes_sum;
            Floats known = load(terms + kTile + i) + terms_.shift;
            UNROLL for (int j = 0; j < kDirections; ++j)
                known = fma(load(terms + (3 + j) * kTile + i), splat(terms_.along[j]), known);
            const Floats rough = fma(sum * memory_.rows->scale, load(terms + i), known);
            const Floats upper = fma(load(terms + 2 * kTile + i), splat(terms_.distance), rough);
            store_part(op_.out + tile * kTile + i, upper, op_.outputs - tile * kTile - i);
        }
    }

    int64_t rough_tile_bytes() const { return ceil_div(op_.inputs, kGroup) * kRoughGroupBytes; }

private:
    static Args narrow(Args op, int64_t row) {
        static constexpr int32_t kOne = 1;
        op.x += row * op.x_stride, op.out += row * op.outputs;
        op.live = &kOne, op.max_rows = op.row_block = 1;
        return op;
    }

    INLINE const uint32_t* operands_of(uint64_t group) const {
        const uint64_t step = group * (kGroup / 4);
        return memory_.operands[step / integer::kSlabSteps].steps + step % integer::kSlabSteps;
    }

    // Linear's sums. But these tiles lie apart, so prefetch.h cannot serve: a part of each of the next is fetched by turns.
    template <int kBits, class Dot = ByteDot>
    void multiply(int64_t tile, const int64_t (&next)[kTilesAhead]) const {
        constexpr int kVectors = kTile / kLanes, kSumSteps = integer::sum_steps(kBits), kSteps = kGroup / 4;
        constexpr int kGroupBytes = kBits * kGroup * kTile / 8, kGroupLines = kGroupBytes / 64;
        const Levels<kBits> levels(op_);
        const int64_t steps = round_up(op_.inputs, kGroup) / 4, part = op_.tile_bytes / kTilesAhead;
        const uint8_t *weights = op_.weight + tile * op_.tile_bytes, *ahead[kTilesAhead];
        UNROLL for (int i = 0; i < kTilesAhead; ++i) ahead[i] = op_.weight + (next[i] + 1) * op_.tile_bytes - (i + 1) * part;
        prefetch_row(op_.scale + next[1] * kTile, kTile);
        Words totals[kVectors], sums[kVectors];
        UNROLL for (int i = 0; i < kVectors; ++i) totals[i] = Words{} + uint32_t(memory_.rows->start);
        for (uint64_t first = 0; first < uint64_t(steps); first += kSteps) {
            const integer::Operands& x = memory_.operands[first / integer::kSlabSteps];
            const uint32_t* operands = x.steps + first % integer::kSlabSteps;
            const uint32_t* starts = x.starts + first % integer::kSlabSteps / kSumSteps;
            UNROLL for (int step = 0; step < kSteps; ++step) {
                const int end = (step + 1) * kGroupLines / kSteps;
                UNROLL for (int line = step * kGroupLines / kSteps; line < end; ++line)
                    prefetch(ahead[line % kTilesAhead]), ahead[line % kTilesAhead] += 64;
                UNROLL for (int i = 0; i < kVectors; ++i) {
                    const Bytes codes = levels.read(weights, step, i * kLanes) - Dot::kSubtracted;
                    if constexpr (Dot::kShortSums) {
                        if (step % kSumSteps == 0) sums[i] = Words{} + starts[step / kSumSteps];
                        sums[i] = Dot::dot(sums[i], codes, Words{} + operands[step]);
                        if ((step + 1) % kSumSteps == 0) totals[i] += Dot::add_halves(sums[i]);
                    } else totals[i] = Dot::dot(totals[i], codes, Words{} + operands[step]);
                }
            }
            weights += kGroupBytes;
        }
        epilogue(op_, tile, 0, 1, [&](int64_t, int column) {
            return to_floats(Ints(totals[column / kLanes])) * memory_.rows->scale;
        });
    }

    void pack() {
        integer::with_bits(op_.bits, [&]<int kBits>() {
            integer::quantize_rows<integer::sum_steps(kBits)>(op_, task_, memory_, 0, 1);
        });
        const int64_t inputs = op_.inputs, width = round_up(inputs, kGroup);
        int32_t sum = 0;
        for (int64_t group = 0; group < width / kGroup; ++group)
            for (int i = 0; i < kGroup; ++i) sum += reinterpret_cast<const int8_t*>(operands_of(group))[i];
        const float norm = inverse_rms(op_.x, inputs, op_.epsilon);
        Floats shift = {}, squares = {}, along[kDirections] = {};
        for (int64_t i = 0; i < width; i += kLanes) {
            const Floats x = load_part(op_.x + i, inputs - i) * load_part(op_.gain + i, inputs - i) * norm;
            const Floats away = (x - load(op_.centre + i)) * load(op_.balance + i);
            shift = fma(x, load(op_.mean_row + i), shift), squares = fma(away, away, squares);
            UNROLL for (int j = 0; j < kDirections; ++j) along[j] = fma(away, load(op_.directions + j * width + i), along[j]);
        }
        terms_.codes_sum = 1.5f * sum, terms_.shift = sum_of(shift);
        float rest = sum_of(squares);
        for (int j = 0; j < kDirections; ++j) terms_.along[j] = sum_of(along[j]), rest -= terms_.along[j] * terms_.along[j];
        terms_.distance = std::sqrt(std::abs(rest));  // rounding can take it below 0
    }

    Args op_;
    LinearTask task_;
    integer::Memory memory_;
    RowTerms& terms_;
};

inline Scratch rough_scratch(const Args& op) { return {op.max_rows * OneRow::bytes(op)}; }

inline int64_t rough_tasks(const Args& op) { return *op.live ? ceil_div(op.tiles, kRoughTaskTiles) : 0; }

inline void run_rough(const Args& op, int64_t task, Worker& worker) {
    const bool packed = std::exchange(worker.packed, 0) == 0;
    const int64_t first = task * kRoughTaskTiles, end = std::min(op.tiles, first + kRoughTaskTiles);
    for (int64_t row = 0; row < *op.live; ++row) {
        const OneRow one(op, row, worker.scratch + row * OneRow::bytes(op), packed);
        for (int64_t tile = first; tile < end; ++tile) {
            for (int line = 0; line < kTileTerms; line += 16) prefetch(op.rough_terms + (tile + 2) * kTileTerms + line);
            one.write_rough(tile, op.lookahead);
        }
    }
}

}  // namespace head
