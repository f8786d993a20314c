// The C interface that library.py calls.
#include <chrono>
#include <optional>

#include "instruction_sets.h"
#include "thread_pool.h"

namespace {

constexpr int64_t kUpcomingBytes = 128 << 10;

struct alignas(64) Thread {
    int64_t generation = -1;
    Worker worker;
};

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

// A list of ops, each of some rounds. Scratch is the op's shared part, then each thread's own.
class Ops : public Rounds {
public:
    std::atomic<bool> abandoned{false};
    double* seconds = nullptr;  // receives each op's time

    Ops(const InstructionSet& isa, std::vector<Thread>& threads, const Args* ops, int64_t count, uint8_t* scratch)
        : isa_(isa), ops_(ops), count_(count), scratch_(scratch), threads_(threads) {
        for (Thread& thread : threads_) thread.generation = -1;
    }

    int64_t begin() override {
        if (++generation_ == 0 && seconds) started_ = now();
        for (++round_; op_ < count_ && !abandoned.load(std::memory_order_relaxed); ++op_, round_ = 0) {
            if (const int64_t tasks = isa_.kernels(ops_[op_]).begin(ops_[op_], round_, scratch_)) return tasks;
            if (seconds) {
                const double time = now();
                seconds[op_] = time - std::exchange(started_, time);
            }
        }
        return -1;
    }

    void run(int64_t task, int thread) override {
        const Args& op = ops_[op_];
        Thread& self = threads_[thread];
        if (std::exchange(self.generation, generation_) != generation_) {
            const Scratch size = isa_.kernels(op).scratch(op);
            self.worker = {scratch_ + round_up(size.shared, 64) + thread * round_up(size.each, 64), scratch_, round_};
        }
        isa_.kernels(op).run(op, task, self.worker);
    }

    // The start of this thread's share of the next weights.
    Bytes upcoming(int thread) override {
        const Args* op = std::find_if(ops_ + op_ + 1, ops_ + count_, [](auto& op) { return op.kind == kLinear; });
        if (op == ops_ + count_) return {};
        const int64_t threads = threads_.size(), bytes = op->tile_bytes;
        const uint8_t* first = op->weight + op->tiles * thread / threads * bytes;
        return {first, first + std::min(kUpcomingBytes, ceil_div(op->tiles, threads) * bytes)};
    }

private:
    const InstructionSet& isa_;
    const Args* ops_;
    int64_t count_;
    uint8_t* scratch_;
    std::vector<Thread>& threads_;
    int64_t generation_ = -1, op_ = 0, round_ = -1;
    double started_ = 0;
};

struct Runtime {
    InstructionSet isa;
    std::vector<Thread> threads;
    std::optional<Ops> ops;  // those that were started last
    ThreadPool pool;
};

// Returns the seconds that the pool takes over `tasks` calls of `body`.
template <class Body>
double time_tasks(ThreadPool& pool, int64_t tasks, Body body) {
    struct Loop : Rounds {
        int64_t tasks;
        Body& body;
        Loop(int64_t tasks, Body& body) : tasks(tasks), body(body) {}
        int64_t begin() override { return std::exchange(tasks, -1); }
        void run(int64_t task, int) override { body(task); }
    } loop(tasks, body);
    pool.finish();
    const double start = now();
    pool.start(loop), pool.finish();
    return now() - start;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int llamita_supports(const char* isa) { return find_instruction_set(isa).floats != nullptr; }

int llamita_prefetches_in_order() { return prefetches_in_order(); }

int64_t llamita_find_format(const char* name) { return kFloatPortable.find_format(name); }

#define DESCRIBE_FIELD(type, name) #type " " #name ";"
const char* llamita_fields() { return ARGS(DESCRIBE_FIELD); }

Runtime* llamita_create(const char* isa, int64_t threads) try {
    return new Runtime{find_instruction_set(isa), std::vector<Thread>(threads), {}, ThreadPool(threads)};
} catch (const std::exception&) {
    return nullptr;
}

// Returns when the ops that were started have ended. If they are abandoned, that is after the one under way.
void llamita_finish(Runtime* runtime, bool abandon) {
    if (abandon && runtime->ops) runtime->ops->abandoned = true;
    runtime->pool.finish();
}

void llamita_destroy(Runtime* runtime) {
    llamita_finish(runtime, true);
    delete runtime;
}

int64_t llamita_scratch_bytes(Runtime* runtime, const Args* op) {
    const Scratch size = runtime->isa.kernels(*op).scratch(*op);
    return round_up(size.shared, 64) + runtime->pool.threads() * round_up(size.each, 64);
}

// `seconds`, unless null, receives each op's time.
void llamita_start(Runtime* runtime, const Args* ops, int64_t count, uint8_t* scratch, double* seconds) {
    runtime->pool.finish();
    runtime->ops.emplace(runtime->isa, runtime->threads, ops, count, scratch).seconds = seconds;
    runtime->pool.start(*runtime->ops);
}

void llamita_run(Runtime* runtime, const Args* ops, int64_t count, uint8_t* scratch, double* seconds) {
    llamita_start(runtime, ops, count, scratch, seconds);
    runtime->pool.finish();
}

double llamita_read_bandwidth(Runtime* runtime, const uint8_t* memory, int64_t bytes, bool spread) {
    constexpr int64_t kPiece = 1 << 20;
    const auto read = [&](int64_t task) { runtime->isa.floats->read(memory + task * kPiece, kPiece, spread); };
    return bytes / kPiece * kPiece / time_tasks(runtime->pool, bytes / kPiece, read);
}

double llamita_peak_flops(Runtime* runtime) {
    const int64_t tasks = 256 * runtime->pool.threads();
    const auto multiply = runtime->isa.integers->multiply_in_registers;
    return tasks * multiply() / time_tasks(runtime->pool, tasks, [&](int64_t) { multiply(); });
}
}
#pragma GCC visibility pop
