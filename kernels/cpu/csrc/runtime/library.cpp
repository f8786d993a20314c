// The C interface that library.py calls.
#include <chrono>
#include <string_view>

#include "pool.h"

namespace {

constexpr int64_t kUpcomingBytes = 128 << 10;

struct alignas(64) Thread {
    int64_t stage = -1;
    Worker worker;
};

struct Runtime {
    const Kernels& kernels;
    Pool pool;
    std::vector<Thread> threads;
};

double now() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

const Kernels* find_kernels(std::string_view isa) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    const bool avx2 = HAS("avx2") && HAS("fma");
    if (isa == "avx2" && avx2) return &kAvx2;
    if (isa == "avx512" && avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vbmi") &&
        HAS("avx512bf16"))
        return &kAvx512;
#endif
    return isa == "portable" ? &kPortable : nullptr;
}

// A list of ops, one a stage. Scratch is the op's shared part, then each thread's own.
class Ops : public Job {
public:
    Ops(Runtime& runtime, const Args* ops, int64_t count, uint8_t* scratch, double* seconds)
        : kernels_(runtime.kernels), ops_(ops), count_(count), scratch_(scratch), seconds_(seconds),
          threads_(runtime.threads) {
        for (Thread& thread : threads_) thread.stage = -1;
    }

    int64_t begin(int64_t stage) override {
        if (seconds_) {
            const double time = now();
            if (stage) seconds_[stage - 1] = time - std::exchange(started_, time);
            else started_ = time;
        }
        return stage < count_ ? kernels_.begin(ops_[stage], scratch_) : -1;
    }

    void run(int64_t stage, int64_t task, int thread) override {
        Thread& self = threads_[thread];
        if (std::exchange(self.stage, stage) != stage) {
            const Scratch size = kernels_.scratch(ops_[stage]);
            self.worker = {scratch_ + round_up(size.shared, 64) + thread * round_up(size.each, 64), scratch_};
        }
        kernels_.run(ops_[stage], task, self.worker);
    }

    // The start of this thread's share of the next weights.
    Bytes upcoming(int64_t stage, int thread) override {
        const Args* op = std::find_if(ops_ + stage + 1, ops_ + count_, [](auto& op) { return op.kind == kLinear; });
        if (op == ops_ + count_) return {};
        const int64_t threads = threads_.size(), bytes = tile_bytes(*op);
        const uint8_t* first = op->weight + op->tiles * thread / threads * bytes;
        return {first, first + std::min(kUpcomingBytes, op->tiles / threads * bytes)};
    }

private:
    const Kernels& kernels_;
    const Args* ops_;
    int64_t count_;
    uint8_t* scratch_;
    double *seconds_, started_ = 0;
    std::vector<Thread>& threads_;
};

// Returns the seconds that the pool takes over `tasks` calls of `body`.
template <class Body>
double time_tasks(Pool& pool, int64_t tasks, Body body) {
    struct Loop : Job {
        int64_t tasks;
        Body& body;
        Loop(int64_t tasks, Body& body) : tasks(tasks), body(body) {}
        int64_t begin(int64_t stage) override { return stage ? -1 : tasks; }
        void run(int64_t, int64_t task, int) override { body(task); }
    } loop(tasks, body);
    const double start = now();
    pool.run(loop);
    return now() - start;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

int llamita_supports(const char* isa) { return find_kernels(isa) != nullptr; }

Runtime* llamita_create(const char* isa, int64_t threads) try {
    return new Runtime{*find_kernels(isa), Pool(threads), std::vector<Thread>(threads)};
} catch (const std::exception&) {
    return nullptr;
}

void llamita_destroy(Runtime* runtime) { delete runtime; }

int64_t llamita_scratch_bytes(Runtime* runtime, const Args* op) {
    const Scratch size = runtime->kernels.scratch(*op);
    return round_up(size.shared, 64) + runtime->pool.threads() * round_up(size.each, 64);
}

// `seconds`, unless null, receives each op's time.
void llamita_run(Runtime* runtime, const Args* ops, int64_t count, uint8_t* scratch, double* seconds) {
    Ops job(*runtime, ops, count, scratch, seconds);
    runtime->pool.run(job);
}

double llamita_read_bandwidth(Runtime* runtime, const uint8_t* memory, int64_t bytes) {
    constexpr int64_t kPiece = 1 << 20;
    const auto read = [&](int64_t task) { runtime->kernels.read(memory + task * kPiece, kPiece); };
    return bytes / kPiece * kPiece / time_tasks(runtime->pool, bytes / kPiece, read);
}

double llamita_peak_flops(Runtime* runtime) {
    const int64_t tasks = 256 * runtime->pool.threads();
    const double flops = runtime->kernels.burn();
    return tasks * flops / time_tasks(runtime->pool, tasks, [&](int64_t) { runtime->kernels.burn(); });
}
}
#pragma GCC visibility pop
