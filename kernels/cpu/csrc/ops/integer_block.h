// Where a block of rows is staged, and by whom. Each thread stages a few rows for itself, since that is quicker than
// telling the others. More rows are staged once, in a round of their own.
#pragma once

#include "integer_staging.h"

namespace integer {

constexpr int kMostOwnRows = 4;

// In bytes. A thread has a panel, room to rotate a row and a block's totals. The staged rows follow, or are shared.
struct Sizes {
    int64_t panel = kSlabSteps * kLineBytes, room, totals, row_operands, staged;
    bool shared;

    explicit Sizes(const Args& op)
        : room(2 * round_up(op.inputs, kGroup) * sizeof(float)),
          totals(std::min(op.max_rows, op.row_block) * kTile * sizeof(int32_t)),
          row_operands(ceil_div(op.inputs, 4 * kSlabSteps) * sizeof(Operands)),
          staged(op.max_rows * (row_operands + sizeof(Row))), shared(op.max_rows > kMostOwnRows) {}

    Scratch scratch() const { return {panel + room + totals + (shared ? 0 : staged), shared ? staged : 0}; }
};

struct Memory {
    uint8_t* panel;
    float* room;
    int32_t (*totals)[kTile];
    Operands* operands;  // [slab][row]
    Row* rows;

    Memory(const Args& op, const LinearTask& task, const Worker& worker) : panel(worker.scratch) {
        const Sizes sizes(op);
        uint8_t* own = panel + sizes.panel + sizes.room;
        uint8_t* staged = sizes.shared ? worker.shared : own + sizes.totals;
        room = reinterpret_cast<float*>(panel + sizes.panel);
        totals = reinterpret_cast<int32_t(*)[kTile]>(own);
        operands = reinterpret_cast<Operands*>(staged + task.first_row * sizes.row_operands);
        rows = reinterpret_cast<Row*>(staged + op.max_rows * sizes.row_operands) + task.first_row;
    }
};

template <int kSumSteps>
void stage_rows(const Args& op, const LinearTask& task, const Memory& memory, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
        const float* x = op.x + (task.first_row + row) * op.x_stride;
        if (row + 1 < task.rows) prefetch_row(x + op.x_stride, op.inputs);
        memory.rows[row] = stage_row<kSumSteps>(op, x, memory.room, memory.operands + row, task.rows);
    }
}

inline bool is_staging_round(const Args& op, int64_t round) { return op.max_rows > kMostOwnRows && round == 0; }

inline int64_t staging_rows(const Args& op) { return std::clamp<int64_t>(*op.live / op.threads, 1, 4); }

inline int64_t staging_tasks_of_a_block(const Args& op) {
    return ceil_div(ceil_div(*op.live, LinearTask::blocks(op)), staging_rows(op));
}

inline int64_t linear_tasks(const Args& op, int64_t round) {
    if (!*op.live || (round && !is_staging_round(op, round - 1))) return 0;
    return LinearTask::blocks(op) * (is_staging_round(op, round) ? staging_tasks_of_a_block(op) : op.tiles);
}

template <int kSumSteps>
void run_staging(const Args& op, int64_t number, const Worker& worker) {
    const int64_t pieces = staging_tasks_of_a_block(op), first = number % pieces * staging_rows(op);
    const LinearTask task(op, number / pieces * op.tiles);
    stage_rows<kSumSteps>(op, task, Memory(op, task, worker), first, std::min(task.rows, first + staging_rows(op)));
}

}  // namespace integer
