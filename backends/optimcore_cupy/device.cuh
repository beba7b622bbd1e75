// What the table-driven kernels share. THREADS and LANES are defined before this text.

#define EACH_LANE _Pragma("unroll") for (int k = 0; k < LANES; k++)

// Neighbouring elements, which one thread moves with one wide instruction.
template <class T> struct alignas(sizeof(T) * LANES < 16 ? sizeof(T) * LANES : 16) Pack {
  T lane[LANES];
};

// A bound array. The step's upload begins with two words for each: its address (0 if it is absent),
// and where its layout is (0 if it is contiguous). A layout is a count of axes, and then a length
// and a stride in elements for each, from the last axis to the first.
template <class T> struct Stream {
  Word address;
  T* data;
  const Word* layout;

  // Told that the memory is global, the compiler need not emit generic loads and stores.
  __device__ Stream(const Word* step, Word buffer)
      : address(step[2 * buffer]),
        data((T*)__cvta_global_to_generic(address)),
        layout(step[2 * buffer + 1] ? step + step[2 * buffer + 1] : 0) {}

  __device__ bool is_wide() const { return address && !layout && address % alignof(Pack<T>) == 0; }

  __device__ Word offset(Word index) const {
    if (!layout) return index;
    Word total = 0;
    // Unrolled, the 64-bit divisions of this loop would be most of the compile time.
#pragma unroll 1
    for (Word axis = 1; axis < layout[0]; axis++) {
      Word length = layout[2 * axis - 1], rest = index / length;
      total += (index - rest * length) * layout[2 * axis];
      index = rest;
    }
    return total + index * layout[2 * layout[0]];
  }

  __device__ T at(Word index) const { return address ? data[offset(index)] : T(0); }

  __device__ Pack<T>& wide(Word index) const { return *(Pack<T>*)(data + index); }

  __device__ Pack<T> read(Word index, int count) const {
    if (count == LANES && is_wide()) return wide(index);
    Pack<T> pack;
    EACH_LANE pack.lane[k] = k < count ? at(index + k) : T(0);
    return pack;
  }

  __device__ void write(Word index, int count, const Pack<T>& pack) const {
    if (count == LANES && is_wide()) {
      wide(index) = pack;
      return;
    }
    EACH_LANE if (k < count) data[offset(index + k)] = pack.lane[k];
  }
};

enum Reduction { SUM, MAX, MIN };

__device__ inline double neutral(int reduction) {
  double infinity = __longlong_as_double(0x7ff0000000000000LL);
  return reduction == SUM ? 0.0 : reduction == MAX ? -infinity : infinity;
}

__device__ inline double combine(int reduction, double a, double b) {
  return reduction == SUM ? a + b : reduction == MAX ? larger(a, b) : smaller(a, b);
}
