// The kernels behind each name of an instruction set, if this CPU runs them.
#pragma once

#include <string_view>
#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "args.h"

struct InstructionSet {
    const FloatKernels* floats = nullptr;
    const IntegerKernels* integers = nullptr;

    const Kernels& kernels(const Args& op) const {
        if (op.bits || (op.kind == kAttention && op.kv_bits == 8)) return *integers;
        return *floats;
    }
};

// Linux hands out AMX's registers only to a process that asks.
inline bool acquire_amx() {
#if defined(__x86_64__) && defined(__linux__)
    constexpr unsigned kBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25, kRequestPermission = 0x1023, kTileData = 18;
    unsigned features = 0, unused;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    return (features & kBf16TileInt8) == kBf16TileInt8 && !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
#else
    return false;
#endif
}

// Zen 5's prefetcher streams one page at a time faster than prefetch.h streams eight.
inline bool prefetches_in_order() {
#if defined(__x86_64__)
    constexpr unsigned kZen5 = 0x1a;
    unsigned version = 0, unused;
    __get_cpuid(1, &version, &unused, &unused, &unused);
    return __builtin_cpu_is("amd") && (version >> 8 & 15) + (version >> 20 & 255) >= kZen5;
#else
    return false;
#endif
}

inline InstructionSet find_instruction_set(std::string_view name) {
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
    unsigned features = 0, unused;
    __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);  // not every compiler has a name for AVX-VNNI
    const bool avx2 = HAS("avx2") && HAS("fma"), avx_vnni = avx2 && features & 1 << 4;
    const bool avx512 = avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni");
    const bool avx512_bf16 = avx512 && HAS("avx512vbmi") && HAS("avx512bf16");
    if (name == "amx" && avx512_bf16 && acquire_amx()) return {&kFloatAmx, &kIntegerAmx};
    if (name == "avx512" && avx512_bf16) return {&kFloatAvx512, &kIntegerAvx512};
    if (name == "avx512-vnni" && avx512) return {&kFloatAvx2, &kIntegerAvx512};
    if (name == "avx-vnni" && avx_vnni) return {&kFloatAvx2, &kIntegerAvxVnni};
    if (name == "avx2" && avx2) return {&kFloatAvx2, &kIntegerAvx2};
#elif defined(__ARM_FEATURE_DOTPROD) && defined(__aarch64__)
    if (name == "neon") return {&kFloatPortable, &kIntegerNeon};
#elif defined(__aarch64__) && defined(__linux__)
    if (name == "neon" && getauxval(AT_HWCAP) & HWCAP_ASIMDDP) return {&kFloatPortable, &kIntegerNeon};
#endif
    if (name == "portable") return {&kFloatPortable, &kIntegerPortable};
    return {};
}
