#include "lib/Backend/NVGPU/Loads/LoadPlan.h"

#include "lib/Emit/LanePattern.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"

#include <numeric>

using namespace mlir;

namespace attn::nvgpu {
namespace {

/// So few elements of a table stay in registers, if cp.async cannot move them.
constexpr size_t mostHeld = 8;
constexpr int smallestGranule = 4;

/// The reads of one table whose indices differ by constants.
struct Family {
  Value table;
  /// What each index adds to its constant; null for nothing.
  SmallVector<Value> bases;
  struct Use {
    ReadOp read;
    int column;
    SmallVector<int64_t, 4> at;
  };
  SmallVector<Use, 0> uses;
};

class Planner {
public:
  Planner(LoadPlan &plan, int room)
      : plan(plan), room(room), columns(plan.cut.columns),
        b(plan.op.getLoc(), plan.op.getContext()) {
    b.setInsertionPointToStart(&scratch);
  }
  void run();

private:
  Expr unknown(Type type) { return {b, scratch.addArgument(type, b.getLoc())}; }
  void bindCoordinates();
  const LanePattern *patternOf(Value value);
  void analyze(Operation &op);
  void foldColumns(Operation &op);
  void findGuards();
  void findUses(Value value, int column);
  void addUse(ReadOp read, int column);
  bool stage(const Family &family);
  void hold(const Family &family);
  void place(const Family &family);
  bool findCopies();
  void setElement(const Family::Use &use, int64_t element);

  LoadPlan &plan;
  int room, columns;
  /// Patterns are made of values, which nothing here is going to run.
  Block scratch;
  Builder b;
  DenseMap<Value, LanePattern> patterns;
  DenseSet<Value> differsByRow;
  DenseSet<std::pair<Value, int>> visited;
  SmallVector<Family, 4> families;
};

} // namespace

void Planner::bindCoordinates() {
  auto type = cast<ShapedType>(plan.op->getOperand(plan.operand).getType());
  for (auto [axis, size] : llvm::enumerate(type.getShape())) {
    Value argument = plan.region->getArgument(axis);
    Expr first = unknown(argument.getType());
    bool isColumn = axis == plan.cut.axis;
    if (isColumn && plan.hasWholeRows)
      first = first.like(0);
    LanePattern pattern = LanePattern::uniform(first, columns);
    if (!pattern.range) {
      int64_t last = (ShapedType::isStatic(size) ? size : kMaxSize) - 1;
      pattern.multiple = isColumn ? columns : 1;
      pattern.range = {0, std::max<int64_t>(last, 0) / pattern.multiple *
                              pattern.multiple};
    }
    if (isColumn) {
      pattern.offsets = llvm::to_vector(llvm::seq<int64_t>(columns));
      plan.varying.insert(argument);
    }
    if (axis >= plan.cut.firstRowAxis && !(isColumn && plan.hasWholeRows))
      differsByRow.insert(argument);
    if (isColumn && plan.hasWholeRows)
      for (int64_t column : pattern.offsets)
        plan.constants[argument].push_back(
            b.getIntegerAttr(argument.getType(), column));
    patterns[argument] = pattern;
  }
}

const LanePattern *Planner::patternOf(Value value) {
  if (!patterns.contains(value)) {
    if (!plan.isUniform(value) || !value.getType().isIntOrIndex())
      return nullptr;
    auto known = dyn_cast_or_null<IntegerAttr>(plan.constantAt(value, 0));
    patterns[value] = LanePattern::uniform(
        known ? Expr(b, arith::ConstantOp::create(b, known))
              : unknown(value.getType()),
        columns);
  }
  return &patterns.at(value);
}

/// Finds the result's constant for each column in which it has one.
void Planner::foldColumns(Operation &op) {
  // A fold may rewrite its op.
  Operation *copy = b.clone(op);
  auto foldAt = [&](int column) -> Attribute {
    if (isa<arith::SelectOp>(op)) {
      Value arm = plan.skipSelects(op.getResult(0), column);
      return arm == op.getResult(0) ? Attribute()
                                    : plan.constantAt(arm, column);
    }
    SmallVector<OpFoldResult, 1> results;
    while (results.empty()) {
      auto operands = llvm::map_to_vector(copy->getOperands(), [&](Value x) {
        return plan.constantAt(x, column);
      });
      if (llvm::is_contained(operands, Attribute()) ||
          failed(copy->fold(operands, results)))
        return {};
    }
    if (auto same = dyn_cast<Value>(results.front()))
      return plan.constantAt(same, column);
    auto number = cast<Attribute>(results.front());
    return isa<IntegerAttr, FloatAttr>(number) ? number : Attribute();
  };
  auto folded = llvm::map_to_vector<0>(llvm::seq(columns), foldAt);
  copy->erase();
  if (llvm::count(folded, Attribute()) < columns)
    plan.constants[op.getResult(0)] = std::move(folded);
}

void Planner::analyze(Operation &op) {
  auto anyIn = [&](const auto &values) {
    return llvm::any_of(op.getOperands(),
                        [&](Value value) { return values.contains(value); });
  };
  if (anyIn(differsByRow))
    differsByRow.insert_range(op.getResults());
  if (anyIn(plan.varying))
    plan.varying.insert_range(op.getResults());
  if (op.getNumResults() != 1 || isa<ReadOp>(op))
    return;
  Value result = op.getResult(0);
  if (anyIn(plan.constants))
    foldColumns(op);

  SmallVector<LanePattern, 2> operands;
  for (Value operand : op.getOperands())
    if (const LanePattern *pattern = patternOf(operand))
      operands.push_back(*pattern);
  std::optional<LanePattern> pattern;
  if (!operands.empty() && operands.size() == op.getNumOperands())
    pattern = LanePattern::apply(op, operands);

  // Constants are a pattern, and a pattern may turn out to be constants.
  auto known = plan.constants.find(result);
  if (known != plan.constants.end() &&
      llvm::all_of(known->second, llvm::IsaAndPresentPred<IntegerAttr>)) {
    auto numbers = llvm::map_to_vector(known->second, [](Attribute number) {
      return cast<IntegerAttr>(number).getValue().getSExtValue();
    });
    auto [lowest, highest] = std::ranges::minmax(numbers);
    if (llvm::isInt<31>(lowest) && llvm::isInt<31>(highest)) {
      pattern =
          LanePattern::uniform(constant(b, result.getType(), lowest), columns);
      for (auto [offset, number] : llvm::zip(pattern->offsets, numbers))
        offset = number - lowest;
    }
  } else if (pattern && pattern->base.asConstant()) {
    plan.constants[result] = llvm::map_to_vector<0>(
        pattern->offsets, [&](int64_t offset) -> Attribute {
          return b.getIntegerAttr(result.getType(),
                                  *pattern->base.asConstant() + offset);
        });
  }
  if (!pattern)
    return;
  if (pattern->isUniform())
    plan.varying.erase(result);
  patterns[result] = *pattern;
}

static void keepCommon(SmallVector<Guard> &guards, ArrayRef<Guard> others) {
  llvm::erase_if(
      guards, [&](Guard guard) { return !llvm::is_contained(others, guard); });
}

void Planner::findGuards() {
  for (Operation &op : llvm::reverse(plan.region->front())) {
    SmallVector<Guard> own;
    if (op.getNumResults() == 1)
      own = plan.guards.lookup(op.getResult(0));
    for (OpOperand &use : op.getOpOperands()) {
      SmallVector<Guard> guards = own;
      if (isa<arith::SelectOp>(op) && use.getOperandNumber() > 0)
        guards.push_back({op.getOperand(0), use.getOperandNumber() == 1});
      auto [entry, isNew] = plan.guards.try_emplace(use.get(), guards);
      if (!isNew)
        keepCommon(entry->second, guards);
    }
  }
}

void Planner::findUses(Value value, int column) {
  value = plan.skipSelects(value, column);
  if (plan.isUniform(value))
    column = 0;
  Operation *op = value.getDefiningOp();
  if (!op || plan.constantAt(value, column) ||
      !visited.insert({value, column}).second)
    return;
  for (Value operand : op->getOperands())
    findUses(operand, column);
  if (auto read = dyn_cast<ReadOp>(op))
    addUse(read, column);
}

void Planner::addUse(ReadOp read, int column) {
  Family own = {read.getTable()};
  Family::Use use = {read, column};
  for (Value index : read.getIndices()) {
    const LanePattern *pattern = patternOf(index);
    if (!pattern)
      return;
    Expr base = pattern->base;
    int64_t at = pattern->offsets[column];
    while (auto sum = base.value().getDefiningOp<arith::AddIOp>()) {
      std::optional<int64_t> term = Expr(b, sum.getRhs()).asConstant();
      if (!term)
        break;
      at += *term;
      base = {b, sum.getLhs()};
    }
    use.at.push_back(at + base.asConstant().value_or(0));
    own.bases.push_back(base.asConstant() ? Value() : base.value());
  }
  // Other addresses may wait for a uniform read, so it has no family.
  bool isAlone = plan.isUniform(read);
  auto *family = llvm::find_if(families, [&](const Family &other) {
    return !isAlone && !plan.isUniform(other.uses.front().read->getResult(0)) &&
           other.table == own.table && other.bases == own.bases;
  });
  (family == families.end() ? families.emplace_back(own) : *family)
      .uses.push_back(use);
}

void Planner::setElement(const Family::Use &use, int64_t element) {
  SmallVector<int> &elements = plan.sources[use.read].elements;
  elements.resize(columns, -1);
  elements[use.column] = static_cast<int>(element);
}

static int bytesOf(const Family &family) {
  Type type = family.uses.front().read->getResult(0).getType();
  return type.isIndex() ? 8 : int(type.getIntOrFloatBitWidth() / 8);
}

/// An element is held for each read, since each has guards of its own.
static size_t countElements(const Family &family) {
  DenseSet<std::pair<Operation *, ArrayRef<int64_t>>> distinct;
  for (const Family::Use &use : family.uses)
    distinct.insert({use.read, use.at});
  return distinct.size();
}

void Planner::hold(const Family &family) {
  DenseMap<std::pair<Operation *, ArrayRef<int64_t>>, size_t> numbers;
  for (const Family::Use &use : family.uses) {
    auto [entry, isNew] =
        numbers.try_emplace({use.read, use.at}, plan.held.size());
    if (isNew)
      plan.held.emplace_back(use.read, use.column);
    setElement(use, static_cast<int64_t>(entry->second));
  }
}

bool Planner::stage(const Family &family) {
  const Family::Use &first = family.uses.front();
  StagedBox box = {.read = first.read, .column = first.column};
  box.elementBytes = bytesOf(family);
  auto table = dyn_cast<BlockArgument>(family.table);
  if (!table || !llvm::is_contained({1, 2, 4}, box.elementBytes))
    return false;

  SmallVector<int64_t> lowest;
  int64_t bytes = box.elementBytes;
  for (size_t i = 0; i < first.at.size(); ++i) {
    auto [low, high] = std::ranges::minmax(llvm::map_to_vector(
        family.uses, [&](const Family::Use &use) { return use.at[i]; }));
    lowest.push_back(low);
    box.anchor.push_back(first.at[i] - low);
    box.extents.push_back(high - low + 1);
    if (llvm::MulOverflow(bytes, high - low + 1, bytes) || bytes > 1 << 16)
      return false;
  }
  box.bytes = static_cast<int>(bytes);

  OperandRange captures = plan.op.getCapturesMutable();
  unsigned fromEnd = plan.region->getNumArguments() - table.getArgNumber();
  Type type = captures[captures.size() - fromEnd].getType();
  int64_t width = cast<ShapedType>(type).getShape().back();
  int64_t granule = std::gcd(std::gcd(bytes, int64_t{chunkBytes}),
                             lowest.back() * box.elementBytes);
  if (ShapedType::isStatic(width) && width > box.extents.back())
    granule = std::gcd(granule, width * box.elementBytes);
  box.granule = granule < smallestGranule ? 0 : static_cast<int>(granule);
  if (!box.granule && countElements(family) <= mostHeld)
    return false;

  bool areRowsAlike = true;
  box.guards = plan.guards.lookup(box.read);
  for (const Family::Use &use : family.uses) {
    Value element = use.read->getResult(0);
    keepCommon(box.guards, plan.guards.at(element));
    areRowsAlike &= !differsByRow.contains(element);
  }
  for (Guard guard : box.guards)
    areRowsAlike &= !plan.isUniform(guard.condition) ||
                    !differsByRow.contains(guard.condition);

  // An odd number of chunks puts eight rows in different banks.
  int padded = box.paddedBytes() | chunkBytes;
  box.pitch = areRowsAlike ? 0 : padded;
  box.offset = plan.stagingBytes;
  int size = areRowsAlike ? padded : padded * plan.cut.rows;
  if (size > room - box.offset)
    return false;
  plan.stagingBytes += size;

  for (const Family::Use &use : family.uses) {
    int64_t element = 0;
    for (auto [at, low, extent] : llvm::zip(use.at, lowest, box.extents))
      element = element * extent + (at - low);
    setElement(use, element);
    plan.sources[use.read].box = plan.boxes.size();
  }
  plan.boxes.push_back(box);
  return true;
}

void Planner::place(const Family &family) {
  size_t elements = countElements(family);
  if ((elements == 1 || !stage(family)) && elements <= mostHeld)
    hold(family);
}

bool Planner::findCopies() {
  Type type = getElementTypeOrSelf(plan.op->getOperand(plan.operand));
  Value result = plan.region->front().back().getOperand(0);
  if (!plan.hasWholeRows)
    return false;
  int end = 0;
  for (int column : llvm::seq(columns)) {
    Value element = plan.skipSelects(result, column);
    if (auto widening = element.getDefiningOp<arith::ExtFOp>())
      element = plan.skipSelects(widening.getIn(), column);
    auto source = plan.sources.find(element.getDefiningOp());
    if (element.getType() != type || source == plan.sources.end() ||
        !source->second.box)
      return false;
    StagedBox &box = plan.boxes[*source->second.box];
    if (column == end) {
      if (box.granule != chunkBytes || !box.pitch || box.column != column)
        return false;
      box.firstColumn = column;
      end += box.bytes / box.elementBytes;
    }
    if (source->second.elements[column] != column - box.firstColumn ||
        box.firstColumn + box.bytes / box.elementBytes != end)
      return false;
  }
  return end == columns;
}

void Planner::run() {
  bindCoordinates();
  for (Operation &op : plan.region->front().without_terminator())
    analyze(op);
  findGuards();
  for (int column : llvm::seq(columns))
    findUses(plan.region->front().back().getOperand(0), column);
  // If room is short, narrow elements gain most by it.
  for (int bytes : llvm::seq_inclusive(0, 8))
    for (const Family &family : families)
      if (bytesOf(family) == bytes)
        place(family);
  plan.isCopy = findCopies();
}

LoadPlan::LoadPlan(LoadRegions op, unsigned operand, TileCut cut, int room)
    : op(op), operand(operand), region(op.getLoad(operand)), cut(cut) {
  int64_t width =
      cast<ShapedType>(op->getOperand(operand).getType()).getDimSize(cut.axis);
  hasWholeRows = width > 0 && width <= cut.columns;
  if (hasWholeRows)
    this->cut.columns = static_cast<int>(width);
  Planner(*this, room).run();
}

Attribute LoadPlan::constantAt(Value value, int column) const {
  if (auto known = constants.find(value); known != constants.end())
    return known->second[column];
  Attribute number;
  matchPattern(value, m_Constant(&number));
  return number;
}

Value LoadPlan::skipSelects(Value value, int column) const {
  while (auto select = value.getDefiningOp<arith::SelectOp>()) {
    Attribute condition = constantAt(select.getCondition(), column);
    if (!condition)
      break;
    value = select->getOperand(matchPattern(condition, m_Zero()) ? 2 : 1);
  }
  return value;
}

} // namespace attn::nvgpu
