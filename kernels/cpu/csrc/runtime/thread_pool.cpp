#include "thread_pool.h"

#include <sched.h>

#include <chrono>

namespace {

constexpr int kSpins = 256;                              // some microseconds, before it offers its core to others
constexpr int kNeighbours = 3;                           // queues that a thread steals from before it has spun
constexpr auto kAwake = std::chrono::microseconds(500);  // longer than the gap between two steps

INLINE void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) : queues_(threads) {
    try {
        for (int thread = 1; thread < threads; ++thread) workers_.emplace_back(&ThreadPool::serve, this, thread);
    } catch (...) {
        stop();
        throw;
    }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
    stopping_ = true;
    ++alarm_, alarm_.notify_all();
    for (auto& worker : workers_) worker.join();
}

void ThreadPool::start(Rounds& rounds) {
    rounds_ = &rounds;
    joined_ = workers_.empty();
    avoid_shared_core(0);
    advance(0);
}

void ThreadPool::finish() {
    joined_ = true;
    avoid_shared_core(0);
    for (Bytes upcoming; round_.load(std::memory_order_acquire).tasks;) work_and_wait(0, upcoming);
}

void ThreadPool::serve(int thread) {
    Bytes upcoming;
    for (uint64_t turn = 0; !stopping_; ++turn) {
        if (turn % threads() == 0) avoid_shared_core(thread);  // which reads every queue
        work_and_wait(thread, upcoming);
    }
}

// If every idle thread looked at every queue, they would keep taking the queues' cache lines from their owners.
void ThreadPool::work_and_wait(int thread, Bytes& upcoming) {
    const Round round = round_.load(std::memory_order_acquire);
    if (!thread && !round.tasks) return;
    work(round, thread, kNeighbours, upcoming);
    if (spin(round, upcoming)) return;
    work(round, thread, threads(), upcoming);

    const auto deadline = std::chrono::steady_clock::now() + kAwake;
    while (!is_over(round) && !stopping_) {
        if (!thread || std::chrono::steady_clock::now() < deadline) {
            sched_yield();
            continue;
        }
        const uint32_t alarm = alarm_;
        ++sleepers_;
        if (round_.load().generation == round.generation && !stopping_) alarm_.wait(alarm);
        --sleepers_;
    }
}

void ThreadPool::work(Round round, int thread, int victims, Bytes& upcoming) {
    int64_t done = 0;
    for (int offset = 0; offset <= std::min(victims, threads() - 1); ++offset) {
        const int queue = thread + offset - (thread + offset < threads() ? 0 : threads());
        for (int64_t task; claim(round, queue, !offset, task); ++done) rounds_->run(task, thread);
    }
    if (!done) return;
    upcoming = rounds_->upcoming(thread);
    if (unfinished_.fetch_sub(done, std::memory_order_acq_rel) == done) advance(thread);
}

void ThreadPool::advance(int thread) {
    int64_t tasks;
    while ((tasks = rounds_->begin()) == 0 || tasks == 1)
        if (tasks) rounds_->run(0, thread);  // not worth telling the others
    tasks = std::max<int64_t>(tasks, 0);
    unfinished_.store(tasks, std::memory_order_relaxed);
    Round round = round_.load(std::memory_order_relaxed);
    ++round.generation, round.tasks = tasks, round.without_caller = !joined_.load(std::memory_order_relaxed);
    round_.store(round);
    if (sleepers_) ++alarm_, alarm_.notify_all();
}

bool ThreadPool::claim(Round round, int queue, bool front, int64_t& task) {
    const int64_t index = queue - int(round.without_caller), count = threads() - int(round.without_caller);
    if (index < 0) return false;
    const int64_t first = int64_t(round.tasks) * index / count, end = int64_t(round.tasks) * (index + 1) / count;
    for (Taken seen = queues_[queue].taken.load(std::memory_order_acquire);;) {
        Taken next = seen;
        if (seen.generation != round.generation) {
            if (is_over(round)) return false;
            next = {round.generation, 0, 0};
        }
        if (first + int64_t(next.front + next.back) >= end) return false;
        task = front ? first + next.front++ : end - ++next.back;
        if (queues_[queue].taken.compare_exchange_weak(seen, next, std::memory_order_acq_rel)) return true;
    }
}

// Returns whether the round is over.
bool ThreadPool::spin(Round round, Bytes& upcoming) {
    for (int turn = 0; turn < kSpins; ++turn) {
        if (is_over(round)) return true;
        if (upcoming.begin >= upcoming.end) relax();
        for (int line = 0; line < 8 && upcoming.begin < upcoming.end; ++line, upcoming.begin += 64)
            prefetch(upcoming.begin);
    }
    return false;
}

// The scheduler can leave two busy threads on one core for seconds while another core idles. Pinning would fight with
// other processes, so a worker that finds itself sharing steps aside once and is then free to move again.
void ThreadPool::avoid_shared_core([[maybe_unused]] int thread) {
#ifdef __linux__
    const int cpu = sched_getcpu();
    if (queues_[thread].cpu.load(std::memory_order_relaxed) != cpu) queues_[thread].cpu = cpu;
    const auto here = [&](const Queue& queue) { return queue.cpu.load(std::memory_order_relaxed) == cpu; };
    if (std::none_of(queues_.begin(), queues_.begin() + thread, here)) return;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    cpu_set_t unused = allowed;
    for (const Queue& queue : queues_)
        if (const int taken = queue.cpu; taken >= 0 && taken < CPU_SETSIZE) CPU_CLR(taken, &unused);
    if (CPU_COUNT(&unused) && !sched_setaffinity(0, sizeof unused, &unused))
        sched_setaffinity(0, sizeof allowed, &allowed);
#endif
}
