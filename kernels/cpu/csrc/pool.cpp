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
    ++generation_;
    generation_.notify_all();
    for (auto& worker : workers_) worker.join();
}

void Pool::run(Job& job) {
    job_ = &job;
    stage_ = -1;
    running_ = true;
    avoid_shared_core(0);
    advance(0);
    for (Bytes upcoming;;) {
        const uint32_t seen = generation_.load(std::memory_order_acquire);
        if (!running_.load(std::memory_order_acquire)) return;
        work(0, upcoming);
        wait(seen, upcoming, false);
    }
}

void Pool::serve(int thread) {
    for (Bytes upcoming;;) {
        const uint32_t seen = generation_.load(std::memory_order_acquire);
        if (stopping_) return;
        avoid_shared_core(thread);
        work(thread, upcoming);
        wait(seen, upcoming, true);
    }
}

void Pool::work(int thread, Bytes& upcoming) {
    int64_t done = 0;
    for (int64_t task; (task = claim(thread)) >= 0; ++done) job_->run(stage_, task, thread);
    if (!done) return;
    upcoming = job_->upcoming(stage_, thread);
    if (unfinished_.fetch_sub(done, std::memory_order_acq_rel) == done) advance(thread);
}

void Pool::advance(int thread) {
    int64_t tasks;
    while ((tasks = job_->begin(++stage_)) == 0 || tasks == 1)
        if (tasks) job_->run(stage_, 0, thread);  // not worth telling the others
    if (tasks < 0) {
        running_.store(false, std::memory_order_release);
    } else {
        unfinished_.store(tasks, std::memory_order_relaxed);
        for (uint64_t lane = 0, lanes = threads(); lane < lanes; ++lane)
            lanes_[lane].tasks.store(tasks * (lane + 1) / lanes << 32 | tasks * lane / lanes,
                                     std::memory_order_release);
    }
    ++generation_;
    generation_.notify_all();
}

int64_t Pool::claim(int thread) {
    for (int offset = 0, lane = thread; offset < threads(); ++offset, lane = lane + 1 < threads() ? lane + 1 : 0) {
        auto& tasks = lanes_[lane].tasks;
        for (uint64_t range = tasks.load(std::memory_order_relaxed); uint32_t(range) < range >> 32;) {
            const uint64_t rest = offset ? range - (1ull << 32) : range + 1;
            if (tasks.compare_exchange_weak(range, rest, std::memory_order_acquire))
                return offset ? rest >> 32 : uint32_t(range);
        }
    }
    return -1;
}

void Pool::wait(uint32_t seen, Bytes& upcoming, bool may_sleep) {
    const auto waiting = [&] { return generation_.load(std::memory_order_acquire) == seen; };
    for (int spin = 0; spin < kSpins; ++spin) {
        if (!waiting()) return;
        if (upcoming.begin >= upcoming.end) relax();
        for (int line = 0; line < 8 && upcoming.begin < upcoming.end; ++line, upcoming.begin += 64)
            prefetch(upcoming.begin);
    }
    const auto deadline = std::chrono::steady_clock::now() + kAwake;
    while (waiting()) {
        if (may_sleep && std::chrono::steady_clock::now() > deadline) generation_.wait(seen);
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
