// Flash attention over the paged KV. A task takes some tokens, of one sequence or of several with the same prefix,
// with all the query heads of one KV head, so that head's KV is read once.
//
// The context is cut into spans at fixed positions. Each span gets a softmax of its own and the spans are merged in
// order, so the bits are the same whether one task walks them (prefill) or several share them (decode).
//
// A Span class does the arithmetic for one format of KV. It is made for each task, and has:
//
//   bytes     the scratch that it needs
//   height    the rows in each Pass, for so many in all
//   pack      takes the queries of up to kMaxRows rows
//   open      is told of other blocks, before their first Pass
//   attend    gives the results of one Pass
#pragma once

#include "attention_tasks.h"
#include "epilogue.h"

namespace attention {

constexpr int kMaxPassRows = std::max(kMaxRows, kLanes);

// Some rows of a task against one span.
// A row's result is `width` weighted sums of the values, then a vector that adds up to the sum of the
// weights, then the peak that was taken from the scores.
struct Pass {
    Blocks keys, values;
    KvPrefetch ahead;  // over the values, and then over the next visit's keys
    int64_t first_row, rows;
    int64_t key_begin[kMaxPassRows], key_end[kMaxPassRows];  // the tokens of these blocks that each row sees
    int64_t length;  // the largest key_end
    float* results;
};

INLINE void merge(float* total, const float* part, int64_t width, bool first) {
    const int64_t sums = width + kLanes;
    if (first) return void(std::memcpy(total, part, 4 * (sums + 1)));
    const float peak = std::max(total[sums], part[sums]);
    const Floats factors = exp2((lane_numbers() == 0 ? splat(total[sums]) : splat(part[sums])) - peak);
    const Floats old = splat(factors[0]), added = splat(factors[1]);
    for (int64_t i = 0; i < sums; i += kLanes) store(total + i, fma(load(total + i), old, load(part + i) * added));
    total[sums] = peak;
}

// One query head of one token, and the positions that it sees.
struct Row {
    int32_t token, head, begin, end;
};

// When spans are split off, the task list is followed by a count of finished tasks for each set of rows, and by every
// span's results.
inline int64_t counter_bytes(const Args& op) { return round_up(4 * kSplitRows * op.heads, 64); }

inline int64_t rows_bytes(const Shape& shape) { return round_up(shape.task_rows * sizeof(Row), 64); }

template <class Span>
Scratch scratch(const Args& op) {
    const Shape shape(op);
    const int64_t each = rows_bytes(shape) + 4 * (kMaxPassRows + shape.task_rows) * shape.result + Span::bytes(shape);
    const int64_t results = op.max_rows * op.heads * shape.max_spans * shape.result;
    return {each, TaskList::bytes(op) + (shape.split ? counter_bytes(op) + 4 * results : 0)};
}

inline int64_t begin(const Args& op, uint8_t* shared) {
    const TaskList* list = new (shared) TaskList(op);
    if (list->shape.split) std::memset(shared + TaskList::bytes(op), 0, counter_bytes(op));
    return list->tasks(op);
}

template <class Span>
INLINE void pack(const Args& op, const QueryTask& task, int64_t group, Row* rows, Span& span) {
    Row* row = rows;
    for (const Piece* piece = task.pieces; piece < task.pieces + task.count; ++piece)
        for (int64_t within = 0; within < piece->tokens; ++within) {
            const KeyRange seen = piece->keys_of(op, within);
            for (int32_t head = task.first_head; head < task.first_head + group; ++head)
                *row++ = {int32_t(piece->first_token + within), head, int32_t(seen.begin), int32_t(seen.end)};
        }
    const auto query = [&](int64_t row) { return op.x + rows[row].token * op.x_stride + rows[row].head * op.head_dim; };
    for (int64_t first = 0; first < task.rows; first += kMaxRows) {
        const int64_t count = std::min<int64_t>(kMaxRows, task.rows - first);
        const float* queries[kMaxRows];
        for (int64_t i = 0; i < count; ++i) {
            queries[i] = query(first + i);
            if (first + i + 12 < task.rows) prefetch_row(query(first + i + 12), op.head_dim);
        }
        span.pack(op, task.kv_head, first, count, queries);
    }
}

template <class Span>
void run(const Args& op, int64_t number, Worker& worker) {
    const TaskList& list = *reinterpret_cast<const TaskList*>(worker.shared);
    const Shape shape = list.shape;
    QueryTask task, next;  // threads mostly take tasks in order
    list.find(op, number, task), list.find(op, number + 1, next);
    const bool follows = std::exchange(worker.packed, number + 1) == number, alone = task.splits == 1;
    const int64_t width = shape.width, tallest = Span::height(task.rows);
    uint8_t* counters = worker.shared + TaskList::bytes(op);
    const auto output = [&](const Row& row) { return op.out + row.token * op.outputs + row.head * op.head_dim; };
    const auto shared_result = [&](const Row& row, int64_t span) {
        float* results = reinterpret_cast<float*>(counters + counter_bytes(op));
        return results + ((row.token * op.heads + row.head) * shape.max_spans + span) * shape.result;
    };

    Pass pass;
    Row* rows = reinterpret_cast<Row*>(worker.scratch);
    pass.results = reinterpret_cast<float*>(worker.scratch + rows_bytes(shape));
    float* totals = pass.results + kMaxPassRows * shape.result;
    Span span(shape, task.rows, totals + shape.task_rows * shape.result);

    Visit visit = task.first_visit();
    Blocks next_keys(op, op.keys, task, visit);
    if (!follows && op.spread) KvPrefetch{&next_keys}.finish();  // else the hardware keeps up as they are read
    if (!follows || !task.split) pack(op, task, shape.group, rows, span);  // else the task before had the same rows

    for (Visit following; visit; visit = following) {
        const int64_t start = task.pieces[visit.first].start_of(visit.span), stop = (visit.span + 1) * kSpan;
        const int64_t first_row = task.first_row(visit.first), end_row = task.first_row(visit.end);
        const int64_t height = std::min(tallest, Span::height(end_row - first_row));
        following = task.after(visit);
        pass.keys = next_keys, pass.values = Blocks(op, op.values, task, visit);
        next_keys = following ? Blocks(op, op.keys, task, following) : Blocks(op, op.keys, next, next.first_visit());
        pass.ahead = {&pass.values, next_keys.count ? &next_keys : nullptr};
        span.open();
        for (int64_t first = first_row; first < end_row; first += height) {
            pass.first_row = first, pass.rows = std::min(height, end_row - first), pass.length = 0;
            for (int64_t i = 0; i < pass.rows; ++i) {
                const Row& row = rows[first + i];
                const int64_t from = std::max<int64_t>(row.begin, start), to = std::min<int64_t>(row.end, stop);
                pass.key_begin[i] = from < to ? from - start : 0, pass.key_end[i] = from < to ? to - start : 0;
                pass.length = std::max(pass.length, pass.key_end[i]);
                for (int64_t j = 0; alone && !following && j < op.head_dim; j += 16) __builtin_prefetch(output(row) + j, 1);
            }
            if (!pass.length) continue;
            span.attend(pass);
            for (int64_t i = 0; i < pass.rows; ++i) {
                if (!pass.key_end[i]) continue;
                float* total = alone ? totals + (first + i) * shape.result : shared_result(rows[first + i], visit.span);
                merge(total, pass.results + i * shape.result, width, !alone || rows[first + i].begin >= start);
            }
        }
        pass.ahead.finish();
    }

    if (!alone) {  // the last to finish merges all the spans
        int32_t* finished = reinterpret_cast<int32_t*>(counters) + rows->token * op.heads + rows->head;
        if (__atomic_add_fetch(finished, 1, __ATOMIC_ACQ_REL) < task.splits) return;
        for (int64_t i = 0; i < task.rows; ++i)
            for (int64_t first = rows[i].begin / kSpan, each = first; each * kSpan < rows[i].end; ++each)
                merge(totals + i * shape.result, shared_result(rows[i], each), width, each == first);
    }
    for (int64_t row = 0; row < task.rows; ++row) {
        const float *total = totals + row * shape.result, inverse = 1 / sum_of(load(total + width));
        float* out = output(rows[row]);
        for (int64_t i = 0; i < op.head_dim; i += kLanes)
            store_part(out + i, load(total + i) * inverse, op.head_dim - i);
    }
}

}  // namespace attention
