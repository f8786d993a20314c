// Threads that walk a list of stages together.
//
// There is no barrier of threads, only a count of unfinished tasks, so a thread that is asleep or descheduled between
// tasks holds nobody up. Each thread works forward through its own run of tasks, which is contiguous memory, and then
// takes from the back of the others'. Whoever finishes a stage starts the next.
#pragma once

#include <thread>
#include <vector>

#include "args.h"

struct Bytes {
    const uint8_t *begin = nullptr, *end = nullptr;
};

class Job {
public:
    virtual int64_t begin(int64_t stage) = 0;  // returns the number of tasks, or -1 after the last stage
    virtual void run(int64_t stage, int64_t task, int thread) = 0;
    virtual Bytes upcoming(int64_t /*stage*/, int /*thread*/) { return {}; }  // worth fetching while it waits
};

class Pool {
public:
    explicit Pool(int threads);
    ~Pool();
    int threads() const { return int(lanes_.size()); }
    void start(Job& job);  // the other threads begin on it, while the caller is free
    void finish();         // the caller joins them as thread 0, until the job is done
    void run(Job& job) { start(job), finish(); }

private:
    // All that a waiting thread must learn is in one cache line, since each line that changes cores costs a round trip.
    struct alignas(64) Lane {
        std::atomic<uint64_t> tasks{0};       // the unclaimed range: its end in the high half, its start in the low
        std::atomic<uint32_t> generation{0};  // changes when there are new tasks, and when the job ends
        int64_t stage = 0;
        alignas(64) std::atomic<int> cpu{-1};  // where its thread was last seen
    };

    void serve(int thread);
    void work(int thread, Bytes& upcoming);
    void advance(int thread, int64_t stage);
    bool claim(int thread, int64_t& stage, int64_t& task);
    void wait(int thread, uint32_t seen, Bytes& upcoming, bool may_sleep);
    void avoid_shared_core(int thread);
    void stop();

    std::vector<Lane> lanes_;
    std::vector<std::thread> workers_;
    Job* job_ = nullptr;  // read, like a lane's stage, only by a thread that holds an unfinished task
    std::atomic<bool> running_{false}, joined_{false}, stopping_{false};
    alignas(64) std::atomic<int64_t> unfinished_{0};
    uint32_t generation_ = 0;  // belongs to whoever is starting a stage
};
