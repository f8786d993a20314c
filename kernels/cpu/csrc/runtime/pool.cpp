#include "pool.h"

#include <sched.h>

#include <chrono>

namespace {

constexpr int kSpins = 256;                              // some microseconds, before it offers its core to others
constexpr auto kAwake = std::chrono::microseconds(500);  // longer than the gap between two steps

INLINE void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

Pool::Pool(int threads) : lanes_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&Pool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
    stopping_ = true;
    for (Lane& lane : lanes_) lane.generation += 1u << 31, lane.generation.notify_all();
    for (auto& worker : workers_) worker.join();
}

void Pool::start(Job& job) {
    job_ = &job;
    running_ = true, joined_ = workers_.empty();
    avoid_shared_core(0);
    advance(0, 0);
}

void Pool::finish() {
    joined_ = true;
    avoid_shared_core(0);
    for (Bytes upcoming;;) {
        const uint32_t seen = lanes_[0].generation.load(std::memory_order_acquire);
        if (!running_.load(std::memory_order_acquire)) return;
        work(0, upcoming);
        wait(0, seen, upcoming, false);
    }
}

void Pool::serve(int thread) {
    for (Bytes upcoming;;) {
        const uint32_t seen = lanes_[thread].generation.load(std::memory_order_acquire);
        if (stopping_) return;
        avoid_shared_core(thread);
        work(thread, upcoming);
        wait(thread, seen, upcoming, true);
    }
}

void Pool::work(int thread, Bytes& upcoming) {
    int64_t done = 0, stage = 0;
    for (int64_t task; claim(thread, stage, task); ++done) job_->run(stage, task, thread);
    if (!done) return;
    upcoming = job_->upcoming(stage, thread);
    if (unfinished_.fetch_sub(done, std::memory_order_acq_rel) == done) advance(thread, stage + 1);
}

void Pool::advance(int thread, int64_t stage) {
    int64_t tasks;
    for (; (tasks = job_->begin(stage)) == 0 || tasks == 1; ++stage)
        if (tasks) job_->run(stage, 0, thread);  // not worth telling the others
    const uint32_t generation = ++generation_;
    if (tasks < 0) running_.store(false, std::memory_order_release);
    else unfinished_.store(tasks, std::memory_order_relaxed);
    // The last lane always gets a task, so this stage cannot end before every lane has its range.
    const int64_t absent = !joined_.load(std::memory_order_relaxed), count = threads() - absent;
    for (int64_t index = -absent; index < count; ++index) {
        Lane& lane = lanes_[index + absent];
        if (tasks > 0 && index >= 0) {
            lane.stage = stage;
            lane.tasks.store(tasks * (index + 1) / count << 32 | tasks * index / count, std::memory_order_release);
        }
        lane.generation.store(generation, std::memory_order_release);
    }
    std::atomic_thread_fence(std::memory_order_seq_cst);  // else a thread that is just going to sleep could be missed
    for (Lane& lane : lanes_) lane.generation.notify_all();
}

bool Pool::claim(int thread, int64_t& stage, int64_t& task) {
    for (int offset = 0, index = thread; offset < threads(); ++offset, index = index + 1 < threads() ? index + 1 : 0) {
        Lane& lane = lanes_[index];
        for (uint64_t range = lane.tasks.load(std::memory_order_relaxed); uint32_t(range) < range >> 32;) {
            const uint64_t rest = offset ? range - (1ull << 32) : range + 1;
            if (!lane.tasks.compare_exchange_weak(range, rest, std::memory_order_acquire)) continue;
            stage = lane.stage, task = offset ? rest >> 32 : uint32_t(range);
            return true;
        }
    }
    return false;
}

void Pool::wait(int thread, uint32_t seen, Bytes& upcoming, bool may_sleep) {
    const auto& generation = lanes_[thread].generation;
    const auto waiting = [&] { return generation.load(std::memory_order_acquire) == seen; };
    for (int spin = 0; spin < kSpins; ++spin) {
        if (!waiting()) return;
        if (upcoming.begin >= upcoming.end) relax();
        for (int line = 0; line < 8 && upcoming.begin < upcoming.end; ++line, upcoming.begin += 64)
            prefetch(upcoming.begin);
    }
    const auto deadline = std::chrono::steady_clock::now() + kAwake;
    while (waiting()) {
        if (may_sleep && std::chrono::steady_clock::now() > deadline) generation.wait(seen);
        else sched_yield();
    }
}

// The scheduler can leave two busy threads on one core for seconds while another core idles. Pinning would fight with
// other processes, so a worker that finds itself sharing steps aside once and is then free to move again.
void Pool::avoid_shared_core([[maybe_unused]] int thread) {
#ifdef __linux__
    const int cpu = sched_getcpu();
    if (lanes_[thread].cpu.load(std::memory_order_relaxed) != cpu) lanes_[thread].cpu = cpu;
    const auto here = [&](const Lane& lane) { return lane.cpu.load(std::memory_order_relaxed) == cpu; };
    if (std::none_of(lanes_.begin(), lanes_.begin() + thread, here)) return;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t unused = allowed;
    for (const Lane& lane : lanes_)
        if (const int taken = lane.cpu; taken >= 0 && taken < CPU_SETSIZE) CPU_CLR(taken, &unused);
    if (CPU_COUNT(&unused) && !sched_setaffinity(0, sizeof unused, &unused))
        sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}
