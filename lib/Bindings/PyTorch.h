// PyTorch's state and tensors, by its public functions and DLPack's exchange
// API. Nothing here links to PyTorch.
#ifndef ATTN_BINDINGS_PYTORCH_H
#define ATTN_BINDINGS_PYTORCH_H

#include "lib/Bindings/Kernel.h"

namespace attn::python {

struct ExchangeApi;

class PyTorch {
public:
  PyTorch();

  /// Whether a mode, a tracer or forward derivatives must see every operation.
  bool isWatching() const;
  /// The dtype of autocast on the CPU, or None.
  nb::object getAutocast() const;
  bool needsGradients() const { return isGradEnabled().is(Py_True); }
  int32_t getThreads() const { return nb::cast<int32_t>(getNumThreads()); }

  bool isTensor(nb::handle object) const;
  /// Fails for a tensor that is more than its elements in the host's memory.
  bool read(nb::handle object, bool needsGradients, attn_tensor &tensor);
  /// Says that all the tensors of a call were read.
  void forgetRefusal() { wasRefused = false; }
  /// Gives a dense `tensor` its memory. The result owns that, and lacks the
  /// dimensions before the last `rank`, whose size is 1.
  nb::object allocate(attn_tensor &tensor, int32_t rank) const;

private:
  bool describe(nb::handle object, attn_tensor &tensor) const;

  nb::object tensorType, parameterType, isNegated, requiresGrad, unwrap;
  nb::object hasTorchFunction, isTracing, unpackDual, probe;
  nb::object isAutocastEnabled, getAutocastDtype, cpu;
  nb::object isGradEnabled, getNumThreads;
  const ExchangeApi *api;
  bool wasRefused = false;
};

} // namespace attn::python

#endif // ATTN_BINDINGS_PYTORCH_H
