// The inner part of attnc.torch._shortcuts: repeats a call on PyTorch's tensors
// with no Python between its arguments and its results.
#include "lib/Bindings/PyTorch.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <memory_resource>
#include <numeric>
#include <ranges>
#include <span>

using namespace attn::python;

namespace {

template <typename T>
using Scratch = std::pmr::vector<T>;

/// The arguments of one call.
class Arguments {
public:
  explicit Arguments(const nb::tuple &objects) : objects(objects) {}

  bool read(PyTorch &torch);
  nb::tuple getForm(bool isExact, nb::handle context);

  const nb::tuple &objects;
  std::byte stack[8192];
  std::pmr::monotonic_buffer_resource memory{stack, sizeof(stack)};
  /// One for each object, with the dtype 0 if that is no tensor.
  Scratch<attn_tensor> tensors{objects.size(), &memory};
  /// 1, and then every size of every tensor.
  Scratch<int64_t> sizes{&memory};
};

/// An argument's index, and where in Arguments::sizes to find each size that it
/// is broadcast to.
using Source = std::pair<size_t, std::vector<size_t>>;

/// A result's dimensions from outermost to innermost. The kernel's output may
/// have more of them in front, of size 1.
using Order = std::vector<int32_t>;

/// How a kernel serves the calls of one form.
struct Replay {
  bool fits(const Arguments &arguments) const;
  nb::object run(const PyTorch &torch, Arguments &arguments) const;

  const Kernel &kernel;
  std::vector<Source> sources;
  std::vector<Order> results;
};

union Number {
  double f64;
  int64_t i64;
};

} // namespace

constexpr size_t kKeptForms = 1024;
/// Multiply-adds that take less time than waking other threads does.
constexpr double kWorkForOneThread = 1 << 16;
/// With this many for each thread, the cost of PyTorch's dispatcher is lost in
/// the kernel's, and only a call that goes through it shows in a profile.
constexpr double kWorkWorthDispatching = 1 << 27;

bool Arguments::read(PyTorch &torch) {
  bool needsGradients = torch.needsGradients();
  sizes.reserve(1 + tensors.size() * ATTN_MAX_RANK);
  sizes.push_back(1);
  for (size_t index = 0; index < tensors.size(); ++index) {
    nb::handle object = objects[index];
    attn_tensor &tensor = tensors[index];
    if (torch.isTensor(object) && !torch.read(object, needsGradients, tensor))
      return false;
    for (int64_t size : std::span(tensor.sizes, tensor.rank))
      sizes.push_back(size);
  }
  torch.forgetRefusal();
  return true;
}

static bool isNumber(nb::handle object) {
  return PyFloat_CheckExact(object.ptr()) || PyLong_CheckExact(object.ptr());
}

/// A key for all that a plan may depend on.
nb::tuple Arguments::getForm(bool isExact, nb::handle context) {
  size_t count = tensors.size();
  auto form =
      nb::steal<nb::tuple>(PyTuple_New(static_cast<Py_ssize_t>(count + 2)));
  auto set = [&](size_t index, nb::handle item) {
    PyTuple_SET_ITEM(form.ptr(), index, item.inc_ref().ptr());
  };
  Scratch<int64_t> facts(count + sizes.size() - 1, &memory);
  auto fact = facts.begin();
  for (size_t index = 0; index < count; ++index) {
    const attn_tensor &tensor = tensors[index];
    nb::handle object = objects[index];
    set(index, tensor.dtype || isNumber(object) ? object.type() : object);
    *fact++ = tensor.dtype << 8 | tensor.rank;
    for (int32_t axis = 0; axis < tensor.rank; ++axis) {
      int64_t size = tensor.sizes[axis], stride = tensor.strides[axis];
      if (!isExact)
        size = std::ranges::find(sizes, size) - sizes.begin();
      bool isOutside = axis > 0 && tensor.strides[axis - 1] < stride;
      *fact++ = size << 2 | (stride == 0) << 1 | isOutside;
    }
  }
  set(count, nb::bytes(facts.data(), facts.size() * sizeof(int64_t)));
  set(count + 1, context);
  return form;
}

/// Whether the sizes that the kernel was compiled for are the call's.
bool Replay::fits(const Arguments &arguments) const {
  const attn_parameter *parameter = kernel.signature().inputs;
  for (const auto &[index, places] : sources) {
    const int64_t *size = parameter++->sizes;
    for (size_t axis = 0; axis < places.size(); ++axis)
      if (size[axis] != ATTN_DYNAMIC &&
          size[axis] != arguments.sizes[places[axis]])
        return false;
  }
  return true;
}

/// Gives `target`, which has its sizes, the elements of `source`.
static void broadcast(const attn_tensor &source, attn_tensor &target) {
  target.data = source.data;
  target.dtype = source.dtype;
  for (int32_t axis = 0; axis < target.rank; ++axis) {
    int32_t own = axis + source.rank - target.rank;
    target.strides[axis] =
        own < 0 || source.sizes[own] == 1 ? 0 : source.strides[own];
  }
}

static void layOut(attn_tensor &output, const Order &order) {
  int64_t first = output.rank - std::ssize(order), stride = 1;
  for (int32_t axis : std::views::reverse(order)) {
    output.strides[first + axis] = stride;
    stride *= output.sizes[first + axis];
  }
}

/// At worst, each row of the result reads all that the kernel is given.
static double estimateWork(std::span<const attn_tensor> inputs,
                           const attn_tensor &output) {
  double elements = 0;
  for (const attn_tensor &input : inputs)
    elements += std::accumulate(input.sizes, input.sizes + input.rank, 1.0,
                                std::multiplies<double>());
  int64_t rows = output.rank < 2 ? 1 : output.sizes[output.rank - 2];
  return elements * static_cast<double>(rows);
}

nb::object Replay::run(const PyTorch &torch, Arguments &arguments) const {
  Scratch<attn_tensor> inputs(sources.size(), &arguments.memory);
  Scratch<attn_tensor> outputs(results.size(), &arguments.memory);
  Scratch<Number> numbers(sources.size(), &arguments.memory);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto &[index, places] = sources[i];
    attn_tensor &input = inputs[i];
    if (const attn_tensor &given = arguments.tensors[index]; given.dtype) {
      for (size_t place : places)
        input.sizes[input.rank++] = arguments.sizes[place];
      broadcast(given, input);
      continue;
    }
    input = {.data = &numbers[i], .dtype = kernel.signature().inputs[i].dtype};
    nb::handle number = arguments.objects[index];
    if (!(input.dtype == ATTN_F64 ? nb::try_cast(number, numbers[i].f64)
                                  : nb::try_cast(number, numbers[i].i64)))
      return nb::none();
  }
  check(attn_kernel_shapes(kernel.get(), inputs.data(), inputs.size(),
                           outputs.data(), outputs.size()));
  double work = estimateWork(inputs, outputs.front());
  bool isTiny = work <= kWorkForOneThread;
  attn_context context = {.threads = isTiny ? 1 : torch.getThreads()};
  if (work > kWorkWorthDispatching * context.threads)
    return nb::none();

  Scratch<nb::object> made(outputs.size(), &arguments.memory);
  for (size_t i = 0; i < outputs.size(); ++i) {
    layOut(outputs[i], results[i]);
    made[i] =
        torch.allocate(outputs[i], static_cast<int32_t>(results[i].size()));
  }
  auto call = [&] {
    return attn_kernel_run(kernel.get(), &context, inputs.data(), inputs.size(),
                           outputs.data(), outputs.size());
  };
  check(isTiny ? call() : withoutGil(call));
  return made.size() == 1 ? made.front() : nb::tuple(nb::cast(made));
}

/// `known` has a tuple of replays for each form, or None if there can be none.
static nb::object takeShortcut(PyTorch &torch, const nb::dict &known,
                               nb::handle record, bool isExact,
                               const nb::args &objects) {
  Arguments arguments(objects);
  if (torch.isWatching() || !arguments.read(torch))
    return nb::none();
  nb::tuple form = arguments.getForm(isExact, torch.getAutocast());
  nb::object replays = known.get(form, nb::tuple());
  if (replays.is_none())
    return replays;
  for (nb::handle item : nb::borrow<nb::tuple>(replays))
    if (const Replay &replay = *nb::inst_ptr<Replay>(item);
        replay.fits(arguments))
      return replay.run(torch, arguments);

  nb::object recorded = record(objects, arguments.sizes);
  auto *replay = nb::cast<const Replay *>(recorded);
  if (known.size() >= kKeptForms)
    PyDict_Clear(known.ptr());
  if (!replay || !replay->fits(arguments)) {
    known[form] = nb::none();
    return nb::none();
  }
  known[form] = replays + nb::make_tuple(recorded);
  return replay->run(torch, arguments);
}

void attn::python::defineShortcuts(nb::module_ &module) {
  nb::class_<PyTorch>(module, "PyTorch").def(nb::init<>());
  nb::class_<Replay>(module, "Replay")
      .def(nb::init<const Kernel &, std::vector<Source>, std::vector<Order>>(),
           nb::keep_alive<1, 2>());
  module.def("take_shortcut", takeShortcut);
}
