#include "lib/Fusion/Retention/FuseRetention.h"

#include "lib/Backend/Shared/Chunks.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/Retention/Epilogue.h"
#include "lib/Fusion/Retention/FindDecay.h"
#include "lib/Fusion/Retention/RowSums.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/Analysis/TopologicalSortUtils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

static int64_t sizeIn(const View &view, int64_t fromEnd) {
  return Extent(view.tensor, view.layout.end()[fromEnd]).staticSize();
}

static bool isSameView(const View &lhs, const View &rhs) {
  return lhs.tensor == rhs.tensor && lhs.layout == rhs.layout;
}

/// A size in terms of the graph's inputs, where it can be compared with others.
static Expr resolveSize(Builder &b, Extent extent) {
  Expr size = sizeOf(b, extent);
  auto dim = size.value().getDefiningOp<tensor::DimOp>();
  auto source = dim ? dyn_cast<OpResult>(dim.getSource()) : OpResult();
  if (!source)
    return size;
  Operation *op = source.getOwner();
  int64_t dimension = *dim.getConstantIndex();
  if (isElementwiseOnTensors(op))
    return resolveSize(b, {op->getOperands().back(), dimension});
  ReifiedRankedShapedTypeDims shapes;
  if (failed(reifyResultShapes(b, op, shapes)))
    return size;
  Value reified = getValueOrCreateConstantIndexOp(
      b, b.getLoc(), shapes[source.getResultNumber()][dimension]);
  dim = reified.getDefiningOp<tensor::DimOp>();
  if (!dim || dim.getSource() == source)
    return {b, reified};
  return resolveSize(b, {dim.getSource(), *dim.getConstantIndex()});
}

/// Whether `to` is computed from the result of `from`.
static bool reaches(Operation *from, Value to) {
  return findDependents(from).contains(to.getDefiningOp());
}

/// Whether the pointwise ops that end in `weights` include an attn.decay.
static bool isDecayed(Value weights) {
  SetVector<Value> chain;
  chain.insert(weights);
  for (size_t next = 0; next < chain.size();) {
    Operation *op = chain[next++].getDefiningOp();
    if (isa_and_present<DecayOp>(op))
      return true;
    if (op && isPointwise(op))
      chain.insert_range(op->getOperands());
  }
  return false;
}

/// The Q Kᵀ that `product` weighs its right side by. Two projections with an
/// activation between them look the same, but for their right sides: weights
/// are constant, or shared by a batch. An attn.decay leaves no doubt.
static MatmulOp findDots(MatmulOp product) {
  auto isData = [&](Value operand) {
    View view = viewOf(operand, /*transposed=*/false, nullptr);
    return !matchPattern(view.tensor, m_Constant()) &&
           (view.layout.size() > 2 || product.getType().getRank() == 2);
  };
  for (MatmulOp dots : findProductsBehind(product.getLhs())) {
    View key = viewOf(dots.getRhs(), !dots.getTransposeRhs(), nullptr);
    bool looksRight = !product.getTransposeRhs() && isData(product.getRhs()) &&
                      key.layout.back() > key.layout.end()[-2] &&
                      isData(dots.getRhs());
    if ((looksRight || isDecayed(product.getLhs())) &&
        dots.getType().getShape().take_back(2) ==
            product.getLhs().getType().getShape().take_back(2))
      return dots;
  }
  return {};
}

namespace {

/// Fuses one product of weights and values.
class Fuser {
public:
  /// Without `dots`, the weights are D alone.
  Fuser(MatmulOp dots, MatmulOp product, const Target &target);

  llvm::Error run();

private:
  Value getDots() { return dots ? Value(dots) : Value(); }
  llvm::Error checkTypes();
  llvm::Error checkGpuWidths();
  void restoreDecay();
  llvm::Expected<AttentionOp> createAttention();
  void fuseQuadratic(AttentionOp op);
  void fuseLinear(AttentionOp op, CausalDecay &decay, const ChunkShape &shape);

  bool isOwnState(Value state, Value gamma, const CausalDecay &decay);
  Value matchRead(const CausalDecay &decay, double &readScale);
  void matchUpdate(const CausalDecay &decay, double &keyScale);
  void replace(Operation *fused, EpilogueBuilder &epilogue);

  MatmulOp dots, product;
  Value weights;
  const Target &target;
  Builder b;
  /// The constant factors of Q and K.
  double scale = 1;
  View query, key, value;
  /// The sizes of the product.
  Exprs sizes;
  /// Either may be null.
  ReadStateOp read;
  UpdateStateOp update;
};

} // namespace

Fuser::Fuser(MatmulOp dots, MatmulOp product, const Target &target)
    : dots(dots), product(product), weights(product.getLhs()), target(target),
      b(dots ? dots.getLoc() : product.getLoc(), product),
      query(dots ? viewOf(dots.getLhs(), /*transposed=*/false, &scale)
                 : View(createOnes(b, {product.getLhs(), -2}, b.getF32Type()))),
      key(dots ? viewOf(dots.getRhs(), !dots.getTransposeRhs(), &scale)
               : View(product.getRhs())),
      value(viewOf(product.getRhs(), product.getTransposeRhs(), nullptr)) {}

llvm::Error Fuser::checkTypes() {
  SmallVector<Type> types;
  for (Value tensor : SmallVector<Value>{query.tensor, key.tensor, value.tensor,
                                         product.getLhs(), product})
    types.push_back(getElementTypeOrSelf(tensor));
  if (llvm::any_of(types, llvm::IsaPred<Float64Type>) ||
      (dots && dots.getType().getElementType().isF64()))
    return llvm::createStringError(
        "fused kernels compute in f32, and this retention is in f64");
  if (!llvm::all_equal(ArrayRef(types).take_front(3)))
    return llvm::createStringError("Q, K and V differ in element type");
  return llvm::Error::success();
}

llvm::Error Fuser::checkGpuWidths() {
  if (target.gpu)
    for (auto [view, name] :
         {std::pair(&query, "Q"), {&key, "K"}, {&value, "V"}})
      if (llvm::Error error = checkGpuWidth(*view, name))
        return error;
  return llvm::Error::success();
}

/// A graph for exactly one token shows no decay, since that token has no age.
/// It gets the decay of its state, on scores whose sizes are left open.
void Fuser::restoreDecay() {
  SmallVector<int64_t> shape(product.getLhs().getType().getShape());
  if (!dots || shape.back() != 1 || shape.end()[-2] != 1)
    return;
  auto isOf = [](Value operand, const View &view) {
    double ignored = 1;
    return isSameView(viewOf(operand, /*transposed=*/false, &ignored), view);
  };
  Value gamma;
  for (ReadStateOp op : product->getBlock()->getOps<ReadStateOp>())
    gamma = isOf(op.getQuery(), query) ? op.getGamma() : gamma;
  for (UpdateStateOp op : product->getBlock()->getOps<UpdateStateOp>())
    gamma = !gamma && isOf(op.getKey(), key) ? op.getGamma() : gamma;
  if (!gamma)
    return;
  shape.back() = shape.end()[-2] = ShapedType::kDynamic;
  weights = tensor::CastOp::create(b, product.getLhs().getType().clone(shape),
                                   weights);
  weights = DecayOp::create(b, weights, gamma, Alignment::TopLeft);
}

/// The quadratic form, so far with no epilogue and no user.
llvm::Expected<AttentionOp> Fuser::createAttention() {
  int64_t rank = product.getType().getRank();
  Region score;
  Scalarizer scalarizer(b, score, getDots(), rank);
  Expr weight =
      scalarizer.elementOf(weights, scalarizer.getCoordinates()).toF32();
  YieldOp::create(weight.builder(),
                  (dots ? weight : weight * scalarizer.getArgument()).value());
  if (dots)
    if (llvm::Error error = checkCaptures(dots, scalarizer.getCaptures()))
      return error;

  for (int64_t i : llvm::seq(rank)) {
    int64_t declared = product.getType().getDimSize(i);
    sizes.push_back(ShapedType::isStatic(declared)
                        ? indexConstant(b, declared)
                        : resolveSize(b, product.getSourceOf(i)));
  }
  Value output = createEmpty(b, product.getType(), sizes);
  auto op =
      AttentionOp::create(b, query.tensor, key.tensor, value.tensor, output);
  op.getCapturesMutable().assign(scalarizer.getCaptures());
  op.setScale(APFloat(scale));
  op.setQueryLayoutAttr(query.getLayoutAttr());
  op.setKeyLayoutAttr(key.getLayoutAttr());
  op.setValueLayoutAttr(value.getLayoutAttr());
  op.setUnnormalized(true);
  op.getScore().takeBody(score);
  widenFloats(op.getScore(), b.getF32Type());
  simplifyRegions(op);
  peelZeros(op);
  return op;
}

void Fuser::replace(Operation *fused, EpilogueBuilder &epilogue) {
  Value last = epilogue.getLast();
  b.setInsertionPointAfter(fused);
  absorbLocations(fused, last);
  last.replaceAllUsesWith(epilogue.reshape(fused->getResult(0)));
  if (update)
    update.replaceAllUsesWith(b.createOrFold<tensor::CastOp>(
        update.getType(),
        convertFloats(b, fused->getResult(1), getElementTypeOrSelf(update))));
  // A gate, say, may be computed after the product.
  sortTopologically(fused->getBlock());
}

void Fuser::fuseQuadratic(AttentionOp op) {
  absorbScale(op);
  simplifyRegions(op);
  EpilogueBuilder epilogue(b, product, sizes);
  epilogue.absorbReaders(/*hasWholeRows=*/true);
  Value output = epilogue.createOutput();
  op.getOutputsMutable().assign(output);
  op.getResult(0).setType(output.getType());
  op.setOutputLayoutAttr(epilogue.getLayout());
  epilogue.finish(op.getEpilogue(), op.getEpilogueCapturesMutable());
  if (epilogue.hasNorm())
    emitRemark(op.getLoc()) << "takes the norm within the same kernel";
  replace(op, epilogue);
}

/// Whether a state with this γ is the one that the kernel keeps.
bool Fuser::isOwnState(Value state, Value gamma, const CausalDecay &decay) {
  auto type = cast<ShapedType>(state.getType());
  ArrayRef<int64_t> batch = product.getType().getShape().drop_back(2);
  if (decay.hasOffset() || type.getElementType().isF64() ||
      type.getShape().drop_back(2) != batch || product.getGrouped() ||
      dots.getGrouped())
    return false;
  // The op's own γ passes through arithmetic that `hasBase` does not know.
  auto isDecayOp = [&](Operation *user) {
    auto op = dyn_cast<DecayOp>(user);
    return op && (op.getResult() == weights || reaches(op, weights)) &&
           reaches(dots, op) && op.getGamma() == gamma;
  };
  return decay.hasBase(gamma) ||
         (decay.isOnePower() && llvm::any_of(gamma.getUsers(), isDecayOp));
}

/// Finds product + read_state(Q). Returns that sum, or else the product.
Value Fuser::matchRead(const CausalDecay &decay, double &readScale) {
  auto sum = dyn_cast_if_present<arith::AddFOp>(findOnlyReader(product));
  if (!sum || !dots || !decay.getDiagonal())
    return product;
  Value other = sum.getOperand(sum.getLhs() == product);
  double factor = 1;
  if (auto op = other.getDefiningOp<ScaleOp>();
      op && op.getConstant() &&
      tryScale(factor, op.getConstant()->convertToDouble()))
    other = op.getInput();
  auto op = other.getDefiningOp<ReadStateOp>();
  if (!op || !isOwnState(op.getState(), op.getGamma(), decay) ||
      reaches(product, op) ||
      !isSameView(viewOf(op.getQuery(), /*transposed=*/false, &factor), query))
    return product;
  read = op;
  readScale = factor;
  return sum;
}

/// Finds an update_state(K, V) from the state that is read.
void Fuser::matchUpdate(const CausalDecay &decay, double &keyScale) {
  for (UpdateStateOp op : product->getBlock()->getOps<UpdateStateOp>()) {
    double factor = 1;
    if (dots && !op->use_empty() &&
        op.getState() == (read ? read.getState() : nullptr) &&
        isOwnState(op, op.getGamma(), decay) && !reaches(op, product) &&
        isSameView(viewOf(op.getKey(), /*transposed=*/false, &factor), key) &&
        isSameView(viewOf(op.getValue(), /*transposed=*/false, nullptr),
                   value)) {
      update = op;
      keyScale = factor;
      return;
    }
  }
}

void Fuser::fuseLinear(AttentionOp op, CausalDecay &decay,
                       const ChunkShape &shape) {
  // The scores' scale is shared between K, where the state takes it too, and
  // the finished row.
  double whole = scale * decay.getDiagonal().value_or(1), rowScale = 1;
  Value start = matchRead(decay, rowScale);
  double keyScale = whole / rowScale, wanted = keyScale;
  matchUpdate(decay, wanted);
  if (!read) {
    rowScale = update ? whole / wanted : 1;
    keyScale = wanted;
  } else if (std::abs(wanted / keyScale - 1) > 0x1p-22) {
    update = nullptr;
  }

  Expr offset = decay.emitOffset(b);
  EpilogueBuilder epilogue(b, start, sizes);
  epilogue.scale(rowScale);
  if (!decay.getDiagonal())
    epilogue.scaleAsOnDiagonal(getDots(), weights, offset);
  epilogue.absorbReaders(/*hasWholeRows=*/shape.slices == 1);
  if (update && reaches(update, epilogue.getLast()))
    update = nullptr;

  SmallVector<Value> outputs = {epilogue.createOutput()};
  if (update) {
    Exprs state = sizes;
    state.end()[-2] = sizeOf(b, {key.tensor, key.layout.back()});
    outputs.push_back(tensor::EmptyOp::create(
        b, getAsOpFoldResult(unwrap(state)), b.getF32Type()));
  }
  auto retention = RetentionOp::create(
      b, ValueRange(outputs).getTypes(), query.tensor, key.tensor, value.tensor,
      read ? convertFloats(b, read.getState(), b.getF32Type()) : Value(),
      offset, op.getCaptures(), ValueRange(), outputs,
      b.getF64FloatAttr(keyScale), query.getLayoutAttr(), key.getLayoutAttr(),
      value.getLayoutAttr(), epilogue.getLayout());
  decay.moveInto(retention.getDecay());
  op.erase();
  epilogue.finish(retention.getEpilogue(),
                  retention.getEpilogueCapturesMutable());
  dropUnusedCaptures(retention.getDecay(), retention.getCapturesMutable());

  emitRemark(b.getLoc()) << "fused into a retention in linear time"
                         << (read ? ", from a state" : "")
                         << (update ? ", to a state" : "");
  if (epilogue.hasNorm())
    emitRemark(b.getLoc()) << "takes the norm within the same kernel";
  replace(retention, epilogue);
}

llvm::Error Fuser::run() {
  if (llvm::Error error = checkTypes())
    return error;
  restoreDecay();
  llvm::Expected<AttentionOp> op = createAttention();
  if (!op)
    return op.takeError();
  b.setInsertionPoint(*op);

  std::optional<ChunkShape> shape =
      chooseChunks({.elementType = getElementTypeOrSelf(key.tensor),
                    .keyWidth = sizeIn(key, -1),
                    .valueWidth = sizeIn(value, -1)},
                   target);
  llvm::Expected<CausalDecay> decay = CausalDecay::find(*op);
  if (decay && shape) {
    fuseLinear(*op, *decay, *shape);
    return llvm::Error::success();
  }
  std::string why = decay ? "its state does not fit the chip"
                          : llvm::toString(decay.takeError());
  if (llvm::Error error = checkGpuWidths()) {
    op->erase();
    return error;
  }
  emitRemark(b.getLoc()) << "fused into one attention without softmax, in "
                            "quadratic time: "
                         << why;
  fuseQuadratic(*op);
  return llvm::Error::success();
}

SmallVector<MatmulOp> fuseRetentions(const Scope &scope, const Target &target,
                                     FusionReasons &reasons) {
  SmallVector<MatmulOp> products, firstProducts;
  scope.getModule().walk([&](MatmulOp op) {
    if (!op->use_empty())
      products.push_back(op);
  });
  DenseSet<Operation *> fused;
  for (MatmulOp product : products) {
    MatmulOp dots = findDots(product);
    if (!dots || fused.contains(dots))
      continue;
    firstProducts.push_back(dots);
    // Row sums go first: until then, they hold on to the scores.
    SmallVector<MatmulOp> sums = turnRowSumsIntoProducts(dots, product);
    for (MatmulOp sum : sums) {
      bool hasDots = llvm::is_contained(findProductsBehind(sum.getLhs()), dots);
      llvm::consumeError(Fuser(hasDots ? dots : nullptr, sum, target).run());
    }
    if (llvm::Error error = Fuser(dots, product, target).run()) {
      std::string &reason = reasons[dots.getLoc()];
      reason = llvm::toString(std::move(error));
      emitRemark(dots.getLoc()) << "not fused: " << reason;
    }
    fused.insert(product);
  }
  return firstProducts;
}

} // namespace attn
