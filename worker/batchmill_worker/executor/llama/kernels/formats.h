// Reading ggml's number formats as floats.
#pragma once

#include <ggml.h>

#include "simd.h"

namespace batchmill {

BATCHMILL_INLINE Bits load_u16(const char* from) {
#if BATCHMILL_AVX512
    return (Bits)_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(from));
#elif BATCHMILL_AVX2
    return (Bits)_mm256_cvtepu16_epi32(load<__m128i>(from));
#else
    typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector(load<Shorts>(from), Bits);
#endif
}

BATCHMILL_INLINE Vec load_i8(const char* from) {
#if BATCHMILL_AVX512
    const Ints ints = (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#elif BATCHMILL_AVX2
    const Ints ints = (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)));
#else
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
    const Ints ints = __builtin_convertvector(load<Bytes>(from), Ints);
#endif
    return __builtin_convertvector(ints, Vec);
}

BATCHMILL_INLINE Vec load_f16(const char* from) {
#if BATCHMILL_AVX512
    return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from));
#elif BATCHMILL_AVX2
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    const Bits half = load_u16(from), magnitude = half & 0x7fff;
    const Bits finite = (Bits)((Vec)(magnitude << 13) * 0x1p112f);
    return (Vec)((magnitude >= 0x7c00 ? finite | 0x7f800000 : finite) | (half >> 15 << 31));
#endif
}

// One f16 number, in every lane.
BATCHMILL_INLINE Vec splat_f16(const char* from) {
    typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
    const Shorts copies = load<uint16_t>(from) + Shorts{};
    return load_f16(reinterpret_cast<const char*>(&copies));
}

// Each format reads kRun numbers at a time, which take kBytes.
struct F16 {
    static constexpr long kRun = kLanes, kBytes = 2 * kLanes;
    static BATCHMILL_INLINE void read(const char* from, Vec* to) { *to = load_f16(from); }
};

struct BF16 {
    static constexpr long kRun = kLanes, kBytes = 2 * kLanes;
    static BATCHMILL_INLINE void read(const char* from, Vec* to) { *to = (Vec)(load_u16(from) << 16); }
};

// An f16 scale, then 32 signed bytes.
struct Q8_0 {
    static constexpr long kRun = 32, kBytes = 34;
    static BATCHMILL_INLINE void read(const char* from, Vec* to) {
        const Vec scale = splat_f16(from);
        BATCHMILL_UNROLL
        for (long i = 0; i < kRun / kLanes; i++) to[i] = scale * load_i8(from + 2 + i * kLanes);
    }
};

template <class Format>
BATCHMILL_INLINE void read_as(const char* from, float* to, long count) {
    auto read_run = [](const char* run, float* floats) {
        Vec vectors[Format::kRun / kLanes];
        Format::read(run, vectors);
        BATCHMILL_UNROLL
        for (long i = 0; i < Format::kRun / kLanes; i++) store(floats + i * kLanes, vectors[i]);
    };
#pragma GCC unroll 4
    for (; count >= Format::kRun; count -= Format::kRun) {
        read_run(from, to);
        from += Format::kBytes, to += Format::kRun;
    }
    if (count) {
        char padded[Format::kBytes] = {};
        std::memcpy(padded, from, count * Format::kBytes / Format::kRun);
        read_run(padded, to);
    }
}

inline bool is_readable(ggml_type type) { return ggml_get_type_traits(type)->to_float; }

// Writes `count` floats, and then zeros up to a whole vector.
BATCHMILL_INLINE void read_floats(ggml_type type, const char* from, float* to, long count) {
    switch (type) {
        case GGML_TYPE_F16: return read_as<F16>(from, to, count);
        case GGML_TYPE_BF16: return read_as<BF16>(from, to, count);
        case GGML_TYPE_Q8_0: return read_as<Q8_0>(from, to, count);
        // The other formats' blocks are whole vectors.
        default: return ggml_get_type_traits(type)->to_float(from, to, count);
    }
}

}  // namespace batchmill
