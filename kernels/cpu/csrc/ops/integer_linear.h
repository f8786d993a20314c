// Linear on rotated weights. Integer sums are exact, so no tiling can change a bit of the result.
//
// A few rows unpack narrow weights in registers as they stream by. More rows unpack each slab once, into a panel.
#pragma once

#include "integer_block.h"

namespace integer {

constexpr int kMaxStreamedRows = 6;
constexpr int kMinPassesApart = 8;  // with this many, each has so little to fetch that it does so before its loop
constexpr int kWideRows = 6;        // the most in a pass that, with AVX-512, spans a tile and so loads least

// Some rows against one slab of a tile.
struct Pass {
    const uint8_t* weights;
    int64_t runs;
    const Operands* x;
    int32_t (*totals)[kTile];
    const uint8_t* ahead;
    int64_t ahead_step;  // bytes to fetch for each run
};

// From the Operands of a pass's first row, on to those of another.
INLINE Words of_row(const uint8_t* words, int row, int word) {
    return Words{} + load<uint32_t>(words + row * sizeof(Operands) + 4 * word);
}

template <int kBits, int kSumSteps, bool kFetches = true, class Dot = ByteDot>
struct Multiply {
    static constexpr int kLoopRuns = ceil_div(kSumSteps, kRunSteps), kLoopSteps = kLoopRuns * kRunSteps;

    template <int kRows>
    static NOINLINE void run(const Args& op, Pass& pass) {
        constexpr int kVectors = vectors_for(kRows), kWidth = kVectors * kLanes;
        const Levels<kBits> levels(op);
        const uint8_t* ahead = pass.ahead;
        const Prefetch fetch(op.spread);
        const uint64_t steps = pass.runs * kRunSteps, ahead_step = kLoopRuns * pass.ahead_step / (kTile / kWidth);
        for (int column = 0; column < kTile; column += kWidth) {
            const uint8_t* weights = pass.weights + 4 * column;
            int32_t* totals = pass.totals[0] + column;
            const uint8_t *x = reinterpret_cast<const uint8_t*>(pass.x->steps), *starts = x + offsetof(Operands, starts);
            Words sums[kRows][kVectors];
#define TOTAL (totals + row * kTile + i * kLanes)
            if constexpr (!Dot::kShortSums) EACH_SUM sums[row][i] = load<Words>(TOTAL);
            PRAGMA(GCC unroll 1)
            for (uint64_t first = 0; first < steps; first += kLoopSteps) {
                asm("" : "+r"(totals), "+r"(x), "+r"(starts));  // else GCC keeps each address, and spills them
                for (uint64_t line = 0; kFetches && kBits == 8 && line < ahead_step; line += 64) fetch(ahead + line);
                UNROLL for (int step = 0; step < kLoopSteps; ++step) {
                    // Unpacking takes long enough for memory to idle after a burst, so these go a line at a time.
                    constexpr int kStepBytes = kBits < 8 ? kBits * kWidth / 2 : 0;
                    UNROLL for (int line = 0; line < 2 * 64; line += 64)
                        if (const int at = round_up(step * kStepBytes, 64) + line; at < (step + 1) * kStepBytes)
                            fetch(ahead + at);
                    if (Dot::kShortSums && step % kSumSteps == 0)
                        EACH_SUM sums[row][i] = of_row(starts, row, step / kSumSteps);
                    UNROLL for (int pair = 0; pair < kVectors; pair += 2) {
                        const Bytes low = levels.read(weights, step, pair * kLanes) - Dot::kSubtracted;
                        const Bytes high = levels.read(weights, step, (pair + 1) * kLanes) - Dot::kSubtracted;
                        UNROLL for (int row = 0; row < kRows; ++row) {
                            const Words operand = of_row(x, row, step);
                            sums[row][pair] = Dot::dot(sums[row][pair], low, operand);
                            sums[row][pair + 1] = Dot::dot(sums[row][pair + 1], high, operand);
                        }
                    }
                    if constexpr (Dot::kShortSums)
                        if ((step + 1) % kSumSteps == 0) {
                            EACH_SUM store(TOTAL, load<Words>(TOTAL) + Dot::add_halves(sums[row][i]));
                            asm volatile("" ::: "memory");  // else GCC keeps copies of the totals, and spills them
                        }
                }
                weights += kLoopRuns * levels.kRunBytes, ahead += ahead_step;
                x += 4 * kLoopSteps, starts += 4 * (kLoopSteps / kSumSteps);
            }
            if constexpr (!Dot::kShortSums) EACH_SUM store(TOTAL, sums[row][i]);
#undef TOTAL
        }
        pass.ahead = ahead;
    }
};

template <int kBits>
void unpack(const Args& op, const uint8_t* weights, int64_t runs, uint8_t* panel) {
    const Levels<kBits> levels(op);
    for (int64_t run = 0; run < runs; ++run, weights += levels.kRunBytes, panel += kRunSteps * kLineBytes)
        UNROLL for (int column = 0; column < kTile; column += kLanes)
            UNROLL for (int step = 0; step < kRunSteps; ++step)
                store(panel + step * kLineBytes + 4 * column, levels.read(weights, step, column));
}

// Returns whether this is the thread's first task of the block.
template <int kSumSteps>
INLINE bool prepare(const Args& op, const LinearTask& task, const Memory& memory, Worker& worker) {
    for (int line = 0; line < kTile; line += 16) __builtin_prefetch(op.scale + task.tile * kTile + line);
    if (std::exchange(worker.packed, task.block) == task.block) return false;
    const bool own_rows = op.max_rows <= kMaxOwnRows;
    if (own_rows) prefetch_row(op.x, op.inputs), prefetch_row(op.balance, op.inputs);
    if (own_rows && op.gain) prefetch_row(op.gain, op.inputs);
    for (int64_t line = 0; line < op.lookahead; line += 64) prefetch(op.weight + task.tile * op.tile_bytes + line);
    if (own_rows) quantize_rows<kSumSteps>(op, task, memory, 0, task.rows);
    return true;
}

// Its rows are quantized.
template <int kBits>
void multiply_tile(const Args& op, const LinearTask& task, const Memory& memory, int64_t lookahead) {
    constexpr int kSumSteps = sum_steps(kBits);
    const auto [block, tile, first_row, rows] = task;
    const auto totals = memory.totals;
    const Operands* operands = memory.operands;
    const Row* quantized = memory.rows;
    const uint8_t* weights = op.weight + tile * op.tile_bytes;

    const int64_t runs = round_up(op.inputs, kGroup) / (4 * kRunSteps), run_bytes = kBits * kLineBytes;
    const int64_t tallest = rows > kMinPassesApart * kWideRows ? kWideRows : kMaxRows;
    const int64_t passes = ceil_div(rows, tallest), height = ceil_div(rows, passes);
    const bool streamed = kBits < 8 && rows <= kMaxStreamedRows;
    // The first pass reads all of a slab, so where there are more, they fetch the next one.
    if (passes > 1) lookahead = std::min<int64_t>(kSlabRuns, runs) * run_bytes;
    Pass pass;
    pass.ahead_step = round_up(ceil_div(run_bytes, passes), 4);
    for (int64_t run = 0; run < runs; run += kSlabRuns, operands += rows) {
        pass.runs = std::min<int64_t>(kSlabRuns, runs - run);
        pass.weights = weights + run * run_bytes, pass.ahead = pass.weights + lookahead;
        if (kBits < 8 && !streamed) {
            unpack<kBits>(op, pass.weights, pass.runs, memory.panel);
            pass.weights = memory.panel;
        }
        const bool last = run + kSlabRuns >= runs;
        for (int64_t row = 0; row < rows; row += height) {
            const int64_t count = std::min(height, rows - row);
            if (last) prefetch_outputs(op, tile, first_row + row, count);
            for (int64_t each = row; !run && each < row + count; ++each)
                UNROLL for (int column = 0; column < kTile; column += kLanes)
                    store(totals[each] + column, Ints{} + quantized[each].start);
            pass.x = operands + row, pass.totals = totals + row;
            if (streamed) with_rows<Multiply<kBits, kSumSteps>, kMaxStreamedRows>(count, op, pass);
            else if (passes < kMinPassesApart) with_rows<Multiply<8, kSumSteps>>(count, op, pass);
            else {
                const uint8_t* end = pass.ahead + pass.runs * pass.ahead_step;
                for (const Prefetch fetch(op.spread); pass.ahead < end; pass.ahead += 64) fetch(pass.ahead);
                with_rows<Multiply<8, kSumSteps, false>>(count, op, pass);
                pass.ahead = end;
            }
            if (!last) continue;
            epilogue(op, tile, first_row + row, count, [&](int64_t within, int column) {
                return to_floats(load<Ints>(totals[row + within] + column)) * quantized[row + within].scale;
            });
        }
    }
}

template <int kBits>
void linear(const Args& op, int64_t number, Worker& worker) {
    if (is_quantize_round(op, worker.round)) return run_quantize<sum_steps(kBits)>(op, number, worker);
    const LinearTask task(op, number);
    const Memory memory(op, task, worker);
    prepare<sum_steps(kBits)>(op, task, memory, worker);
    multiply_tile<kBits>(op, task, memory, op.lookahead);
}

// Calls visit<bits>().
INLINE void with_bits(int64_t bits, auto visit) {
    if (bits == 4) visit.template operator()<4>();
    else if (bits == 5) visit.template operator()<5>();
    else if (bits == 6) visit.template operator()<6>();
    else visit.template operator()<8>();
}

}  // namespace integer
