#include "lib/Checks/CheckData.h"

#include "lib/Checks/Search.h"
#include "lib/Checks/Uses.h"
#include "lib/Emit/CheckRegions.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Fusion/Scalarizer.h"
#include "lib/Sizes/Sizes.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attn {

using Point = Scalarizer::Point;

/// `operands` are the indices of a read of `table`, or those of a division.
static void addHazards(Hazards &hazards, Operation *op, Value table,
                       Point operands, Value result,
                       function_ref<Expr(Extent)> sizeOf) {
  size_t first = hazards.size();
  if (!table)
    hazards.push_back(checkDivisor(op, operands[1]));
  else
    for (auto [i, index] : llvm::enumerate(operands))
      hazards.push_back(checkIndex(op, "index", index, op->getOperand(1 + i),
                                   Extent(table, i), sizeOf(Extent(table, i))));
  for (Hazard &hazard : llvm::drop_begin(hazards, first))
    hazard.spoiled = result;
}

namespace {

/// The scalar code for one element of a tensor, and the hazards in it.
class Element {
public:
  Element(Builder &outer, const SearchSpace &space,
          std::function<bool(Operation *)> isWatched);

  /// A stand-in for a score that `parts` spoil. It is never computed.
  Expr createScore(Type type, ArrayRef<Expr> parts);
  /// The page that holds `token` of `sequence`.
  Expr readPage(Operation *op, Value table, Extent pages, Extent rows,
                Expr sequence, Expr token);
  /// Emits the search for the hazards that spoil `result`.
  void check(Value result);

  Region region;
  Scalarizer code;
  Hazards hazards;

private:
  bool readsScore(ReadOp read);
  bool usesScore(Value value);

  Builder &outer;
  SearchSpace space;
  DenseMap<Value, bool> usersOfScores;
};

} // namespace

Element::Element(Builder &outer, const SearchSpace &space,
                 std::function<bool(Operation *)> isWatched)
    : code(outer, region, Value(), space.sizes.size()), outer(outer),
      space(space) {
  // Codes that are unpacked from bytes are not worth storing for their check,
  // which their masks may settle without a look at them.
  code.opens = [](Value tensor) {
    auto concat = tensor.getDefiningOp<tensor::ConcatOp>();
    return concat && getElementTypeOrSelf(tensor).isInteger() &&
           hasFilledParts(concat);
  };
  code.watches = [this, isWatched = std::move(isWatched)](
                     Operation *op, Value table, Point operands, Expr result) {
    if (isWatched(op) && hasHazards(op))
      addHazards(hazards, op, table, operands, result, [&](Extent extent) {
        return code.size(extent.tensor, extent.dimension);
      });
  };
}

Expr Element::createScore(Type type, ArrayRef<Expr> parts) {
  Builder &b = code.getArgument().builder();
  return {
      b,
      UnrealizedConversionCastOp::create(b, type, unwrap(parts)).getResult(0)};
}

Expr Element::readPage(Operation *op, Value table, Extent pages, Extent rows,
                       Expr sequence, Expr token) {
  Expr place = token / max(code.size(rows.tensor, rows.dimension), 1);
  Expr page = code.elementOf(table, {sequence, place});
  hazards.push_back(checkIndex(op, "page", page, table, pages,
                               code.size(pages.tensor, pages.dimension)));
  hazards.back().spoiled = page;
  return page;
}

/// Scores are products, or other reductions over pairs, such as distances.
bool Element::readsScore(ReadOp read) {
  Operation *producer = code.getCapture(read.getTable()).getDefiningOp();
  auto linalg = dyn_cast_if_present<linalg::LinalgOp>(producer);
  if (!linalg || linalg.getNumReductionLoops() == 0)
    return isa_and_present<MatmulOp>(producer);
  if (linalg::isaContractionOpInterface(linalg))
    return true;
  RegionValues values(region, /*scoreCount=*/1, space.sizes.size(),
                      code.getCaptures());
  auto isUsed = [&](Value coordinate) { return values.uses(read, coordinate); };
  auto pair =
      values.getCoordinates().drop_front(space.firstInTile).take_front(2);
  return isa<FloatType>(read.getType()) && llvm::count_if(pair, isUsed) == 2;
}

/// Whether `value` needs an element of scores, which may never be stored.
bool Element::usesScore(Value value) {
  Operation *op = value.getDefiningOp();
  if (!op)
    return false;
  if (auto found = usersOfScores.find(value); found != usersOfScores.end())
    return found->second;
  bool uses = isa<UnrealizedConversionCastOp>(op) ||
              llvm::any_of(op->getOperands(),
                           [&](Value operand) { return usesScore(operand); });
  if (auto read = dyn_cast<ReadOp>(op))
    uses |= readsScore(read);
  return usersOfScores[value] = uses;
}

void Element::check(Value result) {
  Builder &b = code.getArgument().builder();
  Block &block = region.front();
  Spread exact(b, block, hazards);
  Spread cheap(b, block, hazards, [&](Value x) { return usesScore(x); });
  Hazards reaching = hazards;
  for (auto [own, hazard] : llvm::zip_equal(reaching, hazards))
    own.isBad =
        (usesScore(hazard.isBad) ? exact : cheap).reaches(&hazard, result);
  for (Operation &op : block)
    makeTotal(&op);
  RegionValues values(region, /*scoreCount=*/1, space.sizes.size(),
                      code.getCaptures());
  emitSearch(outer, values, block, space, reaching);
}

/// The element of a product's right side that the product's element at `point`
/// takes. `key` is the coordinate along K's or V's rows.
static Expr readRightSide(Scalarizer &code, MatmulOp product, Point point,
                          Expr key, Expr channel, bool isValue) {
  Exprs at(point.drop_back(2));
  if (product.getGrouped()) {
    Expr heads = max(code.size(product.getRhs(), kHeads), 1);
    at.back() = at.back() / max(code.size(product.getLhs(), kHeads) / heads, 1);
  }
  if (product.getTransposeRhs() == isValue)
    std::swap(key, channel);
  at.append({key, channel});
  return code.elementOf(product.getRhs(), at);
}

/// Beyond the tensor's own coordinates, there is one along the rows of each K,
/// and of V. A bad element of either spoils the scores of its key.
static void checkSink(Value tensor, MatmulOp valueProduct, const Sink &sink,
                      int64_t tile) {
  Builder b(sink.sources.front()->getLoc(), tensor.getContext());
  b.setInsertionPointAfterValue(sink.hasValues ? valueProduct : tensor);
  SearchSpace space = {.sizes = sizesOf(b, tensor), .tile = tile};
  size_t rank = space.sizes.size();
  space.firstInTile = std::max<size_t>(rank, 2) - 2;
  for (MatmulOp product : sink.keyProducts)
    space.sizes.push_back(sizeOf(b, {product.getLhs(), kColumns}));
  MatmulOp dots;
  if (sink.hasValues) {
    space.sizes.push_back(sizeOf(b, {valueProduct, kColumns}));
    dots = findProductsBehind(tensor).front();
  }

  Element element(b, space, [&](Operation *op) {
    return sink.sources.contains(op) ||
           sink.sources.contains(op->getParentOp());
  });
  Scalarizer &code = element.code;
  Point own = code.getCoordinates().take_front(rank);
  Point channels = code.getCoordinates().drop_front(rank);
  code.supplies = [&](Operation *op, Point at) -> std::optional<Expr> {
    Exprs parts;
    if (auto paged = dyn_cast<PagedOp>(op);
        paged && sink.sources.contains(op)) {
      Value cache = paged.getCache();
      Expr page = element.readPage(op, paged.getTable(), {cache, 0}, {cache, 2},
                                   at[0], at[2]);
      Expr row = at[2] % max(code.size(cache, 2), 1);
      return code.read(cache, {page.toIndex(), at[1], row, at[3]});
    }
    for (auto [product, channel] : llvm::zip(sink.keyProducts, channels))
      if (product == op)
        parts.push_back(readRightSide(code, product, at, at.back(), channel,
                                      /*isValue=*/false));
    if (op == dots)
      parts.push_back(readRightSide(code, valueProduct, own, own.back(),
                                    channels.back(), /*isValue=*/true));
    if (parts.empty())
      return std::nullopt;
    return element.createScore(getElementTypeOrSelf(op->getResult(0)), parts);
  };
  element.check(code.elementOf(tensor, own));
}

static void checkAttention(AttentionOp op, int64_t tile) {
  Builder b(op.getLoc(), op);
  View result(op.getOutputs()[0], op.getOutputLayoutAttr());
  SearchSpace space = {.firstInTile = op.getRank() - 2, .tile = tile};
  for (int64_t i : llvm::seq<int64_t>(op.getRank() - 1))
    space.sizes.push_back(sizeOf(b, result[i]));
  Extent rows = keyOf(op)[kRows];
  Value table = op.getPageTable();
  Expr keys = sizeOf(b, rows);
  space.sizes.push_back(table ? keys * sizeOf(b, {table, 1}) : keys);

  Element element(b, space, [](Operation *) { return true; });
  Point at = element.code.getCoordinates();
  Exprs pages;
  if (table)
    for (Extent cache : {keyOf(op)[0], valueOf(op)[0]})
      pages.push_back(
          element.readPage(op, table, cache, rows, at.front(), at.back()));
  auto inlined = [&](Region &region, ArrayRef<Expr> floats) {
    return element.code.inlineRegion(region, floats, op.getCaptures());
  };
  Expr product = element.createScore(b.getF32Type(), pages);
  Exprs used = {product};
  if (!op.getScore().empty())
    used = inlined(op.getScore(), Exprs(op.getProductCount(), product));
  if (!op.getWeight().empty())
    used.append(
        inlined(op.getWeight(), element.createScore(b.getF32Type(), {})));
  Expr score =
      used.size() == 1 ? used[0] : element.createScore(b.getF32Type(), used);
  if (!op.getMask().empty())
    score = select(inlined(op.getMask(), {}).front(), score, -INFINITY);
  element.check(score);

  if (op.getEpilogue().empty())
    return;
  space.sizes.back() = sizeOf(b, result[kColumns]);
  Element output(b, space, [](Operation *) { return true; });
  Exprs stored = output.code.inlineRegion(
      op.getEpilogue(), output.createScore(b.getF32Type(), {}),
      op.getEpilogueCaptures());
  output.check(stored.front());
}

/// Every element of the operand counts as used.
static void checkLoad(Region &load, int64_t tile) {
  auto op = cast<LoadRegions>(load.getParentOp());
  Value matrix = op->getOperand(&load - op.getLoadRegions().data());
  Builder b(op.getLoc(), op);
  Exprs sizes = sizesOf(b, matrix);
  Element element(b, {sizes, sizes.size() - 2, tile},
                  [](Operation *) { return true; });
  element.check(
      element.code.inlineRegion(load, {}, OperandRange(op.getCapturesMutable()))
          .front());
}

static bool isLoad(Region *region) {
  auto op = dyn_cast<LoadRegions>(region->getParentOp());
  return op && llvm::is_contained(llvm::make_pointer_range(op.getLoadRegions()),
                                  region);
}

/// The verifier has checked a constant.
static void checkGammas(Operation *op, Value gamma, int64_t tile) {
  if (!isa<TensorType>(gamma.getType()) || matchPattern(gamma, m_Constant()))
    return;
  Builder b(op->getLoc(), op);
  Element element(b, {sizesOf(b, gamma), 0, tile},
                  [](Operation *) { return false; });
  Expr own = element.code.elementOf(gamma, element.code.getCoordinates());
  element.hazards.push_back(checkGamma(op, gamma, own));
  element.hazards.back().spoiled = own;
  element.check(own);
}

/// The values of `op`'s block, from its result on, that leave scalar code.
static SmallVector<Value> findEnds(Operation *op) {
  SetVector<Value> reached(op->result_begin(), op->result_end());
  SmallVector<Value> ends;
  for (size_t i = 0; i < reached.size(); ++i)
    for (Operation *user : reached[i].getUsers())
      if (user->getBlock() == op->getBlock() && user->getNumResults() == 1 &&
          user->getNumRegions() == 0 &&
          !isa<ShapedType>(user->getResultTypes()[0]))
        reached.insert(user->getResult(0));
      else
        ends.push_back(reached[i]);
  return ends;
}

/// For scalar code outside pointwise ops: the checks stand in the code itself.
static void checkInPlace(Block &block, ArrayRef<Operation *> ops) {
  Builder b(block.getParentOp()->getLoc(), block.getTerminator());
  auto ends = llvm::map_to_vector(ops, findEnds);
  Hazards hazards;
  SmallVector<size_t> owners;
  for (auto [i, op] : llvm::enumerate(ops)) {
    b.setInsertionPoint(op);
    auto extract = dyn_cast<tensor::ExtractOp>(op);
    addHazards(hazards, op, extract ? extract.getTensor() : Value(),
               wrap(b, op->getOperands().drop_front(extract ? 1 : 0)),
               op->getResult(0), [&](Extent at) { return sizeOf(b, at); });
    owners.resize(hazards.size(), i);
  }

  Operation *host = block.getParentOp();
  while (isa<scf::IfOp, scf::ForOp>(host))
    host = host->getParentOp();
  b.setInsertionPoint(block.getTerminator());
  Spread spread(b, block, hazards);
  for (auto [hazard, owner] : llvm::zip_equal(hazards, owners)) {
    b.setLoc(ops[owner]->getLoc());
    Expr fails = constant(b, b.getI1Type(), 0);
    for (Value end : ends[owner])
      if (Expr spoils = spread.reaches(&hazard, end); spoils.value() != fails)
        fails = fails | spoils;
    // As early as it can be, so that it is the failure that is reported.
    OpBuilder::InsertionGuard guard(b);
    if (fails.value() == hazard.isBad)
      b.setInsertionPoint(ops[owner]);
    auto require = [&] { hazard.require(b, !fails, hazard.values); };
    auto isData = [](Expr x) { return dependsOnData(x); };
    if (isa<FunctionOpInterface>(host) &&
        (isData(fails) || llvm::any_of(hazard.values, isData)))
      inCheckRegion(b, require);
    else
      require();
  }
}

void checkData(Scope &scope, int64_t tile) {
  SetVector<Operation *> sources, attentions;
  SetVector<Region *> loads;
  llvm::MapVector<Block *, SmallVector<Operation *>> inPlace;
  llvm::MapVector<std::pair<Value, Block *>, Operation *> gammas;
  for (Operation *op : scope.getOps()) {
    Operation *parent = op->getParentOp();
    if (auto decaying = dyn_cast<Decaying>(op))
      gammas.insert({{decaying.getGamma(), op->getBlock()}, op});
    if (auto attention = dyn_cast<AttentionOp>(op))
      if (attention.getPageTable())
        attentions.insert(op);
    if (isa<PagedOp>(op))
      sources.insert(op);
    if (!hasHazards(op) || isInCheckRegion(op))
      continue;
    if (isLoad(op->getParentRegion()))
      loads.insert(op->getParentRegion());
    else if (isa<AttentionOp>(parent))
      attentions.insert(parent);
    else if (isElementwiseOnTensors(op))
      sources.insert(op);
    else if (isPointwise(parent) && parent->getNumResults() == 1)
      sources.insert(parent);
    else if (!isa_and_present<AttnDialect>(parent->getDialect()))
      inPlace[op->getBlock()].push_back(op);
  }

  for (const auto &[end, sink] : findSinks(sources.getArrayRef()))
    checkSink(end.first, end.second, sink, tile);
  for (Operation *op : attentions)
    checkAttention(cast<AttentionOp>(op), tile);
  for (Region *load : loads)
    checkLoad(*load, tile);
  for (const auto &[gamma, op] : gammas)
    checkGammas(op, gamma.first, tile);
  for (const auto &[block, ops] : inPlace)
    checkInPlace(*block, ops);
}

} // namespace attn
