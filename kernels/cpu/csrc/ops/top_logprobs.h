// The logprobs of a row's chosen token and of its likeliest. A task is one row.
#pragma once

#include "process_logits.h"
#include "sample.h"

namespace logprobs {

// Keeps the likeliest so far in order, so nearly every slice is passed over.
inline int list_top(const sample::Row& row, int wanted, int32_t* top) {
    int listed = 0;
    const auto enters = [&](float logit) { return listed < wanted || logit > row.logits[top[wanted - 1]]; };
    for (int64_t start = 0; wanted && start < row.vocab; start += sample::kSlice) {
        if (!enters(row.maxima[start / sample::kSlice])) continue;
        for (int64_t token = start; token < std::min(start + sample::kSlice, row.vocab); ++token) {
            if (!enters(row.logits[token])) continue;
            int place = listed < wanted ? listed++ : wanted - 1;
            for (; place && row.logits[top[place - 1]] < row.logits[token]; --place) top[place] = top[place - 1];
            top[place] = token;
        }
    }
    return listed;
}

inline void run(const Args& op, int64_t index, Worker& worker) {
    const process::Settings settings = process::settings_of(op, index);
    sample::Row row = {op.x + index * op.x_stride, op.inputs, worker.floats()};
    if (!settings.scored || op.index[index] < 0 || row.scan() < 0) return;
    row.inverse_t = kLog2E;
    const float log_total = std::log(row.mass(0));
    const auto logprob = [&](int64_t token) { return row.logits[token] - row.max_logit - log_total; };

    float* out = op.out + index * op.outputs;
    int32_t* top = reinterpret_cast<int32_t*>(row.maxima + ceil_div(row.vocab, sample::kSlice));
    out[0] = logprob(settings.target < 0 ? op.index[index] : int64_t(settings.target));
    for (int i = 0, listed = list_top(row, settings.top_logprobs, top); i < listed; ++i)
        out[1 + 2 * i] = top[i], out[2 + 2 * i] = logprob(top[i]);
}

}  // namespace logprobs
