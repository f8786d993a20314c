// Flash attention over the paged KV. A task takes some tokens of one sequence with all the query heads of one KV head,
// so that head's KV is read once.
//
// The context is cut into spans at fixed positions. Each span gets a softmax of its own and the spans are merged in
// order, so the bits are the same whether one task walks them (prefill) or each is a task (decode).
#pragma once

namespace attention {

using Dot = RealDot;

constexpr int kSpan = 256;
constexpr int kTaskRows = 96;   // query heads times tokens
constexpr int kSplitRows = 16;  // a step with no more tokens than this has too few tasks unless spans are split off

// A query's result over some spans is `width` weighted sums, then the largest score, then the sum of the weights.
struct Shape {
    int64_t group, width, result, task_tokens, task_rows, max_spans;
    bool split;
    float scale;  // from a score to a power of two

    explicit Shape(const Args& op)
        : group(op.heads / op.kv_heads), width(round_up(op.head_dim, kTile)), result(width + 16),
          task_tokens(std::clamp<int64_t>(kTaskRows / group, 1, op.max_rows)), task_rows(task_tokens * group),
          max_spans(ceil_div(op.max_context, kSpan)), split(op.max_rows <= kSplitRows),
          scale(kLog2E / std::sqrt(float(op.head_dim))) {}
};

// The blocks of one span in the order that they are read: keys, values, and then the first keys of the next span.
// They lie apart, where the hardware cannot guess them, so a cursor fetches them some blocks before they are needed.
struct Blocks {
    static constexpr int kLead = 4, kChunkBytes = 16 * kTile;
    const uint8_t* list[2 * kSpan / kTile + kLead];
    int64_t count, bytes, next = 0, offset = 0;

    const uint8_t* keys(int64_t block) const { return list[block]; }
    const uint8_t* values(int64_t block) const { return list[count + block]; }

    INLINE void fetch_chunk() {
        UNROLL for (int line = 0; line < kChunkBytes; line += 64) prefetch(list[next] + offset + line);
        if ((offset += kChunkBytes) == bytes) offset = 0, ++next;
    }
};

// One pass of query rows against one span.
struct Pass {
    Blocks blocks;
    int64_t length, width;  // tokens, and the padded head size
    bool cold;              // the first pass fetches ahead
    const float* queries;
    int64_t group_stride;
    float *scores, *weights, *results;
    int64_t result_stride;
};

template <int kRows>
INLINE void add_chunk(Sums<Dot, kRows>& sums, const uint8_t* pairs, int64_t pitch, const float* x) {
    UNROLL for (int step = 0; step < kSteps<Dot>; ++step)
        UNROLL for (int strip = 0; strip < Sums<Dot, kRows>::kStrips; ++strip)
            sums.add(strip, widen_bf16(pairs, pitch, step, strip * kStripWidth), x + step);
}

struct Score {
    template <int kRows>
    static __attribute__((noinline)) void run(Pass& pass) {
        for (int64_t block = 0; block * kTile < pass.length; ++block)
            for (int column = 0; column < kTile; column += Sums<Dot, kRows>::kWidth) {
                Sums<Dot, kRows> sums;
                sums.clear();
                PRAGMA(GCC unroll 1)
                for (uint64_t i = 0; i < uint64_t(pass.width); i += 8) {
                    if (pass.cold && !column) pass.blocks.fetch_chunk();
                    const float* x = pass.queries + i / kGroup * pass.group_stride + i % kGroup / Dot::kDepth;
                    add_chunk(sums, pass.blocks.keys(block) + i * 2 * kTile + 4 * column, 4 * kTile, x);
                }
                sums.write(pass.scores + block * kTile + column, kSpan);
            }
    }
};

constexpr int kTailPitch = 4 * kTile;

// Values past the context get no weight, but an old NaN would survive that, so the last chunk is read through a copy.
INLINE void copy_tail(const uint8_t* pairs, int64_t pitch, int64_t tokens, int columns, uint8_t* tail) {
    for (int pair = 0; pair < 4; ++pair) {
        const uint32_t mask = tokens > 2 * pair + 1 ? ~0u : tokens > 2 * pair ? 0xffff : 0;
        for (int byte = 0; byte < 4 * columns; byte += sizeof(Words))
            store(tail + pair * kTailPitch + byte, load<Words>(pairs + pair * pitch + byte) & mask);
    }
}

struct Mix {
    template <int kRows>
    static __attribute__((noinline)) void run(Pass& pass) {
        const int64_t pitch = 4 * pass.width;
        for (int64_t column = 0; column < pass.width; column += Sums<Dot, kRows>::kWidth) {
            Sums<Dot, kRows> sums;
            sums.clear();
            PRAGMA(GCC unroll 1)
            for (uint64_t i = 0; i < uint64_t(pass.length); i += 8) {
                if (pass.cold && column % kTile == 0) pass.blocks.fetch_chunk();
                const float* x = pass.weights + i / kGroup * kMaxRows * kGroupSteps<Dot> + i % kGroup / Dot::kDepth;
                const uint8_t* pairs = pass.blocks.values(i / kTile) + i % kTile / 2 * pitch + 4 * column;
                const int64_t tokens = pass.length - i;
                alignas(64) uint8_t tail[4 * kTailPitch];
                if (tokens < 8) [[unlikely]] copy_tail(pairs, pitch, tokens, Sums<Dot, kRows>::kWidth, tail);
                add_chunk(sums, tokens < 8 ? tail : pairs, tokens < 8 ? kTailPitch : pitch, x);
            }
            sums.write(pass.results + column, pass.result_stride);
        }
    }
};

// Turns a row's first `visible` scores into weights, and the rest, up to the pass's length, into zeros.
inline void soften(const Pass& pass, int64_t row, int64_t visible, float scale) {
    float *scores = pass.scores + row * kSpan, *weights = pass.weights + row * kGroupSteps<Dot>;
    float* result = pass.results + row * pass.result_stride;
    const uint64_t length = round_up(pass.length, kTile);
    for (uint64_t i = visible / kLanes * kLanes; i < length; i += kLanes)
        store(scores + i, lane_numbers() + int(i) < int(visible) ? load(scores + i) : splat(-INFINITY));
    Floats peaks[2] = {splat(-INFINITY), splat(-INFINITY)}, total = {};
    for (uint64_t i = 0; i < length; i += kStripWidth)
        peaks[0] = max(load(scores + i), peaks[0]), peaks[1] = max(load(scores + i + kLanes), peaks[1]);
    const float peak = visible ? max_of(max(peaks[0], peaks[1])) * scale : 0;
    for (uint64_t i = 0; i < length; i += kStripWidth) {
        const Floats low = exp2(fma(load(scores + i), splat(scale), splat(-peak)));
        const Floats high = exp2(fma(load(scores + i + kLanes), splat(scale), splat(-peak)));
        total += low + high;
        Dot::stage(weights + i / kGroup * kMaxRows * kGroupSteps<Dot> + i % kGroup / Dot::kDepth, low, high);
    }
    result[pass.width] = peak;
    result[pass.width + 1] = sum_of(total);
}

inline void merge(float* total, const float* part, int64_t width, bool first) {
    if (first) return void(std::memcpy(total, part, 4 * (width + 2)));
    const float peak = std::max(total[width], part[width]);
    const Floats old = exp2(splat(total[width] - peak)), added = exp2(splat(part[width] - peak));
    for (int64_t i = 0; i < width; i += kLanes) store(total + i, fma(load(total + i), old, load(part + i) * added));
    total[width] = peak;
    total[width + 1] = total[width + 1] * old[0] + part[width + 1] * added[0];
}

struct Task {
    int64_t sequence, kv_head, first_token, tokens, first_position, span, spans;
};

// Finds the task with this number. If there is none, returns how many there are.
inline int64_t find_task(const Args& op, const Shape& shape, int64_t number, Task& task) {
    int64_t passed = 0;
    for (int64_t sequence = 0; sequence < *op.live; ++sequence) {
        const int64_t start = op.query_start[sequence], tokens = op.query_start[sequence + 1] - start;
        const int64_t pieces = tokens == 1 ? 1 : ceil_div(tokens, shape.task_tokens);
        const int64_t spans = shape.split ? ceil_div(op.context[sequence], kSpan) : 1;
        if (const int64_t local = number - passed; local < op.kv_heads * pieces * spans) {
            const int64_t offset = local / spans % pieces * shape.task_tokens;
            task = {sequence, local / spans / pieces, start + offset, std::min(shape.task_tokens, tokens - offset),
                    op.context[sequence] - tokens + offset, local % spans, spans};
            break;
        }
        passed += op.kv_heads * pieces * spans;
    }
    return passed;
}

// Shared scratch, when spans are split off: a count of finished spans for each task's rows, then every span's results.
inline int64_t counter_bytes(const Args& op) { return round_up(4 * kSplitRows * op.kv_heads, 64); }

inline Scratch scratch(const Args& op) {
    const Shape shape(op);
    const int64_t pass = kMaxRows * (kSpan + kSpan / Dot::kDepth + shape.result);
    const int64_t each = pass + Passes<Dot>::floats(shape.task_rows, shape.width) + shape.task_rows * shape.result;
    return {4 * each, shape.split ? counter_bytes(op) + 4 * op.max_rows * op.heads * shape.max_spans * shape.result : 0};
}

inline int64_t begin(const Args& op, uint8_t* shared) {
    const Shape shape(op);
    if (shape.split) std::memset(shared, 0, counter_bytes(op));
    Task none;
    return find_task(op, shape, INT64_MAX, none);
}

// Lists up to `most` blocks of a task's keys or values from the position `start`, and returns how many there are.
inline int64_t list_blocks(const Args& op, const uint16_t* pool, const Task& task, int64_t start, int64_t most,
                           const uint8_t** list) {
    const int32_t* table = op.block_table + task.sequence * op.table_stride + start / kTile;
    const int64_t count = std::clamp<int64_t>(ceil_div(task.first_position + task.tokens - start, kTile), 0, most);
    for (int64_t i = 0; i < count; ++i)
        list[i] = reinterpret_cast<const uint8_t*>(pool + table[i] * op.block_stride + task.kv_head * op.head_stride);
    return count;
}

inline Blocks locate(const Args& op, const Task& task, int64_t start, const Task& next, int64_t next_start) {
    Blocks blocks;
    blocks.bytes = 2 * kTile * round_up(op.head_dim, kTile);
    blocks.count = list_blocks(op, op.keys, task, start, kSpan / kTile, blocks.list);
    const uint8_t** end = blocks.list + blocks.count;
    end += list_blocks(op, op.values, task, start, kSpan / kTile, end);
    end += list_blocks(op, op.keys, next, next_start, Blocks::kLead, end);
    std::fill(end, std::end(blocks.list), end[-1]);
    return blocks;
}

inline void run(const Args& op, int64_t number, Worker& worker) {
    const Shape shape(op);
    Task task{}, next{};  // threads mostly take tasks in order
    find_task(op, shape, number, task), find_task(op, shape, number + 1, next);
    bool fetched = std::exchange(worker.staged, number + 1) == number;
    const int64_t rows = task.tokens * shape.group, width = shape.width, end = task.first_position + task.tokens;
    const Passes<Dot> passes(rows, width);
    const auto token = [&](int row) { return row / int(shape.group); };
    const auto head = [&](int row) { return task.kv_head * shape.group + row % int(shape.group); };

    Pass pass;
    pass.width = width, pass.result_stride = shape.result, pass.group_stride = passes.group_stride();
    pass.scores = reinterpret_cast<float*>(worker.scratch);
    pass.weights = pass.scores + kMaxRows * kSpan;
    pass.results = pass.weights + kMaxRows * kSpan / Dot::kDepth;
    float *totals = pass.results + kMaxRows * shape.result, *queries = totals + shape.task_rows * shape.result;
    const auto shared_result = [&](int row, int64_t span) {
        const int64_t query = (task.first_token + token(row)) * op.heads + head(row);
        return reinterpret_cast<float*>(worker.shared + counter_bytes(op)) + (query * shape.max_spans + span) * shape.result;
    };

    for (int64_t row = 0; row < rows; ++row) {
        const float* query = op.x + (task.first_token + token(row)) * op.x_stride + head(row) * op.head_dim;
        float* to = queries + passes.row_offset(row);
        for (int64_t i = 0; i < width; i += kStripWidth)
            Dot::stage(to + passes.input_offset(i), load_part(query + i, op.head_dim - i),
                  load_part(query + i + kLanes, op.head_dim - i - kLanes));
    }

    const bool alone = task.spans == 1;
    const int64_t stop = alone ? end : std::min(end, (task.span + 1) * kSpan);
    for (int64_t start = task.span * kSpan; start < stop; start += kSpan) {
        const bool last = start + kSpan >= stop;
        pass.blocks = locate(op, task, start, last ? next : task, last ? next.span * kSpan : start + kSpan);
        if (std::exchange(fetched, true)) pass.blocks.next = Blocks::kLead;
        while (pass.blocks.next < Blocks::kLead) pass.blocks.fetch_chunk();
        const auto visible = [&](int row) {
            return std::clamp<int64_t>(task.first_position + token(row) + 1 - start, 0, kSpan);
        };
        for (int64_t first = 0; first < rows; first += passes.height) {
            const int64_t height = std::min(passes.height, rows - first);
            if (!(pass.length = visible(first + height - 1))) continue;
            pass.cold = first == 0;
            pass.queries = queries + passes.row_offset(first);
            with_rows<Score>(height, pass);
            for (int64_t row = 0; row < height; ++row) soften(pass, row, visible(first + row), shape.scale);
            with_rows<Mix>(height, pass);
            for (int64_t row = first; row < first + height; ++row) {
                if (!visible(row)) continue;
                float* total = alone ? totals + row * shape.result : shared_result(row, task.span);
                merge(total, pass.results + (row - first) * shape.result, width, !alone || start == 0);
            }
        }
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
        float* out = op.out + (task.first_token + token(row)) * op.outputs + head(row) * op.head_dim;
        for (int64_t i = 0; i < op.head_dim; i += kLanes) store_part(out + i, load(total + i) * inverse, op.head_dim - i);
    }
}

}  // namespace attention
