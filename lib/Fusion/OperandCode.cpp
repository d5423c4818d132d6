#include "lib/Fusion/OperandCode.h"

#include "dialect/Loads.h"
#include "dialect/Marks.h"
#include "dialect/Shapes.h"
#include "lib/Fusion/ScalarRegions.h"
#include "lib/Sizes/FunctionSizes.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"

using namespace mlir;

namespace attn {

static constexpr size_t kMostOps = 192;
/// A block whose size is not known has at least so many elements.
static constexpr double kSmallestBlock = 8;

static bool isNumberOfOneByte(Type type) {
  type = getElementTypeOrSelf(type);
  return type.isIntOrFloat() && type.getIntOrFloatBitWidth() <= 8 &&
         !type.isInteger(1);
}

static bool quantizes(Operation *op) {
  return isNumberOfOneByte(op->getResult(0).getType()) &&
         op->walk([](Operation *inner) {
             return WalkResult(
                 failure(llvm::any_of(inner->getOperandTypes(), [](Type type) {
                   return isa<FloatType>(getElementTypeOrSelf(type)) &&
                          !isNumberOfOneByte(type);
                 })));
           }).wasInterrupted();
}

/// Whether `op` gives 16-bit floats that numbers are quantised with. A region
/// would compute them again without their rounding, and so restore those
/// numbers with another scale.
static bool roundsScales(Operation *op) {
  Type element = getElementTypeOrSelf(op->getResult(0));
  if (!element.isF16() && !element.isBF16())
    return false;
  SetVector<Operation *> reached;
  reached.insert(op);
  for (size_t i = 0; i < reached.size(); ++i)
    for (Operation *user : reached[i]->getUsers()) {
      if (isa<tensor::ExtractOp>(user))
        user = user->getParentOp();
      if (!isPointwise(user))
        continue;
      if (quantizes(user))
        return true;
      reached.insert(user);
    }
  return false;
}

static bool isCostly(Operation *op) {
  return isa<Pointwise>(op)
             ? !isa<ScaleOp>(op)
             : op->walk([](Operation *inner) {
                   return WalkResult(failure(
                       isa<math::MathDialect>(inner->getDialect()) &&
                       !isa<math::AbsFOp, math::FmaOp, math::CopySignOp>(
                           inner)));
                 }).wasInterrupted();
}

static bool isInlined(Operation *op) {
  if (auto concat = dyn_cast<tensor::ConcatOp>(op))
    return hasFilledParts(concat);
  return isPointwise(op) && !quantizes(op) && !roundsScales(op) &&
         !isCostly(op) && !getComputeType(op).isF64();
}

OperandCode::OperandCode(Builder &outer, const View &matrix)
    : outer(outer), matrix(matrix),
      code(outer, region, Value(), matrix.layout.size()) {
  code.inlines = [this](Operation *op) {
    bool inlined =
        isInlined(op) && !llvm::hasNItemsOrMore(region.front(), kMostOps);
    joins |= inlined && isa<tensor::ConcatOp>(op);
    return inlined;
  };
  code.opens = [](Value tensor) {
    Operation *op = tensor.getDefiningOp();
    return op && (isa<PagedOp>(op) || isInlined(op));
  };
  code.supplies = [this](Operation *op,
                         Scalarizer::Point at) -> std::optional<Expr> {
    auto paged = dyn_cast<PagedOp>(op);
    if (!paged)
      return std::nullopt;
    Expr rows = max(code.size(paged.getCache(), 2), 1);
    Expr page = code.elementOf(paged.getTable(), {at[0], at[2] / rows});
    return code.elementOf(paged.getCache(),
                          {page.toIndex(), at[1], at[2] % rows, at[3]});
  };
  element = elementOf(matrix);
}

Expr OperandCode::elementOf(const View &view) {
  return code.elementOf(view.tensor,
                        applyPermutation(code.getCoordinates(),
                                         invertPermutationVector(view.layout)));
}

bool OperandCode::isCheap() {
  return !llvm::hasNItemsOrMore(region.front(), kMostOps);
}

/// About how far `index` moves with each step of `coordinate`, up to 1.
double OperandCode::findRate(Value index, Value coordinate) {
  Operation *op = index.getDefiningOp();
  if (!op)
    return index == coordinate ? 1 : 0;
  if (auto known = rates.find({index, coordinate}); known != rates.end())
    return known->second;
  double rate = 0;
  for (Value operand : op->getOperands())
    rate = std::max(rate, findRate(operand, coordinate));
  if (isa<arith::DivSIOp, arith::DivUIOp, arith::FloorDivSIOp>(op))
    rate /= std::max(asNumber(op->getOperand(1)).value_or(kSmallestBlock), 1.0);
  else if (isa<arith::ShRSIOp, arith::ShRUIOp>(op))
    rate /= std::exp2(asNumber(op->getOperand(1)).value_or(0));
  return rates[{index, coordinate}] = rate;
}

bool OperandCode::isNarrower() {
  DenseSet<Value> codes;
  double widest = 0;
  for (Operation &op : region.front()) {
    auto read = dyn_cast<ReadOp>(op);
    bool usesCode = llvm::any_of(
        op.getOperands(), [&](Value value) { return codes.contains(value); });
    if (usesCode || (read && isNumberOfOneByte(read.getType())))
      codes.insert_range(op.getResults());
    // A list that bytes index is a code book, which stays in the cache.
    if (!read || (usesCode && read.getIndices().size() == 1))
      continue;
    double bits = read.getType().isIndex()
                      ? 64
                      : std::max(read.getType().getIntOrFloatBitWidth(), 8U);
    for (Expr coordinate : code.getCoordinates().take_back(2))
      bits *= findRate(read, coordinate);
    widest = std::max(widest, bits);
  }
  return widest > 0 && widest < element.type().getIntOrFloatBitWidth();
}

bool OperandCode::isGathered() {
  DenseSet<Value> isData;
  Value column = code.getCoordinates().back();
  bool found = false;
  for (Operation &op : region.front()) {
    bool usesData = llvm::any_of(
        op.getOperands(), [&](Value value) { return isData.contains(value); });
    auto read = dyn_cast<ReadOp>(op);
    // An index for each element would leave no row to load at once.
    if (read ? findRate(read, column) == 0 : usesData)
      isData.insert_range(op.getResults());
    found |= read && usesData && findRate(read, column) > 0;
  }
  return found;
}

bool OperandCode::beginsWith(const View &other) {
  Value own = element, wanted = elementOf(other);
  int64_t width = other[kColumns].staticSize();
  // A join takes its later parts where `column − width ≥ 0`.
  auto isPastOther = [&](Value condition) {
    auto test = condition.getDefiningOp<arith::CmpIOp>();
    if (!test || test.getPredicate() != arith::CmpIPredicate::sge ||
        asNumber(test.getRhs()) != 0.0)
      return false;
    double before = 0;
    Value position = test.getLhs();
    while (auto rest = position.getDefiningOp<arith::SubIOp>()) {
      before += asNumber(rest.getRhs()).value_or(-INFINITY);
      position = rest.getLhs();
    }
    return position == code.getCoordinates().back().value() && width > 0 &&
           before >= double(width);
  };
  for (auto choice = own.getDefiningOp<arith::SelectOp>();
       own != wanted && choice && isPastOther(choice.getCondition());
       choice = own.getDefiningOp<arith::SelectOp>())
    own = choice.getFalseValue();
  return own == wanted;
}

Value OperandCode::createPlaceholder() const {
  auto extents = llvm::map_to_vector(llvm::seq(std::ssize(matrix.layout)),
                                     [&](int64_t i) { return matrix[i]; });
  return attn::createPlaceholder(outer, extents, element.type());
}

Region &OperandCode::finish() {
  Builder &b = element.builder();
  YieldOp::create(b, element.toF32().value());
  // attn-check-shapes has seen to the indices of all elements that are used.
  for (ReadOp read : region.getOps<ReadOp>())
    read->setAttr(kClampAttr, b.getUnitAttr());
  region.eraseArgument(0);
  return region;
}

/// `size`, and those that the checks in `block` require to equal it.
static SmallVector<Size> findEqualSizes(FunctionSizes &sizes, Size size,
                                        Block &block) {
  SmallVector<std::pair<Size, Size>> pairs;
  for (RequireOp require : block.getOps<RequireOp>())
    if (auto test = require.getCondition().getDefiningOp<arith::CmpIOp>();
        test && test.getPredicate() == arith::CmpIPredicate::eq &&
        test.getLhs().getType().isIndex())
      pairs.emplace_back(sizes.of(test.getLhs()), sizes.of(test.getRhs()));
  SmallVector<Size> equal = {std::move(size)};
  for (size_t i = 0; i < equal.size(); ++i)
    for (const auto &[x, y] : pairs)
      for (auto [known, other] : {std::pair(&x, &y), std::pair(&y, &x)})
        if (*known == equal[i] && !llvm::is_contained(equal, *other))
          equal.push_back(*other);
  return equal;
}

bool hasValueInKey(AttentionOp op) {
  View key = keyOf(op), value = valueOf(op);
  Builder b(op.getLoc(), op);
  if (key.layout.size() != value.layout.size() ||
      !OperandCode(b, key).beginsWith(value))
    return false;
  int64_t wide = key[kColumns].staticSize();
  int64_t narrow = value[kColumns].staticSize();
  FunctionSizes sizes;
  return narrow > 0 && narrow <= wide &&
         llvm::all_of(llvm::seq(std::ssize(key.layout) - 2), [&](int64_t i) {
           return llvm::is_contained(
               findEqualSizes(sizes, sizes.of(key[i]), *op->getBlock()),
               sizes.of(value[i]));
         });
}

} // namespace attn
