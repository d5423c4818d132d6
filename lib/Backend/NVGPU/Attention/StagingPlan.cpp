#include "lib/Backend/NVGPU/Attention/StagingPlan.h"

#include "dialect/NumberFormat.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Resources.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn::nvgpu {

Value Stage::termIn(Region &region) const {
  for (Value term : terms)
    if (term.getParentRegion() == &region)
      return term;
  return {};
}

/// The kind of stage that could hold a value.
static std::optional<Stage::Kind>
classify(const TileCode &code, const Dependences &dependences, Value value) {
  Dependence own = dependences.of(value);
  Type type = value.getType();
  if (own.score || !own.key || isFloat8(type) ||
      (!type.isIndex() && !llvm::is_contained({1U, 8U, 16U, 32U, 64U},
                                              type.getIntOrFloatBitWidth())))
    return std::nullopt;
  // Arithmetic on coordinates is as cheap as a load, unless it ends in floats.
  bool isCostly =
      own.reads > 0 || own.hasFunction ||
      (value.getParentRegion() != code.mask && isa<FloatType>(type));
  if (isCostly && !own.query && !own.head)
    return Stage::Keys;
  if (isCostly && own.isOnDiagonals() && !code.packsHeads)
    return Stage::Diagonals;
  auto read = value.getDefiningOp<ReadOp>();
  if (read && dependences.isKey(read.getIndices().back()) &&
      llvm::none_of(read.getIndices().drop_back(),
                    [&](Value index) { return dependences.of(index).key; }))
    return Stage::Rows;
  return std::nullopt;
}

/// The reads that a region's results need, but for those in `skipped` terms.
static SmallVector<Value> findReads(const Dependences &dependences, bool byKey,
                                    ArrayRef<Value> skipped = {}) {
  return dependences.findLargest(
      [&](Value value) {
        Dependence own = dependences.of(value);
        return value.getDefiningOp<ReadOp>() && (own.key || own.score) == byKey;
      },
      skipped);
}

/// Whether values of two regions are the same.
static bool isSameTerm(Value first, Value second, int depth = 4) {
  Operation *lhs = first.getDefiningOp(), *rhs = second.getDefiningOp();
  // The regions' last arguments are alike.
  auto fromEnd = [](Value value) {
    auto argument = cast<BlockArgument>(value);
    return argument.getOwner()->getNumArguments() - argument.getArgNumber();
  };
  if (!lhs && !rhs)
    return fromEnd(first) == fromEnd(second);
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
        return test && !op.getUnnormalized() && op.getWeight().empty() &&
               test.getPredicate() == arith::CmpFPredicate::UNE &&
               matchPattern(test.getRhs(), m_NegInfFloat()) &&
               llvm::any_of(terms, [&](Value term) {
                 return isSameTerm(term, test.getLhs());
               });
      });
}

static Stage makeStage(Stage::Kind kind, Type type, const TileCode &code) {
  Stage stage{.kind = kind, .stored = storageOf(type), .length = code.keyTile};
  if (kind == Stage::Diagonals)
    stage.length += code.rowsPerWarp - 1;
  if (kind != Stage::Rows)
    stage.length = static_cast<int>(llvm::alignTo(stage.length, warpSize));
  int rows = kind == Stage::Rows ? code.rowsPerWarp : 1;
  stage.warpBytes =
      SwizzledLayout{rows, stage.length * stage.elementBytes()}.size();
  return stage;
}

static TileCode codeOf(PartialOp op) {
  TileShape shape(op);
  return {.tiles = &op.getKeys(),
          .steps = op.getSteps(),
          .mask = &op.getMask(),
          .scoring = {&op.getScore(), &op.getWeight()},
          .captures = op.getCaptures(),
          .rank = op.getRank(),
          .packsHeads = op.getHeads() != nullptr,
          .warps = shape.warps,
          .rowsPerWarp = shape.rowsPerWarp(),
          .keyTile = shape.keyTile,
          .sharesRows = shape.slices() > 1};
}

StagingPlan::StagingPlan(PartialOp op, const Chip &chip)
    : StagingPlan(codeOf(op), TileShape(op).sharedBytes(), chip,
                  findImplied(op)) {}

StagingPlan::StagingPlan(const TileCode &code, int tileBytes, const Chip &chip,
                         ArrayRef<Value> implied)
    : code(code), implied(implied), sharedBytes(tileBytes) {
  auto add = [&](Value term, Stage::Kind kind) {
    Region &region = *term.getParentRegion();
    for (Stage &twin : stages)
      if (!twin.termIn(region) && isSameTerm(twin.terms.front(), term))
        return twin.terms.push_back(term);
    Stage stage = makeStage(kind, term.getType(), code);
    stage.terms = {term};
    stage.isForMaskAlone = &region == code.mask;
    stage.offset = sharedBytes;
    int end = sharedBytes + code.warps * stage.warpBytes;
    if (std::cmp_greater(end, chip.sharedBytes))
      return;
    sharedBytes = end;
    stages.push_back(stage);
  };
  auto stageTerms = [&](const Dependences &region) {
    auto kindOf = [&](Value value) { return classify(code, region, value); };
    for (Value term : region.findLargest(
             [&](Value value) { return kindOf(value).has_value(); }, implied))
      if (std::optional<Stage::Kind> kind = kindOf(term))
        add(term, *kind);
  };

  for (Region *region : code.scoring) {
    Dependences dependences = code.analyze(*region);
    stageTerms(dependences);
    rowTerms.append(findReads(dependences, /*byKey=*/false));
  }
  Dependences mask = code.analyze(*code.mask);
  stageTerms(mask);
  SmallVector<Value> provided(implied);
  for (const Stage &stage : stages)
    provided.append(stage.terms);
  maskGathers = !findReads(mask, /*byKey=*/true, provided).empty();
}

} // namespace attn::nvgpu
