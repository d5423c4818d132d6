#include "lib/Emit/LoadCode.h"

#include "dialect/MapTensors.h"
#include "lib/Emit/LanePattern.h"
#include "lib/Emit/Regions.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace attn {

/// A load may cover so many times the elements that it is for.
static constexpr int64_t kWidestSpan = 4;

static IRMapping bindPoint(LoadRegions op, Region &region,
                           ArrayRef<Expr> point) {
  Exprs own;
  for (auto [index, argument] : llvm::zip_first(point, region.getArguments()))
    own.push_back(index.to(argument.getType()));
  IRMapping values;
  bindRegion(values, region, {}, ArrayRef(own).drop_back(), own.back(),
             OperandRange(op.getCapturesMutable()));
  return values;
}

Expr loadElement(LoadRegions op, unsigned operand, ArrayRef<Expr> point) {
  Builder &b = point.front().builder();
  Region *region = op.getLoad(operand);
  if (!region)
    return load(op->getOperand(operand),
                llvm::map_to_vector(point, std::mem_fn(&Expr::toIndex)))
        .toF32();
  IRMapping values = bindPoint(op, *region, point);
  return inlineResults(b, *region, values, readTable).front();
}

static Expr clampIndex(Expr index, Expr size) {
  return min(max(index, 0),
             max(size.to(getElementTypeOrSelf(index.type())) - 1, 0));
}

std::pair<Strided, Expr> locateRead(LoadRegions op, ReadOp read,
                                    ArrayRef<Expr> point) {
  Builder &b = point.front().builder();
  Region &region = *read->getParentRegion();
  IRMapping values = bindPoint(op, region, point);
  Strided table(b, values.lookupOrDefault(read.getTable()));
  Exprs at;
  for (auto [index, size] : llvm::zip(read.getIndices(), table.sizes))
    at.push_back(
        clampIndex(inlineValue(b, region, index, values, readTable), size));
  return {table, table.offsetOf(at)};
}

LoadLine::LoadLine(LoadRegions op, unsigned operand, ArrayRef<Expr> point,
                   unsigned axis)
    : builder(&point.front().builder()), region(op.getLoad(operand)),
      axisArgument(region->getArgument(axis)),
      result(region->front().back().getOperand(0)),
      length(Extent(op->getOperand(operand), axis).staticSize()),
      varying({axisArgument}) {
  Builder &b = *builder;
  IRMapping values = bindPoint(op, *region, point);
  auto compute = [&](Value value) {
    return inlineValue(b, *region, value, values, readTable);
  };
  auto varies = [&](Value value) { return varying.contains(value); };
  for (Operation &inner : region->front()) {
    if (llvm::none_of(inner.getOperands(), varies) && !isa<YieldOp>(inner))
      continue;
    varying.insert_range(inner.getResults());
    if (auto read = dyn_cast<ReadOp>(inner)) {
      reads.push_back(read);
      const Strided &table = tables.emplace_back(b, compute(read.getTable()));
      Exprs at;
      for (auto [index, size] : llvm::zip(read.getIndices(), table.sizes))
        at.push_back(varies(index) ? size.like(0)
                                   : clampIndex(compute(index), size));
      starts.push_back(table.offsetOf(at));
      continue;
    }
    for (Value value : inner.getOperands())
      if (!varies(value) && !matchPattern(value, m_Constant()) &&
          !llvm::is_contained(fixedValues, value)) {
        fixedValues.push_back(value);
        fixed.push_back(compute(value));
      }
  }
}

Expr LoadLine::isContiguous() const {
  Builder &b = *builder;
  Expr all = constant(b, b.getI1Type(), 1);
  for (auto [read, table] : llvm::zip_equal(reads, tables))
    if (varying.contains(ReadOp(read).getIndices().back()))
      all = all & (equal(table.strides.back(), 1) | (table.sizes.back() <= 1));
  return all;
}

/// The values of the region for one run, each computed when first needed.
class LoadLine::Evaluation {
public:
  Evaluation(const LoadLine &line, const Run &run);

  /// A scalar if all lanes share it.
  Expr valueOf(Value value);
  /// Always a vector, and from a table if that is possible.
  Expr elementsOf(Value value);
  std::optional<LanePattern> patternOf(Value value);
  Expr offsetOf(size_t read);

private:
  void evaluate(Operation &op);
  bool isUniform(Value value) const;
  bool forgetUpTo(Value field, Value value);
  std::optional<Expr> tabulate(Operation &field, Value value);
  Expr choose(arith::SelectOp op);
  Expr read(size_t read);
  Expr readLanes(size_t read);
  std::optional<Expr> readSpans(size_t read);
  std::optional<Expr> readCodeBook(size_t read);
  Expr zerosOf(Type element) const {
    return constant(b, element, 0).shapedAs(VectorType::get(count, element));
  }

  const LoadLine &line;
  Builder &b;
  int64_t count;
  bool isContiguous;
  LookUp lookUp;
  DenseMap<Value, Expr> values;
  DenseMap<Value, LanePattern> patterns;
};

LoadLine::Evaluation::Evaluation(const LoadLine &line, const Run &run)
    : line(line), b(run.first.builder()), count(run.count),
      isContiguous(run.isContiguous), lookUp(run.lookUp) {
  for (auto [value, number] : llvm::zip_equal(line.fixedValues, line.fixed))
    values[value] = number;
  int64_t length = ShapedType::isStatic(line.length) ? line.length : kMaxSize;
  LanePattern along =
      LanePattern::uniform(run.first.to(line.axisArgument.getType()), count);
  for (auto [lane, offset] : llvm::enumerate(along.offsets))
    offset = run.skip + run.step * static_cast<int64_t>(lane);
  if (!along.range) {
    along.multiple = run.multiple;
    along.range = {0, std::max<int64_t>(length - 1, 0) / run.multiple *
                          run.multiple};
  }
  patterns[line.axisArgument] = along;
}

std::optional<LanePattern> LoadLine::Evaluation::patternOf(Value value) {
  if (!values.contains(value) && !patterns.contains(value))
    evaluate(*value.getDefiningOp());
  if (patterns.contains(value))
    return patterns.at(value);
  if (!values.at(value).type().isIntOrIndex())
    return std::nullopt;
  return LanePattern::uniform(values.at(value), count);
}

Expr LoadLine::Evaluation::valueOf(Value value) {
  std::optional<LanePattern> pattern = patternOf(value);
  if (!values.contains(value))
    values[value] = pattern->materialize();
  return values.at(value);
}

bool LoadLine::Evaluation::isUniform(Value value) const {
  if (!line.varying.contains(value))
    return true;
  if (patterns.contains(value))
    return patterns.at(value).isUniform();
  return values.contains(value) && !isa<VectorType>(values.at(value).type());
}

/// Forgets what lies between the two, or fails if the lanes of `value` differ
/// by more than `field`.
bool LoadLine::Evaluation::forgetUpTo(Value field, Value value) {
  SetVector<Value> between;
  between.insert(value);
  for (size_t i = 0; i < between.size(); ++i) {
    if (between[i] == field)
      continue;
    if (between[i] == line.axisArgument)
      return false;
    for (Value operand : between[i].getDefiningOp()->getOperands())
      if (!isUniform(operand))
        between.insert(operand);
  }
  for (Value own : between) {
    values.erase(own);
    patterns.erase(own);
  }
  return true;
}

/// `value` from a table, if it is a function of the result of `field`, and that
/// has four bits.
std::optional<Expr> LoadLine::Evaluation::tabulate(Operation &field,
                                                   Value value) {
  if (!isa<arith::AndIOp, arith::ShRUIOp, arith::ShRSIOp>(field) ||
      !values.contains(field.getResult(0)) || isUniform(field.getResult(0)) ||
      !isUniform(field.getOperand(1)))
    return std::nullopt;
  Value bits = field.getResult(0);
  Expr operand = valueOf(field.getOperand(1));
  Evaluation table(*this);
  if (!bits.getType().isInteger() ||
      operand.asConstant() !=
          (isa<arith::AndIOp>(field)
               ? 15
               : int64_t{bits.getType().getIntOrFloatBitWidth()} - 4) ||
      !table.forgetUpTo(bits, value))
    return std::nullopt;
  LanePattern all = LanePattern::uniform(operand.like(0), count);
  all.offsets = llvm::to_vector(llvm::seq(count));
  if (isa<arith::ShRSIOp>(field))
    table.values[bits] = (all.materialize() ^ 8) - 8;
  else
    table.patterns[bits] = all;
  return lookUp(table.valueOf(value).shapedAs(values.at(value).type()),
                values.at(bits).toI32());
}

Expr LoadLine::Evaluation::elementsOf(Value value) {
  Expr elements = valueOf(value);
  if (lookUp && count == 16 && value.getType().isF32() && !isUniform(value))
    for (Operation &field : line.region->front())
      if (std::optional<Expr> found = tabulate(field, value))
        return *found;
  return elements.shapedAs(VectorType::get(count, value.getType()));
}

/// Where all lanes agree, only the arm that they take is computed: the other
/// may read far outside its table.
Expr LoadLine::Evaluation::choose(arith::SelectOp op) {
  Expr result = zerosOf(op.getType());
  auto take = [&](Value arm) { result = Evaluation(*this).elementsOf(arm); };
  ifThen(
      valueOf(op.getCondition()), result, [&] { take(op.getTrueValue()); },
      [&] { take(op.getFalseValue()); });
  return result;
}

/// Whether this is a type of data, rather than of indices or conditions.
static bool isStored(Type type) {
  return isa<FloatType>(type) || type.isInteger(8) || type.isInteger(16);
}

void LoadLine::Evaluation::evaluate(Operation &op) {
  Value result = op.getResult(0);
  auto keep = [&](Expr value) { values[result] = value; };
  if (isa<ReadOp>(op))
    return keep(read(llvm::find(line.reads, &op) - line.reads.begin()));
  if (auto select = dyn_cast<arith::SelectOp>(op);
      select && isStored(select.getType()))
    if (std::optional<LanePattern> test = patternOf(select.getCondition());
        test && test->isUniform())
      return keep(choose(select));

  SmallVector<LanePattern, 2> operands;
  for (Value operand : op.getOperands())
    if (std::optional<LanePattern> pattern = patternOf(operand))
      operands.push_back(*pattern);
  if (operands.size() == op.getNumOperands())
    if (std::optional<LanePattern> pattern = LanePattern::apply(op, operands)) {
      patterns[result] = *pattern;
      return;
    }
  IRMapping mapping;
  for (Value operand : op.getOperands())
    mapping.map(operand, valueOf(operand).value());
  inlineOp(b, op, mapping, readTable);
  for (Value own : op.getResults())
    values[own] = {b, mapping.lookup(own)};
}

Expr LoadLine::Evaluation::offsetOf(size_t read) {
  const Strided &table = line.tables[read];
  Expr offset = line.starts[read];
  Exprs strides = table.strides;
  if (isContiguous)
    strides.back() = strides.back().like(1);
  for (auto [index, size, stride] :
       llvm::zip(ReadOp(line.reads[read]).getIndices(), table.sizes, strides)) {
    if (!line.varying.contains(index))
      continue;
    std::optional<LanePattern> pattern = patternOf(index);
    Expr at = valueOf(index);
    if (!pattern || !pattern->isWithin(0, size.asConstant().value_or(0) - 1))
      at = clampIndex(at, size);
    offset = offset + widenCoordinate(at) * stride;
  }
  return offset;
}

/// A loop, since this is rarely the way that is taken.
Expr LoadLine::Evaluation::readLanes(size_t read) {
  const Strided &table = line.tables[read];
  Expr offsets = offsetOf(read);
  Value flat = table.flat();
  if (!isa<VectorType>(offsets.type()))
    return load(flat, offsets);
  Expr elements = zerosOf(table.elementType);
  forLoop(b, 0, count, 1, elements, [&](Expr lane) {
    OpFoldResult at = lane.value();
    Expr offset(b, vector::ExtractOp::create(b, offsets.value(), at));
    elements = {b, vector::InsertOp::create(b, load(flat, offset).value(),
                                            elements.value(), at)};
  });
  return elements;
}

/// One load for each group of neighbouring lanes that differ in their last
/// index alone.
std::optional<Expr> LoadLine::Evaluation::readSpans(size_t read) {
  const Strided &table = line.tables[read];
  SmallVector<LanePattern> at;
  for (Value index : ReadOp(line.reads[read]).getIndices()) {
    std::optional<LanePattern> pattern =
        line.varying.contains(index)
            ? patternOf(index)
            : LanePattern::uniform(indexConstant(b, 0), count);
    if (!pattern)
      return std::nullopt;
    at.push_back(*pattern);
  }
  if (llvm::all_of(at, std::mem_fn(&LanePattern::isUniform)) ||
      at.back().getSpread() - at.back().getLeast() >= kWidestSpan * count)
    return std::nullopt;

  Expr isInside = constant(b, b.getI1Type(), 1), start = line.starts[read];
  Exprs strides = table.strides;
  strides.back() = strides.back().like(1);
  for (auto [index, pattern, size, stride] : llvm::zip(
           ReadOp(line.reads[read]).getIndices(), at, table.sizes, strides)) {
    if (!line.varying.contains(index))
      continue;
    Expr first = pattern.base.toIndex();
    start = start + first * stride;
    if (!pattern.isWithin(0, size.asConstant().value_or(0) - 1))
      isInside = isInside & (first + pattern.getLeast() >= 0) &
                 (first + pattern.getSpread() < size);
  }

  Expr elements = zerosOf(table.elementType);
  auto loadGroup = [&](int64_t begin, int64_t end) {
    ArrayRef<int64_t> lanes =
        ArrayRef(at.back().offsets).slice(begin, end - begin);
    auto [lowest, highest] = std::ranges::minmax(lanes);
    Expr offset = start + lowest;
    for (auto [pattern, stride] : llvm::zip(ArrayRef(at).drop_back(), strides))
      offset = offset + stride * pattern.offsets[begin];
    Value span = vector::LoadOp::create(
        b, VectorType::get(highest - lowest + 1, table.elementType),
        table.flat(), offset.value());
    Value spread = b.createOrFold<vector::ShuffleOp>(
        span, span,
        llvm::map_to_vector(lanes, [&](int64_t i) { return i - lowest; }));
    elements = {b, b.createOrFold<vector::InsertStridedSliceOp>(
                       spread, elements.value(), ArrayRef(begin),
                       ArrayRef<int64_t>(1))};
  };
  auto loadGroups = [&] {
    for (int64_t begin = 0, end = 1; begin < count; ++end)
      if (end == count ||
          llvm::any_of(ArrayRef(at).drop_back(), [&](const LanePattern &x) {
            return x.offsets[end] != x.offsets[begin];
          }))
        loadGroup(std::exchange(begin, end), end);
  };
  ifThen(isInside, elements, loadGroups,
         [&] { elements = Evaluation(*this).readLanes(read); });
  return elements;
}

std::optional<Expr> LoadLine::Evaluation::readCodeBook(size_t read) {
  constexpr int64_t entries = 16;
  const Strided &table = line.tables[read];
  ValueRange indices = ReadOp(line.reads[read]).getIndices();
  if (!lookUp || (count != entries && 2 * count != entries) ||
      indices.size() != 1 || !isa<FloatType>(table.elementType) ||
      table.elementType.isF64() || table.elementType.isFloat(8) ||
      patternOf(indices[0]))
    return std::nullopt;
  Expr elements = zerosOf(table.elementType);
  Expr codes =
      clampIndex(valueOf(indices[0]), indexConstant(b, entries)).toI32();
  auto permute = [&] {
    auto inPart = [&](int64_t first) {
      Expr part(b, vector::LoadOp::create(b, cast<VectorType>(elements.type()),
                                          table.flat(),
                                          (line.starts[read] + first).value()));
      return lookUp(part.toF32(), codes);
    };
    Expr found = inPart(0);
    if (count < entries)
      found = select(codes >= count, inPart(count), found);
    elements = found.to(table.elementType);
  };
  ifThen(equal(table.sizes[0], entries), elements, permute,
         [&] { elements = Evaluation(*this).readLanes(read); });
  return elements;
}

Expr LoadLine::Evaluation::read(size_t read) {
  // A vector of i1 would be read as packed bits.
  if (isContiguous && !line.tables[read].elementType.isInteger(1)) {
    if (std::optional<Expr> elements = readSpans(read))
      return *elements;
    if (std::optional<Expr> elements = readCodeBook(read))
      return *elements;
  }
  return readLanes(read);
}

Expr LoadLine::emit(const Run &run) const {
  return Evaluation(*this, run).elementsOf(result);
}

std::optional<Expr> LoadLine::takeFactor() {
  Evaluation any(*this, {indexConstant(*builder, 0), 1, 1, false});
  std::optional<Expr> product;
  while (auto op = result.getDefiningOp<arith::MulFOp>()) {
    Value rest = op.getLhs(), factor = op.getRhs();
    if (varying.contains(factor))
      std::swap(rest, factor);
    if (varying.contains(factor) || !varying.contains(rest))
      break;
    product = product ? *product * any.valueOf(factor) : any.valueOf(factor);
    result = rest;
  }
  return product;
}

bool LoadLine::sharesWordsInPairs() const {
  Evaluation first(*this, {indexConstant(*builder, 0), 4, 4, true});
  return llvm::any_of(reads, [&](ReadOp read) {
    Value index = read.getIndices().back();
    if (!varying.contains(index))
      return false;
    std::optional<LanePattern> at = first.patternOf(index);
    return at && at->offsets[0] == at->offsets[1] &&
           at->offsets[1] != at->offsets[2];
  });
}

} // namespace attn
