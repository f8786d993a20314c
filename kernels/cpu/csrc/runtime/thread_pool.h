// Threads that work through rounds of tasks together.
//
// There is no barrier of threads, only a count of unfinished tasks, so a thread that is asleep or descheduled between
// tasks holds nobody up. Each thread works forward through its own run of tasks, which is contiguous memory, and then
// takes from the back of the others'. Whoever finishes a round starts the next, by writing one word.
#pragma once

#include <thread>
#include <vector>

#include "args.h"

struct Bytes {
    const uint8_t *begin = nullptr, *end = nullptr;
};

class Rounds {
public:
    virtual int64_t begin() = 0;  // the next round. Returns the number of its tasks, or -1 after the last
    virtual void run(int64_t task, int thread) = 0;
    virtual Bytes upcoming(int /*thread*/) { return {}; }  // worth fetching while it waits
};

class ThreadPool {
public:
    explicit ThreadPool(int threads);
    ~ThreadPool();
    int threads() const { return int(queues_.size()); }
    void start(Rounds& rounds);  // the other threads begin on it, while the caller is free
    void finish();         // the caller joins them as thread 0, until the last round ends

private:
    // Both are single words, since each cache line that changes cores costs a round trip.
    struct Round {
        uint64_t generation : 24, tasks : 39, without_caller : 1;
    };
    struct Taken {  // of a queue's tasks. In a later generation, nothing is taken yet
        uint64_t generation : 24, front : 20, back : 20;
    };

    struct alignas(64) Queue {
        std::atomic<Taken> taken{};
        alignas(64) std::atomic<int> cpu{-1};  // where its thread was last seen
    };

    void serve(int thread);
    void work_and_wait(int thread, Bytes& upcoming);
    void work(Round round, int thread, int victims, Bytes& upcoming);
    void advance(int thread);
    bool claim(Round round, int queue, bool front, int64_t& task);
    bool spin(Round round, Bytes& upcoming);
    void avoid_shared_core(int thread);
    void stop();
    bool is_over(Round round) const { return round_.load(std::memory_order_acquire).generation != round.generation; }

    std::vector<Queue> queues_;
    std::vector<std::thread> workers_;
    Rounds* rounds_ = nullptr;  // read only by a thread that holds an unfinished task
    alignas(64) std::atomic<Round> round_{};  // with no tasks while idle
    std::atomic<bool> joined_{false}, stopping_{false};
    alignas(64) std::atomic<uint32_t> alarm_{0};  // what sleepers wait on
    std::atomic<int> sleepers_{0};
    alignas(64) std::atomic<int64_t> unfinished_{0};
};
