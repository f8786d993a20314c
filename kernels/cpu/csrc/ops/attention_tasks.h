// How attention is cut into tasks, and where a task's keys and values lie.
#pragma once

namespace attention {

constexpr int kSpan = 256;      // tokens of context under one softmax
constexpr int kSpanBlocks = kSpan / kBlock;
constexpr int kMaxGrouped = 16;  // sequences in a task
constexpr int kTaskRows = 96, kMinTaskRows = 24;  // query heads times tokens
constexpr int kSplitRows = 16;  // a step with no more tokens than this may have too few tasks unless spans are split off

inline int64_t rows_in_a_task(const Args& op) {
    int64_t rows = kTaskRows;
    while (rows > kMinTaskRows && op.max_rows * op.heads < rows * kTasksPerThread * op.threads) rows /= 2;
    return rows;
}

struct Shape {
    int64_t group, width, result, task_tokens, task_rows, max_spans;
    int64_t parts = 1;  // that the query heads of one KV head are cut into. `group` is the heads of one
    bool split;
    float scale;  // from a score to a power of two

    explicit Shape(const Args& op)
        : group(op.heads / op.kv_heads), width(padded_head_dim(op)), result(round_up(width + kLanes + 1, 16)),
          task_tokens(std::clamp<int64_t>(rows_in_a_task(op) / group, 1, op.max_rows)), task_rows(task_tokens * group),
          max_spans(ceil_div(op.max_context, kSpan)), split(op.max_rows <= kSplitRows),
          scale(kLog2E / std::sqrt(float(op.head_dim))) {}
};

// The positions that a token sees.
struct KeyRange {
    int64_t begin, end;

    KeyRange(const Args& op, int64_t position, int64_t context)
        : begin(op.window ? std::max<int64_t>(position + 1 - op.window, 0) : 0),
          end(op.causal ? position + 1 : op.window ? std::min(position + op.window, context) : context) {}
};

// Some tokens of one sequence.
struct Piece {
    const int32_t* table;
    int64_t first_token, tokens, first_position, context;
    int64_t first_row;   // in its task
    int64_t begin, end;  // of the context that its tokens see, from the start of a block

    KeyRange keys_of(const Args& op, int64_t token) const { return {op, first_position + token, context}; }
    int64_t start_of(int64_t span) const { return std::max(span * kSpan, begin); }
    bool reaches(int64_t span) const { return start_of(span) < std::min(end, (span + 1) * kSpan); }

    bool shares(int64_t span, const Piece& other) const {
        const int64_t first = span * kSpanBlocks;
        return std::min(first_position, other.first_position) >= (span + 1) * kSpan &&
               !std::memcmp(table + first, other.table + first, 4 * kSpanBlocks);
    }
};

// Neighbouring pieces of a task against one span, which they have in common.
struct Visit {
    int64_t span, first = 0, end = 0;

    explicit operator bool() const { return first < end; }
};

struct QueryTask {
    int64_t kv_head, first_head, rows = 0;
    int64_t first_span = 0, last_span = -1;
    int64_t split = 0, splits = 1;  // among the tasks that have these rows, and each take some of their spans
    int64_t count = 0;
    Piece pieces[kMaxGrouped];

    Visit first_visit() const { return after({first_span}); }

    Visit after(Visit visit) const {
        for (int64_t span = visit.span, first = visit.end; span <= last_span; ++span, first = 0)
            for (; first < count; ++first) {
                if (!pieces[first].reaches(span)) continue;
                int64_t end = first + 1;
                while (end < count && pieces[first].shares(span, pieces[end])) ++end;
                return {span, first, end};
            }
        return {};
    }

    int64_t first_row(int64_t piece) const { return piece < count ? pieces[piece].first_row : rows; }
};

// A step's tasks. It lies in shared scratch, followed by its two arrays.
//
// A PrefixGroup is a prompt, which is cut into pieces with tasks of their own, or else some sequences with few new tokens
// whose contexts begin in the same blocks. Those attend to what they share together, as the rows of a prompt do.
class TaskList {
public:
    Shape shape;

    static int64_t bytes(const Args& op) { return round_up(sizeof(TaskList) + op.max_rows * (sizeof(PrefixGroup) + 8), 64); }

    explicit TaskList(const Args& op) : shape(op) {
        const int64_t sequences = sort_by_prefix(op);
        make_groups(op, sequences, 1);
        const int64_t most = std::min<int64_t>(tasks(op) / (kTasksPerThread / 2 * op.threads), kMaxGrouped);
        if (sequences > 1 && most > 1) make_groups(op, sequences, most);
        // Spans that are split off are merged through shared memory, so there are only as many tasks as keep threads busy.
        const int64_t wanted = op.threads == 1 ? 1 : kTasksPerThread * op.threads;
        if (const int64_t spans = ceil_div(tasks(op), wanted); shape.split && spans > 1)
            task_spans_ = spans, make_groups(op, sequences, most);

        // With too few tasks for the threads, as under one KV head, each takes fewer query heads of the same KV.
        const int64_t heads = shape.group;
        while (shape.parts < heads && (tasks(op) < op.threads || heads % shape.parts)) ++shape.parts;
        shape.group = heads / shape.parts;
    }

    int64_t tasks(const Args& op) const { return group_tasks_ * op.kv_heads * shape.parts; }

    // Past the last, it is left with no pieces.
    void find(const Args& op, int64_t number, QueryTask& task) const {
        if (number >= tasks(op)) return;
        const int64_t head_groups = op.kv_heads * shape.parts;
        const auto is_reached = [&](const PrefixGroup& each) { return each.tasks_before * head_groups <= number; };
        const PrefixGroup& group = std::partition_point(prefix_groups(op), prefix_groups(op) + count_, is_reached)[-1];
        const int32_t local = number - group.tasks_before * head_groups, tile = local / group.splits,
                      heads = tile / group.tiles;
        // Later tokens take longer, so they come first, and what is left to steal at the end is short.
        const int64_t offset = (group.tiles - 1 - tile % group.tiles) * shape.task_tokens;
        task.kv_head = shape.parts == 1 ? heads : heads / shape.parts, task.first_head = heads * shape.group;
        task.split = local % group.splits, task.splits = group.splits, task.count = group.count;
        for (int64_t i = 0; i < group.count; ++i) {
            const int64_t sequence = int32_t(order()[group.first + i]), context = op.context[sequence];
            const int64_t left = new_tokens(op, sequence) - offset;
            Piece& piece = task.pieces[i];
            piece = {op.block_table + sequence * op.table_stride, op.query_start[sequence] + offset,
                     std::min(shape.task_tokens, left), context - left, context, task.rows};
            piece.begin = piece.keys_of(op, 0).begin / kBlock * kBlock, piece.end = piece.keys_of(op, piece.tokens - 1).end;
            task.rows += piece.tokens * shape.group, task.last_span = std::max(task.last_span, (piece.end - 1) / kSpan);
        }
        task.first_span = task.pieces[0].begin / kSpan;
        if (group.splits == 1) return;
        task.first_span = group.first_span + task.split * group.spans / group.splits;
        task.last_span = group.first_span + (task.split + 1) * group.spans / group.splits - 1;
    }

private:
    struct PrefixGroup {
        int32_t first, count;  // in the order
        int32_t tiles, first_span, spans, splits;
        int32_t tasks_before;  // for one group of query heads
    };

    static int64_t new_tokens(const Args& op, int64_t sequence) {
        return op.query_start[sequence + 1] - op.query_start[sequence];
    }

    // An entry is a sequence, under one more than the last block of its first span, or under 0 if it is to stay alone.
    int64_t sort_by_prefix(const Args& op) {
        int64_t count = 0;
        for (int64_t sequence = 0; sequence < *op.live; ++sequence) {
            const int64_t tokens = new_tokens(op, sequence);
            const bool shares = op.causal && !op.window && tokens < shape.task_tokens && op.context[sequence] - tokens >= kSpan;
            const int64_t prefix = shares ? op.block_table[sequence * op.table_stride + kSpanBlocks - 1] + 1 : 0;
            if (tokens) order()[count++] = prefix << 32 | sequence;
        }
        std::sort(order(), order() + count);
        return count;
    }

    void make_groups(const Args& op, int64_t sequences, int64_t most) {
        count_ = group_tasks_ = 0;
        for (int32_t first = 0, end; first < sequences; first = end) {
            const int64_t prefix = order()[first] >> 32, leader = int32_t(order()[first]);
            int64_t tokens = new_tokens(op, leader), context = op.context[leader];
            const int32_t first_span = KeyRange(op, context - tokens, context).begin / kSpan;
            for (end = first + 1; prefix && end < std::min(sequences, first + most) && order()[end] >> 32 == prefix; ++end) {
                const int64_t sequence = int32_t(order()[end]);
                if (tokens + new_tokens(op, sequence) > shape.task_tokens) break;
                tokens += new_tokens(op, sequence), context = std::max<int64_t>(context, op.context[sequence]);
            }
            const int32_t tiles = tokens == 1 ? 1 : ceil_div(tokens, shape.task_tokens);
            const int32_t spans = ceil_div(context, kSpan) - first_span;
            const int32_t splits = shape.split ? ceil_div(spans, task_spans_) : 1;
            prefix_groups(op)[count_++] = {first, end - first, tiles, first_span, spans, splits, group_tasks_};
            group_tasks_ += tiles * splits;
        }
    }

    int64_t* order() const { return reinterpret_cast<int64_t*>(const_cast<TaskList*>(this) + 1); }
    PrefixGroup* prefix_groups(const Args& op) const { return reinterpret_cast<PrefixGroup*>(order() + op.max_rows); }

    int32_t count_, group_tasks_, task_spans_ = 1;
};

// The keys or the values of one visit, less the blocks that lie before the window.
struct Blocks {
    const uint8_t* list[kSpanBlocks];
    int64_t count = 0, bytes;

    Blocks() = default;
    INLINE Blocks(const Args& op, const uint8_t* pool, const QueryTask& task, Visit visit)
        : bytes(kBlock * padded_head_dim(op) * op.kv_bits / 8) {
        if (!visit) return;
        const Piece& piece = task.pieces[visit.first];
        const int64_t start = piece.start_of(visit.span);
        const int32_t* table = piece.table + start / kBlock;
        count = ceil_div(std::min(piece.end, (visit.span + 1) * kSpan) - start, kBlock);
        pool += task.kv_head * op.head_stride;
        UNROLL for (int i = 0; i < kSpanBlocks; ++i) list[i] = pool + table[i < count ? i : 0] * op.block_stride;
    }

    // In the int8 KV, these follow the values.
    const uint8_t* key_scales(uint64_t block) const { return list[block] + bytes; }
    const uint8_t* value_scales(uint64_t block) const { return key_scales(block) + 4 * kBlock; }

    INLINE void fetch_scales(uint64_t block) const {
        UNROLL for (int line = 0; line < 2 * 4 * kBlock; line += 64) prefetch(key_scales(block) + line);
    }
};

// Blocks lie apart, where the hardware cannot guess them. This fetches a line of each by turns, and then goes on to
// the second list. Zen 3 drops the prefetches that come faster than memory serves them, so callers keep a steady pace.
struct KvPrefetch {
    const Blocks *blocks, *second = nullptr;
    int64_t offset = 0, owed = 0;

    INLINE void fetch(int64_t bytes) {
        if (!blocks) return;
        for (owed += bytes; owed > 0 && blocks; advance()) {
            if (blocks->count == kSpanBlocks) UNROLL for (const uint8_t* block : blocks->list) prefetch(block + offset);
            else PRAGMA(GCC unroll 1) for (int64_t i = 0; i < blocks->count; ++i) prefetch(blocks->list[i] + offset);
            owed -= 64 * blocks->count;
        }
    }

    // The rest at once, and so by loads.
    INLINE void finish() {
        for (; blocks; advance())
            PRAGMA(GCC unroll 1) for (int64_t i = 0; i < blocks->count; ++i) {
                [[maybe_unused]] const uint8_t byte = *static_cast<const volatile uint8_t*>(blocks->list[i] + offset);
            }
    }

    INLINE void advance() {
        if ((offset += 64) == blocks->bytes) offset = 0, blocks = std::exchange(second, nullptr);
    }
};

}  // namespace attention
