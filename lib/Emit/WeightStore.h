// The bytes of large constants. Where they go to a file of their own, the
// compiler holds none of them for long: stored ones stay in their mapped files,
// and computed ones are made piece by piece whenever they are read.
#ifndef ATTN_EMIT_WEIGHTSTORE_H
#define ATTN_EMIT_WEIGHTSTORE_H

#include "mlir/IR/BuiltinAttributes.h"
#include "mlir/IR/DialectInterface.h"
#include "llvm/Support/MemoryBuffer.h"

namespace attn {

/// A smaller constant stays in the object.
constexpr int64_t kLeastOutsideBytes = 4096;
/// About as much of a weight as is in memory at a time.
constexpr int64_t kPieceBytes = 32 << 20;

/// Follows a kernel's name in that of the entry point that maps the file.
constexpr llvm::StringLiteral kLoadWeightsSuffix = "_load_weights";

using PieceSink = llvm::function_ref<void(llvm::ArrayRef<char>)>;
/// Hands over a weight's bytes, in order.
using WeightProducer = std::function<void(PieceSink)>;

/// A context has one if its weights stay outside the object. Like MLIR's own
/// manager of blobs, it hangs on the builtin dialect.
struct WeightStore : mlir::DialectInterface::Base<WeightStore> {
  WeightStore(mlir::Dialect *dialect, bool servesSeveralCpus)
      : Base(dialect), servesSeveralCpus(servesSeveralCpus) {}

  static void addTo(mlir::MLIRContext &context, bool servesSeveralCpus);
  /// Null if weights are linked in.
  static WeightStore *of(mlir::MLIRContext *context);

  bool servesSeveralCpus;
  std::vector<std::unique_ptr<llvm::MemoryBuffer>> files;
  /// By the names of resources that have no blob.
  llvm::StringMap<WeightProducer> producers;
};

/// Gives `file` to the store, if there is one, and returns what stands for it.
std::unique_ptr<llvm::MemoryBuffer>
keepFile(mlir::MLIRContext *context, std::unique_ptr<llvm::MemoryBuffer> file);

/// Copies `bytes`, unless they lie in a file that is kept.
mlir::DenseResourceElementsAttr createWeight(mlir::ShapedType type,
                                             llvm::StringRef name,
                                             llvm::ArrayRef<char> bytes);
/// Without a store, `produce` runs at once.
mlir::DenseResourceElementsAttr computeWeight(mlir::ShapedType type,
                                              llvm::StringRef name,
                                              WeightProducer produce);

/// The size of all the elements, or 0 unless they are numbers of whole bytes.
int64_t countBytes(mlir::ShapedType type);
/// Every element of `value`. Empty for a splat, for booleans, and for a weight
/// that is yet to be computed.
llvm::ArrayRef<char> getStoredBytes(mlir::Attribute value);
/// Whether `value` belongs in the file of weights.
bool staysOutside(mlir::Attribute value);
/// Hands over the bytes of such a value.
void readWeight(mlir::Attribute value, PieceSink sink);

/// Takes `bytes` out of resident memory if they lie in a mapped file that is
/// kept. They can still be read.
void dropPages(mlir::MLIRContext *context, llvm::ArrayRef<char> bytes);

} // namespace attn

#endif // ATTN_EMIT_WEIGHTSTORE_H
