// Lays constant weights out in panels, so that no call has to.

#include "attn/Passes.h"
#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/Product/Codes/PackCodes.h"
#include "lib/Backend/CPU/Product/Plan.h"
#include "lib/Backend/CPU/Product/Product.h"
#include "lib/Emit/WeightStore.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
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
  // A splat holds one element, and is better left that small.
  ArrayRef<char> bytes = getStoredBytes(value);
  if (bytes.empty())
    return std::nullopt;
  return ConstantMatrix{bytes.data(), sizes, {sizes[1], 1}};
}

// An element of `[k, n]` lies in [slab][word][column][element of the word].
// These give the two parts of its offset in the slab, now or in a kernel.

template <typename Index>
Index placeRow(const cpu::PanelShape &panel, Index k) {
  int64_t elements = panel.format.elements();
  return k / elements * (elements * panel.slabColumns) + k % elements;
}

template <typename Index>
Index placeColumn(const cpu::PanelShape &panel, Index column) {
  if (!panel.pairsVectors)
    return column * panel.format.elements();
  Index vector = column / panel.lanes, lane = column % panel.lanes;
  return (vector / 2 * panel.lanes + lane) * 2 + vector % 2;
}

/// Lays a `[k, n]` matrix out. What lies past it is 0.
class Packer {
public:
  Packer(const ConstantMatrix &matrix, const cpu::PanelShape &panel,
         Type element)
      : matrix(matrix), panel(panel), element(element),
        size(element.getIntOrFloatBitWidth() / 8),
        slabs(llvm::divideCeilSigned(matrix.sizes[1], panel.paddedColumns) *
              (panel.paddedColumns / panel.slabColumns)),
        slabElements(llvm::divideCeilSigned(matrix.sizes[0],
                                            panel.kernel.stepElements()) *
                     panel.kernel.stepElements() * panel.slabColumns) {}

  ShapedType getType() const {
    return RankedTensorType::get({slabs, slabElements}, element);
  }

  /// Hands over some slabs at a time.
  void operator()(PieceSink sink) const {
    int64_t slabBytes = slabElements * size;
    int64_t most = llvm::divideCeilSigned(kPieceBytes, slabBytes);
    int64_t rows =
        kPieceBytes / std::max(std::abs(matrix.strides[0]) * size, size) + 1;
    std::vector<char> piece;
    for (int64_t slab = 0; slab < slabs; slab += most) {
      int64_t count = std::min(most, slabs - slab);
      piece.resize(count * slabBytes);
      std::memset(piece.data(), 0, piece.size());
      Range columns = {
          slab * panel.slabColumns,
          std::min((slab + count) * panel.slabColumns, matrix.sizes[1])};
      for (int64_t k = 0; k < matrix.sizes[0]; k += rows) {
        Range block = {k, std::min(k + rows, matrix.sizes[0])};
        if (size == 4)
          layOut<uint32_t>(block, columns, piece.data());
        else
          layOut<uint16_t>(block, columns, piece.data());
      }
      sink(piece);
    }
  }

private:
  struct Range {
    int64_t begin, end;
  };

  const char *locate(int64_t k, int64_t column) const {
    return matrix.data +
           (k * matrix.strides[0] + column * matrix.strides[1]) * size;
  }

  template <typename Bits>
  void layOut(Range rows, Range columns, char *slab) const {
    if (columns.begin >= columns.end)
      return;
    int64_t width = panel.slabColumns, step = matrix.strides[1] * size;
    auto offsets = llvm::map_to_vector(llvm::seq(width), [&](int64_t column) {
      return placeColumn(panel, column) * size;
    });
    const int64_t *places = offsets.data();
    for (int64_t first = columns.begin; first < columns.end; first += width) {
      int64_t count = std::min(width, columns.end - first);
      for (int64_t k = rows.begin; k < rows.end; ++k) {
        const char *from = locate(k, first);
        char *to = slab + placeRow(panel, k) * size;
        for (int64_t i = 0; i < count; ++i)
          std::memcpy(to + places[i], from + i * step, sizeof(Bits));
      }
      slab += slabElements * size;
    }
    auto [low, high] = std::minmax({locate(rows.begin, columns.begin),
                                    locate(rows.end - 1, columns.end - 1)});
    dropPages(element.getContext(), {low, high + size});
  }

  ConstantMatrix matrix;
  cpu::PanelShape panel;
  Type element;
  /// The bytes of an element.
  int64_t size;
  int64_t slabs, slabElements;
};

TypedAttr pack(Value weights, bool transposed, const cpu::PanelShape &panel) {
  ConstantMatrix matrix = *findConstant(weights);
  if (transposed) {
    std::swap(matrix.sizes[0], matrix.sizes[1]);
    std::swap(matrix.strides[0], matrix.strides[1]);
  }
  Packer packer(matrix, panel, getElementTypeOrSelf(weights));
  return computeWeight(packer.getType(), "panels", packer);
}

/// If all that is left of the uses of `weights` is to look elements up, as with
/// tied embeddings, finds those in the panels.
void lookUpInPanels(Value weights, TypedAttr packed, bool transposed,
                    const cpu::PanelShape &panel) {
  if (weights.use_empty() ||
      !llvm::all_of(weights.getUsers(), llvm::IsaPred<tensor::ExtractOp>))
    return;
  Builder outside(weights.getLoc(), weights.getDefiningOp());
  Value slabs = arith::ConstantOp::create(outside, packed);
  for (Operation *user : llvm::to_vector(weights.getUsers())) {
    Builder b(user->getLoc(), user);
    Exprs at = wrap(b, cast<tensor::ExtractOp>(user).getIndices());
    Expr k = at[transposed], column = at[!transposed];
    Expr slab = column / panel.slabColumns, row = placeRow(panel, k);
    Expr offset = row + placeColumn(panel, column % panel.slabColumns);
    user->setOperands({slabs, slab.value(), offset.value()});
  }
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
    cpu::packCodes(getOperation());
    // Layers may share weights. The key has the orientation and the format.
    DenseMap<std::tuple<Value, int, int64_t>, TypedAttr> known;
    SmallVector<ProductOp> products;
    getOperation().walk([&](ProductOp op) {
      if (!op.getPacked() && !op.hasLoads() &&
          llvm::all_of(op.getWeights(), cpu::isPackable))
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
        if (staysOutside(packed))
          lookUpInPanels(weights, packed, transposed, panel);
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
