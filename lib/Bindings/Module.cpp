// attnc._core: the C API, with DLPack arrays for descriptors. What differs from
// one array library to the next is in Python.
#include "lib/Bindings/Kernel.h"

#include <fmt/format.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <span>

using namespace attn::python;

namespace {

/// NumPy cannot export the floats of ml_dtypes, so they come as integers in
/// this box.
struct FloatBits {
  nb::object array;
  int32_t dtype;
};

/// nanobind heeds neither a capsule's version nor that it holds a copy.
std::string checkCapsule(nb::handle capsule, bool isOutput) {
  constexpr const char *name = "dltensor_versioned";
  if (!PyCapsule_IsValid(capsule.ptr(), name))
    return {};
  auto *header =
      static_cast<ManagedTensor *>(PyCapsule_GetPointer(capsule.ptr(), name));
  if (header->major != 1)
    return fmt::format("has DLPack version {}.{}; expected version 1",
                       header->major, header->minor);
  if (isOutput && (header->flags & ManagedTensor::kIsCopied))
    return "was exported as a copy (DLPack's IS_COPIED), so it cannot be "
           "written";
  return {};
}

nb::tuple toTuple(const int64_t *sizes, int32_t rank) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(rank));
  for (int32_t axis = 0; axis < rank; ++axis)
    PyTuple_SET_ITEM(tuple.ptr(), axis, PyLong_FromLongLong(sizes[axis]));
  return tuple;
}

nb::list toList(std::span<const attn_parameter> parameters) {
  nb::list list;
  for (const attn_parameter &p : parameters)
    list.append(nb::make_tuple(decode(p.name), getDtype(p.dtype).name,
                               toTuple(p.sizes, p.rank), p.is_scalar != 0,
                               p.is_saved != 0));
  return list;
}

/// One call of a kernel. It holds the inputs while Python allocates outputs.
class Call {
public:
  Call(const Kernel &kernel, const nb::list &arrays)
      : kernel(kernel), signature(kernel.signature()) {
    owners.reserve(signature.input_count + signature.output_count);
    inputs = describeAll<nb::ndarray<nb::ro>>(
        arrays, {signature.inputs, signature.input_count}, "input");
  }

  nb::list outputShapes() const {
    std::vector<attn_tensor> outputs(signature.output_count);
    check(attn_kernel_shapes(kernel.get(), inputs.data(), inputs.size(),
                             outputs.data(), outputs.size()));
    nb::list shapes;
    for (const attn_tensor &output : outputs)
      shapes.append(toTuple(output.sizes, output.rank));
    return shapes;
  }

  void run(const nb::list &arrays, int32_t threads, uintptr_t stream) {
    std::vector<attn_tensor> outputs = describeAll<nb::ndarray<>>(
        arrays, {signature.outputs, signature.output_count}, "output");
    attn_context context = {.threads = threads,
                            .stream = reinterpret_cast<void *>(stream)};
    check(withoutGil([&] {
      return attn_kernel_run(kernel.get(), &context, inputs.data(),
                             inputs.size(), outputs.data(), outputs.size());
    }));
  }

private:
  template <typename Array>
  std::vector<attn_tensor>
  describeAll(const nb::list &arrays,
              std::span<const attn_parameter> parameters, const char *role) {
    if (arrays.size() != parameters.size())
      raise(PyExc_TypeError,
            fmt::format("@{} has {} {}s, not {}", signature.name,
                        parameters.size(), role, arrays.size()));
    std::vector<attn_tensor> tensors(parameters.size());
    for (size_t i = 0; i < parameters.size(); ++i)
      describe<Array>(arrays[i], parameters[i], role, tensors[i]);
    return tensors;
  }

  template <typename Array>
  void describe(nb::handle object, const attn_parameter &parameter,
                const char *role, attn_tensor &tensor) {
    auto refuse = [&](nb::handle type, std::string_view why) {
      raise(type, fmt::format("{} '{}' {}", role, parameter.name, why));
    };
    const FloatBits *box = nb::isinstance<FloatBits>(object)
                               ? nb::inst_ptr<FloatBits>(object)
                               : nullptr;
    if (box)
      object = box->array;
    constexpr bool isOutput = std::is_same_v<Array, nb::ndarray<>>;
    if (std::string why = checkCapsule(object, isOutput); !why.empty())
      refuse(PyExc_ValueError, why);
    Array array;
    if (!nb::try_cast(object, array, /*convert=*/false))
      refuse(PyExc_TypeError,
             fmt::format("must be {} array that DLPack can describe, not {}",
                         isOutput ? "a writable" : "an",
                         nb::inst_name(object).c_str()));

    const Dtype *dtype = box ? &getDtype(box->dtype) : findDtype(array.dtype());
    if (!dtype)
      refuse(PyExc_ValueError,
             fmt::format("has an unsupported dtype; expected {}",
                         getDtype(parameter.dtype).name));
    if (array.ndim() > ATTN_MAX_RANK)
      refuse(PyExc_ValueError, fmt::format("has rank {}; expected {}",
                                           array.ndim(), parameter.rank));
    if (const char *problem = checkDevice(
            array.device_type(), array.device_id(), parameter.is_scalar))
      refuse(PyExc_ValueError, problem);

    tensor.data = const_cast<void *>(array.data());
    tensor.dtype = dtype->ours;
    tensor.rank = static_cast<int32_t>(array.ndim());
    std::copy_n(array.shape_ptr(), tensor.rank, tensor.sizes);
    std::copy_n(array.stride_ptr(), tensor.rank, tensor.strides);
    owners.emplace_back(array);
  }

  /// A kernel cannot tell what kind of memory a pointer is to, so we must.
  const char *checkDevice(int type, int id, bool isScalar) {
    bool isManaged = type == nb::device::cuda_managed::value;
    if (isScalar || !kernel.onGpu) {
      if (type == nb::device::cpu::value ||
          type == nb::device::cuda_host::value)
        return nullptr;
      return isScalar ? "is a scalar, and must be in host memory"
                      : "is not in host memory, but the kernel is for the CPU";
    }
    if (type != nb::device::cuda::value && !isManaged)
      return "is not on a CUDA device, but the kernel is for a GPU";
    if (device < 0)
      device = id;
    return id == device ? nullptr : "is on another GPU than the first input";
  }

  const Kernel &kernel;
  const attn_signature &signature;
  std::vector<attn_tensor> inputs;
  std::vector<nb::ndarray<nb::ro>> owners;
  int device = -1;
};

using Options = std::vector<std::string>;

void defineKernel(nb::module_ &module) {
  nb::class_<Kernel>(module, "Kernel")
      .def("__init__",
           [](Kernel *self, const nb::bytes &graph, const Options &options,
              bool onGpu) {
             std::string_view text(graph.c_str(), graph.size());
             new (self) Kernel(options, onGpu, [&](const char *const *list) {
               return attn_kernel_compile(text.data(), text.size(), list);
             });
           })
      .def("__init__",
           [](Kernel *self, const std::filesystem::path &path,
              const Options &options, bool onGpu) {
             new (self) Kernel(options, onGpu, [&](const char *const *list) {
               return attn_kernel_compile_file(path.c_str(), list);
             });
           })
      .def("error",
           [](const Kernel &self) {
             const char *error = attn_kernel_error(self.get());
             return decode(error ? error : "");
           })
      .def("diagnostics",
           [](const Kernel &self) {
             return decode(attn_kernel_diagnostics(self.get()));
           })
      .def("signature",
           [](const Kernel &self) {
             const attn_signature &s = self.signature();
             return nb::make_tuple(decode(s.name),
                                   toList({s.inputs, s.input_count}),
                                   toList({s.outputs, s.output_count}));
           })
      .def("check",
           [](const Kernel &self, uintptr_t stream) {
             attn_context context = {.stream =
                                         reinterpret_cast<void *>(stream)};
             check(withoutGil(
                 [&] { return attn_kernel_status(self.get(), &context); }));
           })
      .def("explain",
           [](const Kernel &self, const char *inputs) {
             const char *text = nullptr;
             check(withoutGil([&] {
               return attn_kernel_explain(self.get(), inputs, &text);
             }));
             return decode(text);
           })
      .def("ir", [](const Kernel &self, const char *stage) {
        const char *text = nullptr;
        check(withoutGil(
            [&] { return attn_kernel_ir(self.get(), stage, &text); }));
        return decode(text);
      });
}

} // namespace

NB_MODULE(_core, module) {
  // Kernels may live in caches until the process ends.
  nb::set_leak_warnings(false);
  module.attr("version") = ATTN_VERSION;
  defineKernel(module);
  defineShortcuts(module);
  nb::class_<FloatBits>(module, "FloatBits")
      .def("__init__", [](FloatBits *self, nb::object array,
                          const std::string &name) {
        const Dtype *dtype = std::ranges::find(kDtypes, name, &Dtype::name);
        if (dtype == std::end(kDtypes))
          raise(PyExc_ValueError, "no kernel takes " + name);
        new (self) FloatBits{std::move(array), dtype->ours};
      });
  nb::class_<Call>(module, "Call")
      .def(nb::init<const Kernel &, const nb::list &>(), nb::keep_alive<1, 2>())
      .def("output_shapes", &Call::outputShapes)
      .def("run", &Call::run);
}
