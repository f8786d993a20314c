#include "pool.h"

#include <sched.h>

#include <chrono>

namespace {

constexpr int kSpins = 256;                              // some microseconds, before it offers its core to others
constexpr int kNeighbours = 3;                           // lanes that a thread steals from before it has spun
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
    ++alarm_, alarm_.notify_all();
    for (auto& worker : workers_) worker.join();
}

void Pool::start(Job& job) {
    job_ = &job;
    joined_ = workers_.empty();
    avoid_shared_core(0);
    advance(0);
}

void Pool::finish() {
    joined_ = true;
    avoid_shared_core(0);
    for (Bytes upcoming; stage_.load(std::memory_order_acquire).tasks;) work_and_wait(0, upcoming);
}

void Pool::serve(int thread) {
    Bytes upcoming;
    for (uint64_t turn = 0; !stopping_; ++turn) {
        if (turn % threads() == 0) avoid_shared_core(thread);  // which reads every lane
        work_and_wait(thread, upcoming);
    }
}

// If every idle thread looked at every lane, they would keep taking the lanes' cache lines from their owners.
void Pool::work_and_wait(int thread, Bytes& upcoming) {
    const Stage stage = stage_.load(std::memory_order_acquire);
    if (!thread && !stage.tasks) return;
    work(stage, thread, kNeighbours, upcoming);
    if (spin(stage, upcoming)) return;
    work(stage, thread, threads(), upcoming);

    const auto deadline = std::chrono::steady_clock::now() + kAwake;
    while (!is_over(stage) && !stopping_) {
        if (!thread || std::chrono::steady_clock::now() < deadline) {
            sched_yield();
            continue;
        }
        const uint32_t alarm = alarm_;
        ++sleepers_;
        if (stage_.load().generation == stage.generation && !stopping_) alarm_.wait(alarm);
        --sleepers_;
    }
}

void Pool::work(Stage stage, int thread, int victims, Bytes& upcoming) {
    int64_t done = 0;
    for (int offset = 0; offset <= std::min(victims, threads() - 1); ++offset) {
        const int lane = thread + offset - (thread + offset < threads() ? 0 : threads());
        for (int64_t task; claim(stage, lane, !offset, task); ++done) job_->run(task, thread);
    }
    if (!done) return;
    upcoming = job_->upcoming(thread);
    if (unfinished_.fetch_sub(done, std::memory_order_acq_rel) == done) advance(thread);
}

void Pool::advance(int thread) {
    int64_t tasks;
    while ((tasks = job_->begin()) == 0 || tasks == 1)
        if (tasks) job_->run(0, thread);  // not worth telling the others
    tasks = std::max<int64_t>(tasks, 0);
    unfinished_.store(tasks, std::memory_order_relaxed);
    Stage stage = stage_.load(std::memory_order_relaxed);
    ++stage.generation, stage.tasks = tasks, stage.without_caller = !joined_.load(std::memory_order_relaxed);
    stage_.store(stage);
    if (sleepers_) ++alarm_, alarm_.notify_all();
}

bool Pool::claim(Stage stage, int lane, bool front, int64_t& task) {
    const int64_t index = lane - int(stage.without_caller), count = threads() - int(stage.without_caller);
    if (index < 0) return false;
    const int64_t first = int64_t(stage.tasks) * index / count, end = int64_t(stage.tasks) * (index + 1) / count;
    for (Taken seen = lanes_[lane].taken.load(std::memory_order_acquire);;) {
        Taken next = seen;
        if (seen.generation != stage.generation) {
            if (is_over(stage)) return false;
            next = {stage.generation, 0, 0};
        }
        if (first + int64_t(next.front + next.back) >= end) return false;
        task = front ? first + next.front++ : end - ++next.back;
        if (lanes_[lane].taken.compare_exchange_weak(seen, next, std::memory_order_acq_rel)) return true;
    }
}

// Returns whether the stage is over.
bool Pool::spin(Stage stage, Bytes& upcoming) {
    for (int turn = 0; turn < kSpins; ++turn) {
        if (is_over(stage)) return true;
        if (upcoming.begin >= upcoming.end) relax();
        for (int line = 0; line < 8 && upcoming.begin < upcoming.end; ++line, upcoming.begin += 64)
            prefetch(upcoming.begin);
    }
    return false;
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
