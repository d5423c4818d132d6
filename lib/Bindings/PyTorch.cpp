#include "lib/Bindings/PyTorch.h"

#include <numeric>

using namespace attn::python;

/// The start of DLPack's DLPackExchangeAPI, which nanobind does not declare.
struct attn::python::ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi *previous;
  void *allocate, *exportOwning;
  int (*importOwning)(ManagedTensor *tensor, PyObject **object);
  int (*exportView)(void *object, nb::dlpack::dltensor *view);
};

static const ExchangeApi *findExchangeApi(nb::handle type) {
  nb::object capsule = type.attr("__dlpack_c_exchange_api__");
  auto *api = static_cast<const ExchangeApi *>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!api)
    throw nb::python_error();
  while (api && api->major != 1)
    api = api->previous;
  if (!api || !api->exportView)
    raise(PyExc_ImportError, "PyTorch does not offer version 1 of DLPack");
  return api;
}

PyTorch::PyTorch() {
  nb::module_ torch = nb::module_::import_("torch");
  tensorType = torch.attr("Tensor");
  parameterType = torch.attr("nn").attr("Parameter");
  isNegated = tensorType.attr("is_neg");
  requiresGrad = nb::steal(PyUnicode_InternFromString("requires_grad"));
  unwrap = torch.attr("func").attr("debug_unwrap");
  hasTorchFunction = torch.attr("overrides").attr("has_torch_function_unary");
  isTracing = torch.attr("jit").attr("is_tracing");
  unpackDual = torch.attr("autograd").attr("forward_ad").attr("unpack_dual");
  cpu = nb::str("cpu");
  probe = torch.attr("empty")(0, nb::arg("device") = cpu);
  isAutocastEnabled = torch.attr("is_autocast_enabled");
  getAutocastDtype = torch.attr("get_autocast_dtype");
  isGradEnabled = torch.attr("is_grad_enabled");
  getNumThreads = torch.attr("get_num_threads");
  api = findExchangeApi(tensorType);
}

bool PyTorch::isWatching() const {
  if (hasTorchFunction(probe).is(Py_True) || isTracing().is(Py_True))
    return true;
  // While forward derivatives are taken, any tensor unpacks into another.
  return !probe.is(nb::borrow<nb::tuple>(unpackDual(probe))[0]);
}

nb::object PyTorch::getAutocast() const {
  return isAutocastEnabled(cpu).is(Py_True) ? getAutocastDtype(cpu)
                                            : nb::none();
}

bool PyTorch::isTensor(nb::handle object) const {
  return PyObject_TypeCheck(object.ptr(),
                            reinterpret_cast<PyTypeObject *>(tensorType.ptr()));
}

bool PyTorch::read(nb::handle object, bool needsGradients,
                   attn_tensor &tensor) {
  if (!object.type().is(tensorType) && !object.type().is(parameterType))
    return false;
  if (needsGradients && nb::getattr(object, requiresGrad).is(Py_True))
    return false;
  // DLPack takes a millisecond to refuse a tensor of torch.vmap. To ask first
  // is worth its time only where that has just happened.
  if (isNegated(object).is(Py_True) ||
      (wasRefused && !unwrap(object).is(object)))
    return false;
  bool isRead = describe(object, tensor);
  wasRefused |= !isRead;
  return isRead;
}

bool PyTorch::describe(nb::handle object, attn_tensor &tensor) const {
  nb::dlpack::dltensor view;
  if (api->exportView(object.ptr(), &view) != 0) {
    PyErr_Clear();
    return false;
  }
  const Dtype *dtype = findDtype(view.dtype);
  // A tensor that only stands for data, as a fake one does, has none.
  if (!dtype || !view.data || view.ndim > ATTN_MAX_RANK ||
      view.device.device_type != nb::device::cpu::value)
    return false;
  tensor.data = static_cast<char *>(view.data) + view.byte_offset;
  tensor.dtype = dtype->ours;
  tensor.rank = view.ndim;
  std::copy_n(view.shape, view.ndim, tensor.sizes);
  std::copy_n(view.strides, view.ndim, tensor.strides);
  return true;
}

/// torch.empty would take a third of a small call's time.
nb::object PyTorch::allocate(attn_tensor &tensor, int32_t rank) const {
  struct Header {
    ManagedTensor managed;
    attn_tensor layout;
  };
  constexpr size_t kAlignment = 64;
  const Dtype &dtype = getDtype(tensor.dtype);
  size_t bytes = std::accumulate(tensor.sizes, tensor.sizes + tensor.rank,
                                 size_t{dtype.bits} / 8, std::multiplies());
  auto *header =
      static_cast<Header *>(std::malloc(sizeof(Header) + kAlignment + bytes));
  if (!header)
    throw std::bad_alloc();
  tensor.data = __builtin_align_up(static_cast<void *>(header + 1), kAlignment);
  int32_t first = tensor.rank - rank;
  *header = {{.major = 1,
              .deleter = std::free,
              .view = {.data = tensor.data,
                       .device = {nb::device::cpu::value, 0},
                       .ndim = rank,
                       .dtype = dtype.toDlpack(),
                       .shape = header->layout.sizes + first,
                       .strides = header->layout.strides + first}},
             tensor};
  PyObject *object = nullptr;
  if (api->importOwning(&header->managed, &object) != 0)
    throw nb::python_error();
  return nb::steal(object);
}
