#include "lib/Emit/WeightStore.h"

#include "mlir/IR/AsmState.h"
#include "mlir/IR/BuiltinDialect.h"
#include "mlir/IR/DialectResourceBlobManager.h"

#include <sys/mman.h>

using namespace mlir;
using llvm::MemoryBuffer;

namespace attn {

static constexpr size_t kBlobAlignment = 64;

void WeightStore::addTo(MLIRContext &context, bool servesSeveralCpus) {
  context.getLoadedDialect<BuiltinDialect>()->addInterface<WeightStore>(
      servesSeveralCpus);
}

WeightStore *WeightStore::of(MLIRContext *context) {
  return context->getLoadedDialect<BuiltinDialect>()
      ->getRegisteredInterface<WeightStore>();
}

std::unique_ptr<MemoryBuffer> keepFile(MLIRContext *context,
                                       std::unique_ptr<MemoryBuffer> file) {
  WeightStore *store = WeightStore::of(context);
  if (!store)
    return file;
  return MemoryBuffer::getMemBuffer(*store->files.emplace_back(std::move(file)),
                                    /*RequiresNullTerminator=*/false);
}

static const MemoryBuffer *findFile(MLIRContext *context,
                                    ArrayRef<char> bytes) {
  if (WeightStore *store = WeightStore::of(context))
    for (const std::unique_ptr<MemoryBuffer> &file : store->files)
      if (std::less_equal()(file->getBufferStart(), bytes.begin()) &&
          std::less_equal()(bytes.end(), file->getBufferEnd()))
        return file.get();
  return nullptr;
}

DenseResourceElementsAttr createWeight(ShapedType type, StringRef name,
                                       ArrayRef<char> bytes) {
  return DenseResourceElementsAttr::get(
      type, name,
      findFile(type.getContext(), bytes)
          ? UnmanagedAsmResourceBlob::allocateInferAlign(bytes)
          : HeapAsmResourceBlob::allocateAndCopyWithAlign(bytes,
                                                          kBlobAlignment));
}

DenseResourceElementsAttr computeWeight(ShapedType type, StringRef name,
                                        WeightProducer produce) {
  WeightStore *store = WeightStore::of(type.getContext());
  if (store && countBytes(type) >= kLeastOutsideBytes) {
    DenseResourceElementsHandle handle =
        DenseResourceElementsHandle::getManagerInterface(type.getContext())
            .insert(name);
    store->producers[handle.getKey()] = std::move(produce);
    return DenseResourceElementsAttr::get(type, handle);
  }
  AsmResourceBlob blob = HeapAsmResourceBlob::allocate(
      countBytes(type), type.getElementTypeBitWidth() / 8);
  char *next = blob.getMutableData().data();
  produce([&](ArrayRef<char> piece) { next = llvm::copy(piece, next); });
  return DenseResourceElementsAttr::get(type, name, std::move(blob));
}

int64_t countBytes(ShapedType type) {
  unsigned bits =
      type.getElementType().isIntOrFloat() ? type.getElementTypeBitWidth() : 0;
  return bits >= 8 && llvm::isPowerOf2_32(bits)
             ? type.getNumElements() * (bits / 8)
             : 0;
}

ArrayRef<char> getStoredBytes(Attribute value) {
  ArrayRef<char> bytes;
  if (auto dense = dyn_cast<DenseIntOrFPElementsAttr>(value))
    bytes = dense.getRawData();
  else if (auto resource = dyn_cast<DenseResourceElementsAttr>(value))
    bytes = resource.getData();
  if (bytes.empty() ||
      std::ssize(bytes) !=
          countBytes(cast<ElementsAttr>(value).getShapedType()))
    return {};
  return bytes;
}

static const WeightProducer *findProducer(Attribute value) {
  WeightStore *store = WeightStore::of(value.getContext());
  auto resource = dyn_cast<DenseResourceElementsAttr>(value);
  if (!store || !resource)
    return nullptr;
  auto found = store->producers.find(resource.getRawHandle().getKey());
  return found == store->producers.end() ? nullptr : &found->second;
}

bool staysOutside(Attribute value) {
  return WeightStore::of(value.getContext()) &&
         (findProducer(value) ||
          std::ssize(getStoredBytes(value)) >= kLeastOutsideBytes);
}

void readWeight(Attribute value, PieceSink sink) {
  if (const WeightProducer *produce = findProducer(value))
    return (*produce)(sink);
  for (ArrayRef<char> rest = getStoredBytes(value); !rest.empty();) {
    ArrayRef<char> piece = rest.take_front(kPieceBytes);
    sink(piece);
    dropPages(value.getContext(), piece);
    rest = rest.drop_front(piece.size());
  }
}

void dropPages(MLIRContext *context, ArrayRef<char> bytes) {
  const MemoryBuffer *file = findFile(context, bytes);
  if (!file || file->getBufferKind() != MemoryBuffer::MemoryBuffer_MMap)
    return;
  // A fault also maps its neighbours, up to a huge page of them.
  constexpr size_t kHugePage = 2 << 20;
  const char *start = file->getBufferStart();
  size_t first = llvm::alignDown(bytes.begin() - start, kHugePage);
  size_t end = std::min<size_t>(llvm::alignTo(bytes.end() - start, kHugePage),
                                file->getBufferSize());
  madvise(const_cast<char *>(start) + first, end - first, MADV_DONTNEED);
}

} // namespace attn
