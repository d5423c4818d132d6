// What a caller needs to know about a graph function.
#ifndef ATTN_DRIVER_SIGNATURE_H
#define ATTN_DRIVER_SIGNATURE_H

#include "attn/Runtime.h"

#include <string>
#include <vector>

namespace attn {

/// One input or output of a kernel.
struct TensorSpec {
  /// The value in `shape` of a size that the caller chooses.
  static constexpr int64_t kDynamic = -1;

  std::string name;
  attn_dtype dtype;
  std::vector<int64_t> shape;
  /// A scalar input has rank 0 and is in host memory on every target.
  bool isScalar = false;
  /// The type as the graph spells it, such as `tensor<?x64xf32>`.
  std::string type;
  /// An output of a forward function that its backward function takes.
  bool isSaved = false;
  /// Bytes that hold quantised numbers, and whether they may come with either
  /// sign.
  bool isQuantized = false, takesEitherSign = false;
};

struct Signature {
  /// The function's name in the graph.
  std::string name;
  /// The kernel's name in C: `name`, unless C does not allow that.
  std::string identifier;
  /// Its name for the linker: the same, unless a prefix was asked for.
  std::string symbol;
  /// `forward` or `backward`, if it is one of the two functions of a gradient.
  std::string pass;
  /// The name of the file that holds its weights, unless they are linked in.
  std::string weightFile;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
};

} // namespace attn

#endif // ATTN_DRIVER_SIGNATURE_H
