// Threads that walk a list of stages together.
//
// There is no barrier of threads, only a count of unfinished tasks, so a thread that is asleep or descheduled between
// tasks holds nobody up. Each thread works forward through its own run of tasks, which is contiguous memory, and then
// takes from the back of the others'. Whoever finishes a stage starts the next, by writing one word.
#pragma once

#include <thread>
#include <vector>

#include "args.h"

struct Bytes {
    const uint8_t *begin = nullptr, *end = nullptr;
};

class Job {
public:
    virtual int64_t begin() = 0;  // the next stage. Returns the number of its tasks, or -1 after the last
    virtual void run(int64_t task, int thread) = 0;
    virtual Bytes upcoming(int /*thread*/) { return {}; }  // worth fetching while it waits
};

class Pool {
public:
    explicit Pool(int threads);
    ~Pool();
    int threads() const { return int(lanes_.size()); }
    void start(Job& job);  // the other threads begin on it, while the caller is free
    void finish();         // the caller joins them as thread 0, until the job is done

private:
    // Both are single words, since each cache line that changes cores costs a round trip.
    struct Stage {
        uint64_t generation : 24, tasks : 39, without_caller : 1;
    };
    struct Taken {  // of a lane's tasks. In a later generation, nothing is taken yet
        uint64_t generation : 24, front : 20, back : 20;
    };

    struct alignas(64) Lane {
        std::atomic<Taken> taken{};
        alignas(64) std::atomic<int> cpu{-1};  // where its thread was last seen
    };

    void serve(int thread);
    void work_and_wait(int thread, Bytes& upcoming);
    void work(Stage stage, int thread, int victims, Bytes& upcoming);
    void advance(int thread);
    bool claim(Stage stage, int lane, bool front, int64_t& task);
    bool spin(Stage stage, Bytes& upcoming);
    void avoid_shared_core(int thread);
    void stop();
    bool is_over(Stage stage) const { return stage_.load(std::memory_order_acquire).generation != stage.generation; }

    std::vector<Lane> lanes_;
    std::vector<std::thread> workers_;
    Job* job_ = nullptr;  // read only by a thread that holds an unfinished task
    alignas(64) std::atomic<Stage> stage_{};  // with no tasks between jobs
    std::atomic<bool> joined_{false}, stopping_{false};
    alignas(64) std::atomic<uint32_t> alarm_{0};  // what sleepers wait on
    std::atomic<int> sleepers_{0};
    alignas(64) std::atomic<int64_t> unfinished_{0};
};
