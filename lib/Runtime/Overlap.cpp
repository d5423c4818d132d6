// Checks that each output has its memory to itself.
//
// Most tensors lie in ranges of addresses that do not meet. Where two ranges
// do, as for slices of one packed tensor, the test is exact: it looks for
// indices at which both reach the same byte. That part seldom runs, and is not
// optimised, as it would lengthen every compile.
#include "lib/Runtime/Call.h"
#include "lib/Runtime/Descriptors.h"

using namespace attn::runtime;

namespace {

/// The addresses from a tensor's lowest byte to its highest.
struct Range {
  uint64_t first;
  uint64_t bytes;
};

/// The sums of step · x over some terms, where each x runs from 0 to `most`.
class Sums {
public:
  void add(int64_t step, int64_t most);
  void addAxes(const attn_tensor &tensor, int64_t unit);
  /// True also if the search gives up, which takes strides that no slice or
  /// transposition makes.
  bool mayReach(int64_t target);

  struct Term {
    int64_t step, most;
    /// The largest sum, and the steps' greatest common divisor, from here on.
    int64_t reach, divisor;
  };
  /// By falling step.
  Term terms[2 * ATTN_MAX_RANK + 3];
  int count = 0;

private:
  bool search(int first, int64_t target);

  int64_t triesLeft = 1 << 26;
};

} // namespace

[[clang::optnone]] void Sums::add(int64_t step, int64_t most) {
  if (step == 0 || most <= 0)
    return;
  step = step < 0 ? -step : step;
  int at = count++;
  for (; at > 0 && terms[at - 1].step < step; --at)
    terms[at] = terms[at - 1];
  terms[at] = {step, most};
}

[[clang::optnone]] void Sums::addAxes(const attn_tensor &tensor, int64_t unit) {
  for (int32_t axis = 0; axis < tensor.rank; ++axis)
    if (tensor.sizes[axis] > 1)
      add(tensor.strides[axis] * unit, tensor.sizes[axis] - 1);
}

[[clang::optnone]] bool Sums::mayReach(int64_t target) {
  terms[count] = {};
  for (int i = count - 1; i >= 0; --i) {
    Term &term = terms[i];
    // A larger step that this term's multiples fill without a gap joins it.
    for (int j = i - 1; j >= 0; --j) {
      int64_t ratio = terms[j].step / term.step;
      if (terms[j].step % term.step == 0 && ratio <= term.most + 1) {
        term.most += ratio * terms[j].most;
        terms[j].most = 0;
      }
    }
    term.reach = terms[i + 1].reach + term.step * term.most;
    term.divisor = terms[i + 1].divisor;
    for (int64_t other = term.most ? term.step : 0; other != 0;) {
      int64_t rest = term.divisor % other;
      term.divisor = other;
      other = rest;
    }
  }
  return search(0, target);
}

[[clang::optnone]] bool Sums::search(int first, int64_t target) {
  const Term &term = terms[first];
  if (target == 0 || --triesLeft < 0)
    return true;
  if (target < 0 || target > term.reach || target % term.divisor != 0)
    return false;
  int64_t x = target / term.step < term.most ? target / term.step : term.most;
  for (; x >= 0 && target - x * term.step <= terms[first + 1].reach; --x)
    if (search(first + 1, target - x * term.step))
      return true;
  return false;
}

/// Fails the call, and gives no bytes, if no memory could hold the tensor.
static Range findRange(Call &call, const attn_tensor &tensor,
                       const char *name) {
  // Small enough that sums of a few such offsets do not wrap.
  constexpr int64_t kMostBytes = int64_t{1} << 57;
  if (isEmpty(tensor))
    return {};
  int64_t unit = getElementBytes(tensor);
  Range range = {reinterpret_cast<uintptr_t>(tensor.data),
                 static_cast<uint64_t>(unit)};
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    int64_t offset = 0;
    if (__builtin_mul_overflow(tensor.strides[axis],
                               (tensor.sizes[axis] - 1) * unit, &offset) ||
        offset > kMostBytes || offset < -kMostBytes) {
      fail(call, ATTN_INVALID_ARGUMENT,
           "%s has stride %ld in dimension %d, which no memory can hold", name,
           tensor.strides[axis], axis);
      return {};
    }
    range.first += offset < 0 ? offset : 0;
    range.bytes += offset < 0 ? -offset : offset;
  }
  return range;
}

/// Whether each stride steps over all that the smaller ones reach.
static bool isNested(const attn_tensor &tensor) {
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.sizes[axis] == 1)
      continue;
    int64_t step = __builtin_labs(tensor.strides[axis]), inner = 0;
    for (int32_t other = 0; other < tensor.rank; ++other)
      if (other != axis && __builtin_labs(tensor.strides[other]) <= step)
        inner +=
            __builtin_labs(tensor.strides[other]) * (tensor.sizes[other] - 1);
    if (inner >= step)
      return false;
  }
  return true;
}

/// Two elements meet if a step along one axis can be undone along those of
/// smaller strides.
[[clang::optnone]] static bool overlapsItself(const attn_tensor &tensor) {
  Sums axes;
  axes.addAxes(tensor, 1);
  int64_t inner = 0;
  for (int i = axes.count - 1; i >= 0; --i) {
    const Sums::Term &axis = axes.terms[i];
    if (axis.step <= inner) {
      Sums moves;
      moves.add(axis.step, axis.most - 1);
      for (int j = i + 1; j < axes.count; ++j)
        moves.add(axes.terms[j].step, 2 * axes.terms[j].most);
      if (moves.mayReach(inner - axis.step))
        return true;
    }
    inner += axis.step * axis.most;
  }
  return false;
}

/// Counts up from the first byte of `a`, and down from the last of `b`.
[[clang::optnone]] static bool
overlap(const attn_tensor &a, const attn_tensor &b, uint64_t distance) {
  Sums offsets;
  offsets.addAxes(a, getElementBytes(a));
  offsets.addAxes(b, getElementBytes(b));
  offsets.add(1, getElementBytes(a) + getElementBytes(b) - 2);
  return offsets.mayReach(static_cast<int64_t>(distance));
}

static bool beginsWith(const attn_tensor &output, const attn_tensor &cache) {
  for (int32_t axis = 0; axis < cache.rank; ++axis)
    if (cache.sizes[axis] > 1 && output.strides[axis] != cache.strides[axis])
      return false;
  return output.data == cache.data;
}

/// `tensors` holds the inputs, and from `firstOutput` on the outputs. Each
/// output may begin with the input that `caches` gives for it, unless that is
/// negative.
extern "C" [[gnu::noinline]] void
attn_rt_check_apart(Call &call, const attn_tensor *const *tensors,
                    const char *const *names, int32_t firstOutput,
                    int32_t count, const int32_t *caches) {
  auto *ranges = static_cast<Range *>(__builtin_alloca(count * sizeof(Range)));
  for (int32_t i = 0; i < count && !call.failed(); ++i) {
    Range own = ranges[i] = findRange(call, *tensors[i], names[i]);
    if (i < firstOutput || own.bytes == 0)
      continue;
    if (!isNested(*tensors[i]) && overlapsItself(*tensors[i]))
      fail(call, ATTN_INVALID_ARGUMENT,
           "%s has strides that make its elements overlap", names[i]);
    for (int32_t j = 0; j < i; ++j) {
      Range other = ranges[j];
      uint64_t distance = other.first + other.bytes - 1 - own.first;
      if (other.bytes == 0 || distance > own.bytes + other.bytes - 2 ||
          (j == caches[i - firstOutput] &&
           beginsWith(*tensors[i], *tensors[j])))
        continue;
      if (overlap(*tensors[i], *tensors[j], distance))
        fail(call, ATTN_INVALID_ARGUMENT, "%s at %p overlaps %s at %p",
             names[i], tensors[i]->data, names[j], tensors[j]->data);
    }
  }
}
