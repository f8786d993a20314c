// Flash attention over the paged KV. A task takes some tokens of one sequence with all the query heads of one KV head,
// so that head's KV is read once.
//
// The context is cut into spans at fixed positions. Each span gets a softmax of its own and the spans are merged in
// order, so the bits are the same whether one task walks them (prefill) or each is a task (decode).
#pragma once

#include "linear_ends.h"
#include "span.h"

namespace attention {

// Shared scratch, when spans are split off: a count of finished spans for each task's rows, then every span's results.
inline int64_t counter_bytes(const Args& op) { return round_up(4 * kSplitRows * op.kv_heads, 64); }

inline Scratch scratch(const Args& op) {
    const Shape shape(op);
    const int64_t pass = kMaxRows * (2 * kSpan + shape.result), rows = shape.task_rows;
    const int64_t each = pass + 2 * shape.width + rows * shape.result + Passes<FloatDot>::operands(rows, shape.width);
    const int64_t results = op.max_rows * op.heads * shape.max_spans * shape.result;
    return {4 * each, shape.split ? counter_bytes(op) + 4 * results : 0};
}

inline int64_t begin(const Args& op, uint8_t* shared) {
    const Shape shape(op);
    if (shape.split) std::memset(shared, 0, counter_bytes(op));
    Task none;
    return find_task(op, shape, INT64_MAX, none);
}

template <class Kv>
void run(const Args& op, int64_t number, Worker& worker) {
    using Dot = typename Kv::Dot;
    const Shape shape(op);
    Task task{}, next{};  // threads mostly take tasks in order
    find_task(op, shape, number, task), find_task(op, shape, number + 1, next);
    bool fetched = std::exchange(worker.staged, number + 1) == number;
    const int64_t rows = task.tokens * shape.group, width = shape.width, end = task.first_position + task.tokens;
    const Passes<Dot> passes(rows, width);
    if constexpr (requires { Kv::prepare(0); }) Kv::prepare(passes.height);
    const auto token = [&](int row) { return row / int(shape.group); };
    const auto head = [&](int row) { return task.kv_head * shape.group + row % int(shape.group); };
    const auto output = [&](int row) {
        return op.out + (task.first_token + token(row)) * op.outputs + head(row) * op.head_dim;
    };

    Pass pass;
    pass.width = width, pass.result_stride = shape.result, pass.group_stride = passes.group_stride();
    pass.scores = reinterpret_cast<float*>(worker.scratch);
    pass.weights = reinterpret_cast<Operand*>(pass.scores + kMaxRows * kSpan);
    pass.results = pass.scores + 2 * kMaxRows * kSpan;
    float *room = pass.results + kMaxRows * shape.result, *totals = room + 2 * width;
    Operand* queries = reinterpret_cast<Operand*>(totals + shape.task_rows * shape.result);
    const auto shared_result = [&](int row, int64_t span) {
        const int64_t query = (task.first_token + token(row)) * op.heads + head(row);
        float* results = reinterpret_cast<float*>(worker.shared + counter_bytes(op));
        return results + (query * shape.max_spans + span) * shape.result;
    };

    for (int64_t row = 0; row < rows; ++row) {
        const float* query = op.x + (task.first_token + token(row)) * op.x_stride + head(row) * op.head_dim;
        if (token(row) + 4 < task.tokens) prefetch_row(query + 4 * op.x_stride, op.head_dim);
        if constexpr (Kv::kScaled) query = rotate_head(op, query, room);
        const int64_t size = Kv::kScaled ? width : op.head_dim;
        Operand* to = queries + passes.row_offset(row);
        for (int64_t i = 0; i < width; i += kStripWidth)
            Dot::stage(to + passes.input_offset(i), load_part(query + i, size - i),
                       load_part(query + i + kLanes, size - i - kLanes));
    }

    const bool alone = task.spans == 1;
    const int64_t stop = alone ? end : std::min(end, (task.span + 1) * kSpan);
    for (int64_t start = task.span * kSpan; start < stop; start += kSpan) {
        const bool last = start + kSpan >= stop;
        const Blocks next_keys(op, op.keys, last ? next : task, last ? next.span * kSpan : start + kSpan);
        pass.keys = Blocks(op, op.keys, task, start), pass.values = Blocks(op, op.values, task, start);
        pass.values_ahead = {&pass.values}, pass.keys_ahead = {&next_keys};
        if (!std::exchange(fetched, true)) Cursor{&pass.keys}.fetch(pass.keys.count * pass.keys.bytes);
        for (int64_t token = 0; Kv::kScaled && token < pass.values.count * kBlock; token += 16)
            prefetch(pass.values.key_scales(token)), prefetch(pass.values.value_scales(token));
        const auto visible = [&](int row) {
            return std::clamp<int64_t>(task.first_position + token(row) + 1 - start, 0, kSpan);
        };
        for (int64_t first = 0; first < rows; first += passes.height) {
            const int64_t height = std::min(passes.height, rows - first);
            if (!(pass.length = visible(first + height - 1))) continue;
            pass.queries = queries + passes.row_offset(first);
            for (int64_t row = first; alone && last && row < first + height; ++row)
                for (int64_t i = 0; i < op.head_dim; i += 16) __builtin_prefetch(output(row) + i, 1);
            score<Kv>(pass, height);
            for (int64_t row = 0; row < height; ++row) softmax<Kv>(pass, row, visible(first + row), shape.scale);
            mix<Kv>(pass, height);
            for (int64_t row = first; row < first + height; ++row) {
                if (!visible(row)) continue;
                float* total = alone ? totals + row * shape.result : shared_result(row, task.span);
                merge(total, pass.results + (row - first) * shape.result, width, !alone || start == 0);
            }
        }
        pass.keys_ahead.fetch(pass.keys_ahead.left);
    }

    if (!alone) {  // the last span to finish merges them all
        int32_t* finished = reinterpret_cast<int32_t*>(worker.shared) + task.first_token * op.kv_heads + task.kv_head;
        if (__atomic_add_fetch(finished, 1, __ATOMIC_ACQ_REL) < task.spans) return;
        for (int64_t row = 0; row < rows; ++row)
            for (int64_t span = 0; span * kSpan <= task.first_position + token(row); ++span)
                merge(totals + row * shape.result, shared_result(row, span), width, span == 0);
    }
    for (int64_t row = 0; row < rows; ++row) {
        const float *total = totals + row * shape.result, inverse = 1 / total[width + 1];
        float* out = output(row);
        for (int64_t i = 0; i < op.head_dim; i += kLanes)
            store_part(out + i, load(total + i) * inverse, op.head_dim - i);
    }
}

}  // namespace attention
