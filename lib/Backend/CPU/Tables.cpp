#include "lib/Backend/CPU/Tables.h"

#include "dialect/ProductOps.h"
#include "lib/Backend/CPU/Matrices.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// How far ahead along a table's row to prefetch, in elements.
constexpr int64_t prefetchDistance = 64;

bool isVector(Expr value) { return isa<VectorType>(value.type()); }

Value keyArgument(ReadOp read) {
  auto product = dyn_cast<ProductOp>(read->getParentOp());
  ValueRange captures = product
                            ? product.getCaptures()
                            : read->getParentOfType<PartialOp>().getCaptures();
  Block::BlockArgListType arguments = read->getBlock()->getArguments();
  return arguments.drop_back(captures.size()).back();
}

/// Products and weights come before the key, and captures after it.
bool isScore(BlockArgument argument, Value key) {
  return argument.getType().isF32() &&
         argument.getArgNumber() < cast<BlockArgument>(key).getArgNumber();
}

/// Whether a value of a region is the same for every key of a row.
bool ignoresKey(Value value, Value key) {
  llvm::SetVector<Value> sources;
  sources.insert(value);
  for (size_t i = 0; i < sources.size(); ++i) {
    if (Operation *op = sources[i].getDefiningOp())
      sources.insert_range(op->getOperands());
    else if (sources[i] == key || isScore(cast<BlockArgument>(sources[i]), key))
      return false;
  }
  return true;
}

/// The dimension that the key itself indexes, if no other varies with the key.
std::optional<size_t> findKeyDimension(ReadOp read) {
  Value key = keyArgument(read);
  std::optional<size_t> found;
  for (auto [dimension, operand] : llvm::enumerate(read.getIndices())) {
    Value index = operand;
    if (isa_and_present<arith::IndexCastOp>(index.getDefiningOp()))
      index = index.getDefiningOp()->getOperand(0);
    if (index == key && !found)
      found = dimension;
    else if (!ignoresKey(index, key))
      return std::nullopt;
  }
  return found;
}

/// A captured tensor's memory.
class Table {
public:
  explicit Table(Expr table)
      : b(table.builder()), memory(b, table), flat({b, memory.flat()}),
        carried(memory.elementType.isBF16() ? b.getI16Type()
                                            : memory.elementType) {}

  /// The offsets of the clamped indices, with 0 in place of that of `skipped`.
  Expr offsetOf(ArrayRef<Expr> indices, size_t skipped) const {
    Exprs clamped = clampAll(indices);
    clamped[skipped] = indexConstant(b, 0);
    return memory.offsetOf(clamped);
  }

  /// Consecutive elements of `dimension`, from `first` on.
  Expr loadRun(Expr row, size_t dimension, Expr first, int64_t lanes) const {
    Expr size = memory.sizes[dimension], stride = memory.strides[dimension];
    Expr run = constant(b, VectorType::get(lanes, carried), 0);
    // A token's channels lie between it and the next. A region may read each of
    // them, and without the branch all those reads share their offsets.
    bool hasChannels = dimension + 1 < memory.sizes.size() &&
                       memory.sizes.back().asConstant().value_or(1) > 1;
    ifThen(
        hasChannels ? constant(b, b.getI1Type(), 0)
                    : equal(stride, 1) & (first >= 0) & (first + lanes <= size),
        {run},
        [&] {
          run = bitcast(loadContiguous(row + first, lanes), carried);
          flat.prefetch({row + first + prefetchDistance});
        },
        [&] {
          run = gather(flat, lanes, [&](int64_t lane) {
            return row + clamp(first + lane, 0, size - 1) * stride;
          });
          run = bitcast(run, carried);
        });
    return bitcast(run, memory.elementType);
  }

  /// Any elements. Lanes often agree, as in a table of blocks or of buckets.
  Expr loadAny(ArrayRef<Expr> indices, int64_t lanes) const {
    Exprs clamped = clampAll(indices);
    Expr uniform = constant(b, b.getI1Type(), 1);
    for (Expr index : llvm::make_filter_range(clamped, isVector))
      uniform = uniform & allOf(equal(index, laneOf(index, 0)));
    auto offsetIn = [&](int64_t lane) {
      return memory.offsetOf(llvm::map_to_vector<4>(clamped, [&](Expr index) {
        return isVector(index) ? laneOf(index, lane) : index;
      }));
    };
    Expr result = constant(b, VectorType::get(lanes, carried), 0);
    ifThen(
        uniform, {result},
        [&] {
          result = bitcast(broadcast(flat.load({offsetIn(0)}), lanes), carried);
        },
        [&] { result = bitcast(gather(flat, lanes, offsetIn), carried); });
    return bitcast(result, memory.elementType);
  }

private:
  Exprs clampAll(ArrayRef<Expr> indices) const {
    Exprs clamped;
    for (auto [index, size] : llvm::zip_equal(indices, memory.sizes))
      clamped.push_back(
          clamp(index, 0, size.to(getElementTypeOrSelf(index.type())) - 1));
    return clamped;
  }

  Expr loadContiguous(Expr offset, int64_t lanes) const {
    if (!memory.elementType.isInteger(1))
      return flat.load({offset}, lanes);
    // Booleans are bytes, but vector.load would read packed bits, and no op
    // views a memref as one of another type.
    Expr base(b,
              memref::ExtractAlignedPointerAsIndexOp::create(b, memory.base));
    Value pointer =
        LLVM::IntToPtrOp::create(b, LLVM::LLVMPointerType::get(b.getContext()),
                                 (base + offset).toI64().value());
    Value bytes = LLVM::LoadOp::create(b, VectorType::get(lanes, b.getI8Type()),
                                       pointer, /*alignment=*/1);
    return notEqual(Expr(b, bytes), 0);
  }

  Builder &b;
  Strided memory;
  Buffer flat;
  /// The type in which elements leave a branch. LLVM would widen bf16 there,
  /// and call a function to round each lane back.
  Type carried;
};

/// Elements of up to 32 bits as i32, in which they are cheap to transpose.
Expr toWords(Expr elements) {
  Builder &b = elements.builder();
  unsigned bits = getElementTypeOrSelf(elements.type()).getIntOrFloatBitWidth();
  return zeroExtend(bitcast(elements, b.getIntegerType(bits)), b.getI32Type());
}

Expr fromWords(Expr words, Type element) {
  Builder &b = words.builder();
  return bitcast(words.to(b.getIntegerType(element.getIntOrFloatBitWidth())),
                 element);
}

/// Whether `index` is the lanes' numbers plus what all lanes share.
bool countsLanes(Value index) {
  auto sum = index.getDefiningOp<arith::AddIOp>();
  auto isShared = [](Value term) {
    APInt splat;
    return term.getDefiningOp<vector::BroadcastOp>() ||
           matchPattern(term, m_ConstantInt(&splat));
  };
  if (sum)
    return isShared(sum.getLhs())
               ? countsLanes(sum.getRhs())
               : isShared(sum.getRhs()) && countsLanes(sum.getLhs());
  DenseIntElementsAttr numbers;
  return matchPattern(index, m_Constant(&numbers)) &&
         llvm::equal(numbers.getValues<APInt>(),
                     llvm::seq<uint64_t>(numbers.size()));
}

bool fitsWord(Type element) {
  return element.isIntOrFloat() && element.getIntOrFloatBitWidth() <= 32;
}

} // namespace

Expr KeyLanesReader::operator()(ReadOp read, Expr table,
                                ArrayRef<Expr> indices) const {
  if (llvm::none_of(indices, isVector))
    return readTable(read, table, indices);
  Table memory(table);
  std::optional<size_t> dimension = findKeyDimension(read);
  if (!dimension)
    return memory.loadAny(indices, lanes);
  return memory.loadRun(memory.offsetOf(indices, *dimension), *dimension,
                        firstKey.toIndex(), lanes);
}

Expr ColumnLanesReader::operator()(ReadOp read, Expr table,
                                   ArrayRef<Expr> indices) const {
  const Expr *column = llvm::find_if(indices, isVector);
  if (column == indices.end())
    return readTable(read, table, indices);
  Table memory(table);
  if (llvm::count_if(indices, isVector) > 1 || !countsLanes(*column))
    return memory.loadAny(indices, lanes);
  size_t dimension = column - indices.begin();
  return memory.loadRun(memory.offsetOf(indices, dimension), dimension,
                        laneOf(*column, 0).toIndex(), lanes);
}

Expr RowLanesReader::operator()(ReadOp read, Expr table,
                                ArrayRef<Expr> indices) const {
  if (llvm::none_of(indices, isVector))
    return readTable(read, table, indices);
  Table memory(table);
  std::optional<size_t> dimension = findKeyDimension(read);
  if (!dimension || !fitsWord(read.getType()))
    return memory.loadAny(indices, lanes);

  Builder &b = table.builder();
  Buffer square = Buffer::scratch(b, b.getI32Type(), {lanes, lanes});
  ifThen(equal(turn % lanes, 0), {}, [&] {
    Buffer rows = Buffer::scratch(b, b.getI64Type(), {lanes});
    rows.store(memory.offsetOf(indices, *dimension).toI64(), {0});
    forLoop(b, 0, lanes, 1, {}, [&](Expr lane) {
      Expr run = memory.loadRun(rows.load({lane}).toIndex(), *dimension,
                                key.toIndex(), lanes);
      square.store(toWords(run), {lane, 0});
    });
    transposeSquare(
        lanes, [&](int64_t i) { return square.load({i, 0}, lanes); },
        [&](int64_t i, Expr column) { square.store(column, {i, 0}); });
  });
  return fromWords(square.load({turn % lanes, 0}, lanes), read.getType());
}

} // namespace attn::cpu
