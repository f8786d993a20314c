// Where a block of rows is quantized, and by whom. Each thread does a few rows for itself, which is quicker than
// telling the others. More rows are quantized once, in a round of their own.
#pragma once

#include "quantize.h"

namespace integer {

constexpr int kMaxOwnRows = 4;

// In bytes. A thread has a panel, room to rotate a row and a block's totals. The quantized rows follow, or are shared.
struct Sizes {
    int64_t panel = kSlabSteps * kLineBytes, buffer, totals, row_operands, quantized;
    bool shared;

    explicit Sizes(const Args& op)
        : buffer(2 * round_up(op.inputs, kGroup) * sizeof(float)),
          totals(std::min(op.max_rows, op.row_block) * kTile * sizeof(int32_t)),
          row_operands(ceil_div(op.inputs, 4 * kSlabSteps) * sizeof(Operands)),
          quantized(op.max_rows * (row_operands + sizeof(Row))), shared(op.max_rows > kMaxOwnRows) {}

    Scratch scratch() const { return {panel + buffer + totals + (shared ? 0 : quantized), shared ? quantized : 0}; }
};

struct Memory {
    uint8_t* panel;
    float* buffer;
    int32_t (*totals)[kTile];
    Operands* operands;  // [slab][row]
    Row* rows;

    Memory(const Args& op, const LinearTask& task, const Worker& worker) : panel(worker.scratch) {
        const Sizes sizes(op);
        uint8_t* own = panel + sizes.panel + sizes.buffer;
        uint8_t* quantized = sizes.shared ? worker.shared : own + sizes.totals;
        buffer = reinterpret_cast<float*>(panel + sizes.panel);
        totals = reinterpret_cast<int32_t(*)[kTile]>(own);
        operands = reinterpret_cast<Operands*>(quantized + task.first_row * sizes.row_operands);
        rows = reinterpret_cast<Row*>(quantized + op.max_rows * sizes.row_operands) + task.first_row;
    }
};

template <int kSumSteps>
void quantize_rows(const Args& op, const LinearTask& task, const Memory& memory, int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) {
        const float* x = op.x + (task.first_row + row) * op.x_stride;
        if (row + 1 < task.rows) prefetch_row(x + op.x_stride, op.inputs);
        memory.rows[row] = quantize_row<kSumSteps>(op, x, memory.buffer, memory.operands + row, task.rows);
    }
}

inline bool is_quantize_round(const Args& op, int64_t round) { return op.max_rows > kMaxOwnRows && round == 0; }

inline int64_t quantize_task_rows(const Args& op) { return std::clamp<int64_t>(*op.live / op.threads, 1, 4); }

inline int64_t quantize_tasks_of_block(const Args& op) {
    return ceil_div(ceil_div(*op.live, LinearTask::blocks(op)), quantize_task_rows(op));
}

inline int64_t linear_tasks(const Args& op, int64_t round) {
    if (!*op.live || (round && !is_quantize_round(op, round - 1))) return 0;
    return LinearTask::blocks(op) * (is_quantize_round(op, round) ? quantize_tasks_of_block(op) : op.tiles);
}

template <int kSumSteps>
void run_quantize(const Args& op, int64_t number, const Worker& worker) {
    const int64_t pieces = quantize_tasks_of_block(op), first = number % pieces * quantize_task_rows(op);
    const LinearTask task(op, number / pieces * op.tiles);
    quantize_rows<kSumSteps>(op, task, Memory(op, task, worker), first, std::min(task.rows, first + quantize_task_rows(op)));
}

}  // namespace integer
