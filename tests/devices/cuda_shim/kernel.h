// What NVRTC gives a kernel without being asked, for a compiler of the CPU. It includes nothing, so
// that each kernel compiles quickly.

#define __global__
#define __device__
#define __launch_bounds__(threads)
// One group runs at a time, and the driver spoils this section before each.
#define __shared__ static __attribute__((section("shared_memory")))
#define __syncthreads() shim_pause(__LINE__)

extern "C" {
extern struct { unsigned x; } threadIdx, blockIdx;
void shim_pause(int barrier);  // at 0, it only lets other threads go first
#define BOTH(name, ...) \
  float name##f(__VA_ARGS__(float)); \
  double name(__VA_ARGS__(double));
#define ONE(T) T
#define TWO(T) T, T
#define THREE(T) T, T, T
BOTH(sqrt, ONE) BOTH(floor, ONE) BOTH(ceil, ONE) BOTH(trunc, ONE) BOTH(rint, ONE) BOTH(fabs, ONE)
BOTH(copysign, TWO) BOTH(fmod, TWO) BOTH(fma, THREE)
}

#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))

// They saturate, which the CPU's conversions do not.
#define TRUNCATE(name, T, low, high) \
  static inline T __double2##name##_rz(double x) { \
    return x != x ? (T)(1ull << 63) : x <= (double)low ? low : x >= (double)high ? high : (T)x; \
  } \
  static inline T __float2##name##_rz(float x) { return __double2##name##_rz(x); }
TRUNCATE(int, int, ~__INT_MAX__, __INT_MAX__)
TRUNCATE(uint, unsigned, 0u, ~0u)
TRUNCATE(ll, long long, ~__LONG_LONG_MAX__, __LONG_LONG_MAX__)
TRUNCATE(ull, unsigned long long, 0ull, ~0ull)

template <class T> static T atomicCAS(T* at, T old, T next) {
  shim_pause(0);
  T found = *at;
  if (found == old) *at = next;
  return found;
}
template <class T> static void atomicAdd(T* at, T x) { *at += x; }
// As PTX's atom.add.f32 does.
static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
static inline void atomicAdd(float* at, float x) { *at = flushed(flushed(*at) + flushed(x)); }

// It follows the kernel's source.
#define EXPORTS \
  __shared__ char never_empty __attribute__((used)); \
  extern "C" { \
  extern char __start_shared_memory[], __stop_shared_memory[]; \
  struct { void (*run)(void*); unsigned long bytes; char *shared, *shared_end; } typedef Exports; \
  Exports exports = {[](void* a) { kernel(*(Arguments*)a); }, sizeof(Arguments), \
                     __start_shared_memory, __stop_shared_memory}; \
  }
