// Checks of the caller's tensor descriptors. Each `name` is a phrase for
// messages, such as "input 'q'".
#include "lib/Runtime/Descriptors.h"

#include "lib/Runtime/Call.h"
#include "lib/Runtime/System.h"

using namespace attn::runtime;

namespace {

struct DtypeInfo {
  char name[9];
  uint8_t bytes;
};

/// Indexed by attn_dtype.
constexpr DtypeInfo kDtypes[] = {
    {"", 0},     {"f32", 4},      {"f16", 2},   {"bf16", 2}, {"f64", 8},
    {"bool", 1}, {"i8", 1},       {"i16", 2},   {"i32", 4},  {"i64", 8},
    {"u8", 1},   {"f8E4M3FN", 1}, {"f8E5M2", 1}};

/// A shape as text, such as "[?, 64]".
class ShapeText {
public:
  [[gnu::cold, gnu::noinline]] ShapeText(const int64_t *sizes, int32_t rank) {
    char *end = text;
    *end++ = '[';
    for (int32_t axis = 0; axis < rank; ++axis) {
      const char *separator = axis ? ", " : "";
      end += sizes[axis] == kAnySize
                 ? snprintf(end, kItemBytes, "%s?", separator)
                 : snprintf(end, kItemBytes, "%s%ld", separator, sizes[axis]);
    }
    *end++ = ']';
    *end = '\0';
  }

  const char *get() const { return text; }

private:
  static constexpr size_t kItemBytes = sizeof(", -9223372036854775808");
  char text[ATTN_MAX_RANK * kItemBytes + sizeof("[]")];
};

} // namespace

static void checkSizes(Call &call, const char *name, const int64_t *sizes,
                       int32_t rank) {
  for (int32_t axis = 0; axis < rank; ++axis)
    if (sizes[axis] < 0 || sizes[axis] > ATTN_MAX_SIZE)
      fail(call, ATTN_INVALID_ARGUMENT,
           "%s has size %ld in dimension %d; sizes run from 0 to %d", name,
           sizes[axis], axis, ATTN_MAX_SIZE);
}

static bool hasShape(const attn_tensor &tensor, const int64_t *sizes,
                     int32_t rank) {
  if (tensor.rank != rank)
    return false;
  for (int32_t axis = 0; axis < rank; ++axis)
    if (sizes[axis] != kAnySize && sizes[axis] != tensor.sizes[axis])
      return false;
  return true;
}

int64_t attn::runtime::getElementBytes(const attn_tensor &tensor) {
  return kDtypes[tensor.dtype].bytes;
}

bool attn::runtime::isEmpty(const attn_tensor &tensor) {
  for (int32_t axis = 0; axis < tensor.rank; ++axis)
    if (tensor.sizes[axis] == 0)
      return true;
  return false;
}

/// Checks everything but the data pointer and the strides.
extern "C" [[gnu::noinline]] void
attn_rt_check_type(Call &call, const attn_tensor *tensor, const char *name,
                   int32_t dtype, int32_t rank, const int64_t *sizes) {
  if (!tensor)
    return fail(call, ATTN_INVALID_ARGUMENT, "%s is null", name);
  bool isByte = tensor->dtype == ATTN_I8 || tensor->dtype == ATTN_U8;
  dtype =
      (dtype & kEitherSign) && isByte ? tensor->dtype : dtype & ~kEitherSign;
  if (tensor->dtype < ATTN_F32 || tensor->dtype > ATTN_F8E5M2)
    return fail(call, ATTN_INVALID_ARGUMENT,
                "%s has the unknown dtype %d; expected %s", name, tensor->dtype,
                kDtypes[dtype].name);
  if (tensor->dtype != dtype)
    return fail(call, ATTN_INVALID_ARGUMENT, "%s has dtype %s; expected %s",
                name, kDtypes[tensor->dtype].name, kDtypes[dtype].name);
  if (tensor->rank < 0 || tensor->rank > ATTN_MAX_RANK)
    return fail(call, ATTN_INVALID_ARGUMENT, "%s has rank %d; expected %d",
                name, tensor->rank, rank);
  checkSizes(call, name, tensor->sizes, tensor->rank);
  if (!hasShape(*tensor, sizes, rank))
    fail(call, ATTN_INVALID_ARGUMENT, "%s has shape %s; expected %s", name,
         ShapeText(tensor->sizes, tensor->rank).get(),
         ShapeText(sizes, rank).get());
}

/// The same for a scalar, which may have dimensions of 1.
extern "C" [[gnu::noinline]] void
attn_rt_check_scalar(Call &call, const attn_tensor *tensor, const char *name,
                     int32_t dtype, int32_t rank, const int64_t *sizes) {
  bool isOne = tensor && tensor->rank >= 0 && tensor->rank <= ATTN_MAX_RANK;
  for (int32_t axis = 0; isOne && axis < tensor->rank; ++axis)
    isOne = tensor->sizes[axis] == 1;
  attn_rt_check_type(call, tensor, name, dtype, isOne ? tensor->rank : rank,
                     isOne ? tensor->sizes : sizes);
}

/// Checks that a tensor of a valid type can be read.
extern "C" [[gnu::noinline]] void
attn_rt_check_readable(Call &call, const attn_tensor *tensor,
                       const char *name) {
  if (call.failed() || isEmpty(*tensor))
    return;
  if (!tensor->data)
    return fail(call, ATTN_INVALID_ARGUMENT, "%s has null data", name);
  unsigned bytes = kDtypes[tensor->dtype].bytes;
  if (reinterpret_cast<uintptr_t>(tensor->data) & (bytes - 1))
    fail(call, ATTN_INVALID_ARGUMENT,
         "the data of %s is not aligned to its %u-byte elements", name, bytes);
}

/// Checks that a tensor of a valid type can be written.
extern "C" [[gnu::noinline]] void
attn_rt_check_writable(Call &call, const attn_tensor *tensor,
                       const char *name) {
  attn_rt_check_readable(call, tensor, name);
  if (call.failed() || isEmpty(*tensor))
    return;
  for (int32_t axis = 0; axis < tensor->rank; ++axis)
    if (tensor->strides[axis] == 0 && tensor->sizes[axis] > 1)
      fail(call, ATTN_INVALID_ARGUMENT,
           "%s has stride 0 in dimension %d, so its elements overlap", name,
           axis);
}

/// Describes a dense output. Its data pointer is left alone.
extern "C" [[gnu::noinline]] void
attn_rt_describe(Call &call, attn_tensor *tensor, const char *name,
                 int32_t dtype, int32_t rank, const int64_t *sizes) {
  if (!tensor)
    return fail(call, ATTN_INVALID_ARGUMENT, "%s is null", name);
  checkSizes(call, name, sizes, rank);
  if (call.failed())
    return;
  dtype &= ~kEitherSign;
  *tensor = {tensor->data, dtype, rank, {}, {}};
  int64_t elementBytes = kDtypes[dtype].bytes;
  int64_t bytes = elementBytes;
  for (int32_t axis = rank - 1; axis >= 0; --axis) {
    tensor->sizes[axis] = sizes[axis];
    tensor->strides[axis] = bytes / elementBytes;
    if (__builtin_mul_overflow(bytes, sizes[axis], &bytes))
      return fail(call, ATTN_OUT_OF_MEMORY,
                  "%s would have shape %s, which no memory can hold", name,
                  ShapeText(sizes, rank).get());
  }
}
