// Lays constant weights out in panels, so that no call has to.

#include "attn/Passes.h"
#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/Product/Plan.h"
#include "lib/Backend/CPU/Product/Product.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/AsmState.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_PACKWEIGHTSPASS
#include "attn/Passes.h.inc"

namespace {

/// A matrix in a constant's bytes. Sizes and strides count elements.
struct ConstantMatrix {
  const char *data;
  std::array<int64_t, 2> sizes, strides;
};

int64_t bytesOfElement(Value tensor) {
  return getElementTypeOrSelf(tensor).getIntOrFloatBitWidth() / 8;
}

/// Looks through slices, which cut Q, K and V out of one stored matrix.
std::optional<ConstantMatrix> findConstant(Value weights) {
  auto type = dyn_cast<RankedTensorType>(weights.getType());
  if (!type || type.getRank() != 2 || !type.hasStaticShape() ||
      type.getNumElements() == 0)
    return std::nullopt;
  std::array<int64_t, 2> sizes = {type.getDimSize(0), type.getDimSize(1)};

  if (auto slice = weights.getDefiningOp<tensor::ExtractSliceOp>()) {
    std::optional<ConstantMatrix> matrix = findConstant(slice.getSource());
    if (!matrix || slice->getNumOperands() != 1)
      return std::nullopt;
    for (int i : {0, 1}) {
      matrix->data += slice.getStaticOffsets()[i] * matrix->strides[i] *
                      bytesOfElement(weights);
      matrix->strides[i] *= slice.getStaticStrides()[i];
    }
    matrix->sizes = sizes;
    return matrix;
  }

  Attribute value;
  if (!matchPattern(weights, m_Constant(&value)))
    return std::nullopt;
  ArrayRef<char> bytes;
  if (auto dense = dyn_cast<DenseElementsAttr>(value))
    bytes = dense.getRawData();
  else if (auto resource = dyn_cast<DenseResourceElementsAttr>(value))
    bytes = resource.getData();
  // A splat holds one element, and is better left that small.
  if (std::ssize(bytes) != type.getNumElements() * bytesOfElement(weights))
    return std::nullopt;
  return ConstantMatrix{bytes.data(), sizes, {sizes[1], 1}};
}

/// Where each column lies among those of its panel, in elements.
SmallVector<int64_t> placeColumns(const cpu::PanelShape &panel) {
  return llvm::map_to_vector(llvm::seq(panel.columns()), [&](int64_t column) {
    int64_t vector = column / panel.lanes, lane = column % panel.lanes;
    return panel.pairsVectors
               ? (vector / 2 * panel.lanes + lane) * 2 + vector % 2
               : column * panel.format.elements();
  });
}

/// Fills [panel][word][column][element of the word] from `[k, n]`. What lies
/// past the matrix stays 0.
template <typename Bits>
void layOut(const ConstantMatrix &matrix, const cpu::PanelShape &panel,
            MutableArrayRef<char> packed) {
  auto [depth, width] = matrix.sizes;
  int64_t elements = panel.format.elements(), columns = panel.columns();
  int64_t padded = llvm::alignTo(depth, panel.kernel.stepElements());
  constexpr int64_t size = sizeof(Bits);
  int64_t rowStep = matrix.strides[0] * size, step = matrix.strides[1] * size;
  SmallVector<int64_t> places = placeColumns(panel);
  for (int64_t first = 0; first < width; first += columns) {
    int64_t count = std::min(columns, width - first);
    for (int64_t k = 0; k < depth; ++k) {
      const char *from = matrix.data + k * rowStep + first * step;
      char *to =
          packed.data() +
          (first * padded + (k - k % elements) * columns + k % elements) * size;
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(to + places[i] * size, from + i * step, size);
    }
  }
}

TypedAttr pack(Value weights, bool transposed, const cpu::PanelShape &panel) {
  ConstantMatrix matrix = *findConstant(weights);
  if (transposed) {
    std::swap(matrix.sizes[0], matrix.sizes[1]);
    std::swap(matrix.strides[0], matrix.strides[1]);
  }
  int64_t panels = llvm::divideCeilSigned(matrix.sizes[1], panel.columns());
  int64_t depth = llvm::alignTo(matrix.sizes[0], panel.kernel.stepElements());
  auto type = RankedTensorType::get({panels, depth * panel.columns()},
                                    getElementTypeOrSelf(weights));
  int64_t bytes = bytesOfElement(weights);
  AsmResourceBlob blob =
      HeapAsmResourceBlob::allocate(type.getNumElements() * bytes, bytes);
  llvm::fill(blob.getMutableData(), 0);
  if (bytes == 4)
    layOut<uint32_t>(matrix, panel, blob.getMutableData());
  else
    layOut<uint16_t>(matrix, panel, blob.getMutableData());
  return DenseResourceElementsAttr::get(type, "panels", std::move(blob));
}

/// Erases the constant behind `weights`, unless something else reads it.
void eraseIfUnused(Value weights) {
  Operation *op = weights.getDefiningOp();
  if (!op->use_empty())
    return;
  Value source = op->getNumOperands() ? op->getOperand(0) : Value();
  op->erase();
  if (source)
    eraseIfUnused(source);
}

struct PackWeights : impl::PackWeightsPassBase<PackWeights> {
  void runOnOperation() override {
    FailureOr<Target> target = Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    // Layers may share weights. The key has the orientation and the format.
    DenseMap<std::tuple<Value, int, int64_t>, TypedAttr> known;
    SmallVector<ProductOp> products;
    getOperation().walk([&](ProductOp op) {
      if (!op.getPacked() && llvm::all_of(op.getWeights(), cpu::isPackable))
        products.push_back(op);
    });
    for (ProductOp op : products) {
      Builder b(op.getLoc(), op);
      cpu::PanelShape panel(op, cpu::Simd::of(*target));
      for (OpOperand &use : op.getWeightsMutable()) {
        Value weights = use.get();
        bool transposed = op.getTransposeWeights();
        TypedAttr &packed =
            known[{weights, transposed, panel.format.elements()}];
        if (!packed)
          packed = pack(weights, transposed, panel);
        use.set(arith::ConstantOp::create(b, packed));
        eraseIfUnused(weights);
      }
      op.setPacked(true);
      op.setTransposeWeights(false);
    }
  }
};

} // namespace

bool cpu::isPackable(Value weights) {
  return findConstant(weights).has_value();
}

} // namespace attn
