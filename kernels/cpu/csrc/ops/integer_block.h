// Where a block of rows is staged, and by whom. Each thread stages a few rows for itself, since that is quicker than
// telling the others. More rows are staged once, by all the threads that need them.
#pragma once

#include "integer_staging.h"

namespace integer {

constexpr int kMostOwnRows = 4, kClaimedRows = 4;

struct alignas(64) BlockProgress {
    int32_t claimed, staged;  // rows
};

// In bytes. A thread has a panel, room to rotate a row and a block's totals. They share each block's progress.
// The staged rows follow in one or the other.
struct Sizes {
    int64_t panel = kSlabSteps * kLineBytes, room, totals, progress, row_operands, staged;
    bool shared;

    explicit Sizes(const Args& op)
        : room(2 * round_up(op.inputs, kGroup) * sizeof(float)),
          totals(std::min(op.max_rows, op.row_block) * kTile * sizeof(int32_t)),
          progress(ceil_div(op.max_rows, op.row_block) * sizeof(BlockProgress)),
          row_operands(ceil_div(op.inputs, 4 * kSlabSteps) * sizeof(Operands)),
          staged(op.max_rows * (row_operands + sizeof(Row))), shared(op.max_rows > kMostOwnRows) {}

    Scratch scratch() const { return {panel + room + totals + (shared ? 0 : staged), shared ? progress + staged : 0}; }
};

struct Memory {
    uint8_t* panel;
    float* room;
    int32_t (*totals)[kTile];
    BlockProgress* progress;  // null if the rows are this thread's own
    Operands* operands;       // [slab][row]
    Row* rows;

    Memory(const Args& op, const LinearTask& task, const Worker& worker) : panel(worker.scratch) {
        const Sizes sizes(op);
        uint8_t* own = panel + sizes.panel + sizes.room;
        uint8_t* staged = sizes.shared ? worker.shared + sizes.progress : own + sizes.totals;
        room = reinterpret_cast<float*>(panel + sizes.panel);
        totals = reinterpret_cast<int32_t(*)[kTile]>(own);
        progress = sizes.shared ? reinterpret_cast<BlockProgress*>(worker.shared) + task.block : nullptr;
        operands = reinterpret_cast<Operands*>(staged + task.first_row * sizes.row_operands);
        rows = reinterpret_cast<Row*>(staged + op.max_rows * sizes.row_operands) + task.first_row;
    }
};

template <int kSumSteps>
void stage_block(const Args& op, const LinearTask& task, const Memory& memory) {
    const auto stage = [&](int64_t first, int64_t end) {
        for (int64_t row = first; row < end; ++row) {
            const float* x = op.x + (task.first_row + row) * op.x_stride;
            if (row + 1 < task.rows) prefetch_row(x + op.x_stride, op.inputs);
            memory.rows[row] = stage_row<kSumSteps>(op, x, memory.room, memory.operands + row, task.rows);
        }
    };
    BlockProgress* progress = memory.progress;
    if (!progress) return stage(0, task.rows);
    int32_t done = 0;
    for (int64_t first; (first = __atomic_fetch_add(&progress->claimed, kClaimedRows, __ATOMIC_RELAXED)) < task.rows;) {
        const int64_t end = std::min(first + kClaimedRows, task.rows);
        stage(first, end), done += end - first;
    }
    __atomic_fetch_add(&progress->staged, done, __ATOMIC_RELEASE);
    while (__atomic_load_n(&progress->staged, __ATOMIC_ACQUIRE) < task.rows) sched_yield();
}

}  // namespace integer
