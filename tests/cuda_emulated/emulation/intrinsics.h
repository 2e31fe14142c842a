// CUDA's own words, for the host's compiler. Add to them when a kernel needs another.
#include <sched.h>
#include <time.h>

#include "block.h"

// Not from <math.h>, which would take longer to compile than the kernels.
#define MATHS(name) \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
MATHS(exp) MATHS(erf) MATHS(sqrt)
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
#define isfinite __builtin_isfinite

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

#define __syncthreads() ((void)block::barrier(__LINE__, false))
#define __syncthreads_and(vote) ((int)block::is_unanimous(block::barrier(__LINE__, vote)))
#define __syncthreads_or(vote) ((int)((uint32_t)block::barrier(__LINE__, vote) != 0))

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_system() { __threadfence(); }
template <class T> T atomicExch(T* word, T value) { return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST); }
template <class T> T atomicAdd(T* word, T value) { return __atomic_fetch_add(word, value, __ATOMIC_SEQ_CST); }

// Only a kernel that waits for another process reads the clock, so it gives up the core here.
inline long long globaltimer() {
    if (++block::polls < 200) sched_yield();
    else usleep(100);
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

#define __expf __builtin_expf
inline float __fdividef(float a, float b) { return a / b; }

template <class To, class From> To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

inline float __uint_as_float(unsigned bits) { return same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return same_bits<unsigned>(value); }

// The PTX instructions of inline assembly, with underscores for their dots.
inline float cvt_f32_f16(unsigned short bits) { return same_bits<_Float16>(bits); }
inline unsigned short cvt_rn_f16_f32(float value) { return same_bits<unsigned short>((_Float16)value); }
