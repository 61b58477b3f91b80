// As much of CUDA C++ as it takes to compile ddpl's kernels for the host.

#include <math.h>

#include <utility>

#include "kernel_table.hpp"
#include "numbers.hpp"

#define __global__
#define __device__ inline
// Blocks run one after another.
#define __shared__ static

inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

template <class T>
constexpr unsigned target_alignment = 0;
template <class T>
constexpr unsigned target_alignment<T *> = alignof(T);

template <auto kernel>
struct Described;

template <class... Argument, void (*kernel)(Argument...)>
struct Described<kernel> {
    static constexpr Parameter parameters[] = {{sizeof(Argument), alignof(Argument), target_alignment<Argument>}...};

    static void call(void *const *arguments) {
        [&]<size_t... index>(std::index_sequence<index...>) {
            kernel(*static_cast<Argument *>(arguments[index])...);
        }(std::index_sequence_for<Argument...>());
    }

    static constexpr CUfunc_st as(const char *name) { return {name, sizeof...(Argument), parameters, call}; }
};

#define EXPORT_KERNEL(name) \
    extern "C" __attribute__((visibility("default"))) const CUfunc_st standin_##name = Described<name>::as(#name);
