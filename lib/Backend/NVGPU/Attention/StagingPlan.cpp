#include "lib/Backend/NVGPU/Attention/StagingPlan.h"

#include "dialect/Axes.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// What a value of a region depends on, within one tile.
struct Dependence {
  bool score = false, key = false, query = false, head = false, table = false;
  /// If set, the value is `key · k + query · q` plus a function of their
  /// difference. The sum may wrap around, so only additions carry it on.
  std::optional<std::pair<int64_t, int64_t>> slopes = std::pair(0, 0);

  bool isOnDiagonals() const {
    return slopes && slopes->first == -slopes->second;
  }
};

class RegionTerms {
public:
  RegionTerms(PartialOp op, Region &region);

  /// The largest terms that a stage could hold.
  SmallVector<std::pair<Value, Stage::Kind>>
  findCandidates(ArrayRef<Value> skipped) const;
  /// The reads that the result needs, but for those inside `staged` terms.
  SmallVector<Value> findReads(ArrayRef<Value> staged, bool byKey) const;

private:
  Dependence combine(Operation &op) const;
  std::optional<Stage::Kind> classify(Value value) const;
  /// Visits the result, and the operands of each value that `visit` accepts.
  void walkUp(function_ref<bool(Value)> visit) const;

  Region &region;
  bool isScore, hasHeads;
  Value key;
  DenseMap<Value, Dependence> known;
};

} // namespace

RegionTerms::RegionTerms(PartialOp op, Region &region)
    : region(region), isScore(&region == &op.getScore()),
      hasHeads(op.getHeads()) {
  if (region.empty())
    return;
  auto coordinates = region.getArguments().drop_back(op.getCaptures().size());
  key = coordinates.back();
  known[key] = {.key = true, .slopes = std::pair(1, 0)};
  known[atRows(coordinates)] = {.query = true, .slopes = std::pair(0, 1)};
  if (hasHeads)
    known[atHeads(coordinates)] = {.head = true};
  if (isScore)
    known[region.getArgument(0)] = {.score = true};
  for (Operation &inner : region.front())
    for (Value result : inner.getResults()) {
      Dependence dependence = combine(inner);
      known[result] = dependence;
    }
}

Dependence RegionTerms::combine(Operation &op) const {
  Dependence all{.table = isa<ReadOp>(op)};
  for (Value operand : op.getOperands()) {
    Dependence part = known.lookup(operand);
    all.score |= part.score;
    all.key |= part.key;
    all.query |= part.query;
    all.head |= part.head;
    all.table |= part.table;
    if (!part.isOnDiagonals())
      all.slopes.reset();
  }
  if (all.slopes)
    return all;
  // A coordinate is the same number in any wider type.
  if (isa<arith::ExtSIOp, arith::IndexCastOp>(op) &&
      isa<BlockArgument>(op.getOperand(0)))
    all.slopes = known.lookup(op.getOperand(0)).slopes;
  if (isa<arith::AddIOp, arith::SubIOp>(op)) {
    auto lhs = known.lookup(op.getOperand(0)).slopes;
    auto rhs = known.lookup(op.getOperand(1)).slopes;
    int64_t sign = isa<arith::AddIOp>(op) ? 1 : -1;
    constexpr int64_t steepest = 16;
    if (lhs && rhs && std::abs(lhs->first) + std::abs(lhs->second) < steepest)
      all.slopes = {lhs->first + sign * rhs->first,
                    lhs->second + sign * rhs->second};
  }
  return all;
}

std::optional<Stage::Kind> RegionTerms::classify(Value value) const {
  Dependence own = known.lookup(value);
  Type type = value.getType();
  if (own.score || !own.key ||
      (!type.isIndex() && !llvm::is_contained({1U, 8U, 16U, 32U, 64U},
                                              type.getIntOrFloatBitWidth())))
    return std::nullopt;
  // Arithmetic on coordinates is as cheap as a load, unless it ends in floats.
  bool isCostly = own.table || (isScore && isa<FloatType>(type));
  if (isCostly && !own.query && !own.head)
    return Stage::Keys;
  if (isCostly && own.isOnDiagonals() && !hasHeads)
    return Stage::Diagonals;
  auto read = value.getDefiningOp<ReadOp>();
  if (read && read.getIndices().back() == key &&
      llvm::none_of(read.getIndices().drop_back(),
                    [&](Value index) { return known.lookup(index).key; }))
    return Stage::Rows;
  return std::nullopt;
}

void RegionTerms::walkUp(function_ref<bool(Value)> visit) const {
  if (region.empty())
    return;
  SetVector<Value> reached;
  reached.insert(region.front().getTerminator()->getOperand(0));
  for (size_t i = 0; i < reached.size(); ++i)
    if (Operation *op = reached[i].getDefiningOp(); op && visit(reached[i]))
      reached.insert_range(op->getOperands());
}

SmallVector<std::pair<Value, Stage::Kind>>
RegionTerms::findCandidates(ArrayRef<Value> skipped) const {
  SmallVector<std::pair<Value, Stage::Kind>> found;
  walkUp([&](Value value) {
    if (llvm::is_contained(skipped, value))
      return false;
    std::optional<Stage::Kind> kind = classify(value);
    if (kind)
      found.emplace_back(value, *kind);
    return !kind;
  });
  return found;
}

SmallVector<Value> RegionTerms::findReads(ArrayRef<Value> staged,
                                          bool byKey) const {
  SmallVector<Value> found;
  walkUp([&](Value value) {
    if (llvm::is_contained(staged, value))
      return false;
    Dependence own = known.lookup(value);
    bool matches =
        value.getDefiningOp<ReadOp>() && (own.key || own.score) == byKey;
    if (matches)
      found.push_back(value);
    return !matches;
  });
  return found;
}

/// Whether a value of the score region and one of the mask region are the same.
static bool isSameTerm(Value inScore, Value inMask, int depth = 4) {
  Operation *lhs = inScore.getDefiningOp(), *rhs = inMask.getDefiningOp();
  if (!lhs && !rhs)
    return cast<BlockArgument>(inScore).getArgNumber() ==
           cast<BlockArgument>(inMask).getArgNumber() + 1;
  auto areSame = [&](Value x, Value y) {
    return success(isSameTerm(x, y, depth - 1));
  };
  return lhs && rhs && depth > 0 && lhs->getNumResults() == 1 &&
         OperationEquivalence::isEquivalentTo(
             lhs, rhs, areSame, nullptr, OperationEquivalence::IgnoreLocations);
}

/// The operands of the tree of `Op`s that gives a region's result.
template <typename Op>
static SetVector<Value> findOperands(Region &region) {
  SetVector<Value> found;
  if (!region.empty())
    found.insert(region.front().getTerminator()->getOperand(0));
  for (size_t i = 0; i < found.size(); ++i)
    if (auto op = found[i].getDefiningOp<Op>())
      found.insert_range(op->getOperands());
  return found;
}

static SmallVector<Value> findImplied(PartialOp op) {
  SetVector<Value> terms = findOperands<arith::AddFOp>(op.getScore());
  return llvm::filter_to_vector(
      findOperands<arith::AndIOp>(op.getMask()), [&](Value condition) {
        auto test = condition.getDefiningOp<arith::CmpFOp>();
        return test && !op.getUnnormalized() &&
               test.getPredicate() == arith::CmpFPredicate::UNE &&
               matchPattern(test.getRhs(), m_NegInfFloat()) &&
               llvm::any_of(terms, [&](Value term) {
                 return isSameTerm(term, test.getLhs());
               });
      });
}

static Stage makeStage(Stage::Kind kind, Type type, const TileShape &shape) {
  Stage stage{.kind = kind, .stored = storageOf(type), .length = shape.keyTile};
  if (kind == Stage::Diagonals)
    stage.length += shape.rowsPerWarp() - 1;
  if (kind != Stage::Rows)
    stage.length = static_cast<int>(llvm::alignTo(stage.length, warpSize));
  int rows = kind == Stage::Rows ? shape.rowsPerWarp() : 1;
  stage.warpBytes =
      SwizzledLayout{rows, stage.length * stage.elementBytes()}.size();
  return stage;
}

StagingPlan::StagingPlan(PartialOp op, const Chip &chip) {
  TileShape shape(op);
  sharedBytes = shape.sharedBytes();
  auto add = [&](Value term, Stage::Kind kind, Value Stage::*place) {
    Stage stage = makeStage(kind, term.getType(), shape);
    stage.*place = term;
    stage.offset = sharedBytes;
    int end = sharedBytes + shape.warps * stage.warpBytes;
    if (std::cmp_greater(end, chip.sharedBytes))
      return;
    sharedBytes = end;
    stages.push_back(stage);
  };

  RegionTerms score(op, op.getScore()), mask(op, op.getMask());
  for (auto [term, kind] : score.findCandidates({}))
    add(term, kind, &Stage::inScore);
  implied = findImplied(op);
  for (auto [term, kind] : mask.findCandidates(implied)) {
    auto *twin = llvm::find_if(stages, [&](const Stage &stage) {
      return stage.inScore && !stage.inMask && isSameTerm(stage.inScore, term);
    });
    if (twin == stages.end())
      add(term, kind, &Stage::inMask);
    else
      twin->inMask = term;
  }
  rowTerms = score.findReads({}, /*byKey=*/false);
  auto staged = llvm::map_to_vector(stages, std::mem_fn(&Stage::inMask));
  staged.append(implied);
  maskGathers = !mask.findReads(staged, /*byKey=*/true).empty();
}

} // namespace attn::nvgpu
