#include "lib/Backend/CPU/Product/Codes/CodedMatrix.h"

#include "dialect/Tensors.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Interfaces/InferIntRangeInterface.h"

using namespace mlir;

namespace attn::cpu {
namespace {

/// Sums of bytes' products over a block must fit an i32.
constexpr int64_t mostBlock = 1 << 15;

/// Values of a region that yields `(code − zero) · scale`. The last two may be
/// null.
struct Terms {
  Value code, zero, scale;
};

ConstantIntRanges findRange(Value value,
                            DenseMap<Value, ConstantIntRanges> &known) {
  if (auto found = known.find(value); found != known.end())
    return found->second;
  ConstantIntRanges range = ConstantIntRanges::maxRange(
      ConstantIntRanges::getStorageBitwidth(value.getType()));
  auto op = value.getDefiningOp<InferIntRangeInterface>();
  if (op && llvm::all_of(op->getOperandTypes(),
                         [](Type type) { return type.isIntOrIndex(); })) {
    auto operands = llvm::map_to_vector(op->getOperands(), [&](Value operand) {
      return IntegerValueRange(findRange(operand, known));
    });
    op.inferResultRangesFromOptional(
        operands, [&](Value result, const IntegerValueRange &inferred) {
          if (result == value && !inferred.isUninitialized())
            range = inferred.getValue();
        });
  }
  known.insert({value, range});
  return range;
}

/// Each way to read `weight` as terms.
SmallVector<Terms> listTerms(Value weight) {
  SmallVector<Terms> all;
  auto add = [&](Value number, Value scale) {
    Value zero;
    if (auto difference = number.getDefiningOp<arith::SubFOp>()) {
      number = difference.getLhs();
      zero = difference.getRhs();
    }
    Operation *conversion = number.getDefiningOp();
    if (!isa_and_present<arith::SIToFPOp, arith::UIToFPOp>(conversion))
      return;
    Value code = conversion->getOperand(0);
    if (auto difference = code.getDefiningOp<arith::SubIOp>();
        difference && !zero && isa<arith::SIToFPOp>(conversion)) {
      // It must not wrap.
      if (code.getType().getIntOrFloatBitWidth() >= 16)
        all.push_back({difference.getLhs(), difference.getRhs(), scale});
    }
    DenseMap<Value, ConstantIntRanges> known;
    if (isa<arith::SIToFPOp>(conversion) ||
        findRange(code, known).smin().isNonNegative())
      all.push_back({code, zero, scale});
  };
  if (auto product = weight.getDefiningOp<arith::MulFOp>()) {
    add(product.getLhs(), product.getRhs());
    add(product.getRhs(), product.getLhs());
  }
  add(weight, {});
  return all;
}

} // namespace

std::optional<CodedMatrix> CodedMatrix::find(ProductOp op, unsigned weight) {
  Region *region = op.getLoad(1 + weight);
  auto type = cast<ShapedType>(op.getWeights()[weight].getType());
  if (!region || !op.hasPureTensorSemantics() || type.getRank() != 2 ||
      !type.hasStaticShape() || type.getNumElements() == 0)
    return std::nullopt;
  IRMapping captures;
  captures.map(region->getArguments().drop_front(2), op.getCaptures());
  unsigned along = op.getTransposeWeights();

  for (auto [code, zero, scale] :
       listTerms(region->front().back().getOperand(0))) {
    CodedMatrix matrix;
    matrix.context = op.getContext();
    matrix.columns = type.getDimSize(1 - along);
    matrix.depth = type.getDimSize(along);
    matrix.inputIsBytes = op.getInputIsBytes();
    matrix.zeroIsFloat = zero && zero.getType().isF32();
    if (auto wide = scale ? scale.getDefiningOp<arith::ExtFOp>() : nullptr;
        wide && wide.getIn().getType().getIntOrFloatBitWidth() == 16)
      scale = wide.getIn();
    if (scale)
      matrix.format.scale = cast<FloatType>(scale.getType());
    auto compile = [&](Value value, std::optional<ConstantCode> &result) {
      if (value)
        result = ConstantCode::of(value, region->getArgument(1 - along),
                                  region->getArgument(along), captures);
      return !value || result;
    };
    DenseMap<Value, ConstantIntRanges> known;
    ConstantIntRanges range = findRange(code, known);
    if (range.smin().isSignedIntN(12) && range.smax().isSignedIntN(12) &&
        compile(code, matrix.code) && compile(zero, matrix.zero) &&
        compile(scale, matrix.scale) &&
        matrix.chooseFormat(range.smin().getSExtValue(),
                            range.smax().getSExtValue()))
      return matrix;
  }
  return std::nullopt;
}

SmallVector<int64_t> CodedMatrix::listBlocks() const {
  return llvm::map_to_vector(llvm::seq(format.blocks),
                             [&](int64_t i) { return i * format.block; });
}

double CodedMatrix::readZero(int64_t number) const {
  return zeroIsFloat ? std::bit_cast<float>(uint32_t(number)) : double(number);
}

bool CodedMatrix::chooseFormat(int64_t leastCode, int64_t greatestCode) {
  format.block = std::gcd(zero ? zero->findBlock(depth) : 0,
                          scale ? scale->findBlock(depth) : 0);
  if (format.block == 0)
    format.block = std::min<int64_t>(llvm::alignTo(depth, 16), mostBlock);
  if (format.block % 16 != 0 || format.block > mostBlock)
    return false;
  format.blocks = llvm::divideCeilSigned(depth, format.block);

  double least = 0, greatest = 0;
  if (zero) {
    ConstantCode::Evaluator zeros(*zero, listBlocks());
    least = greatest = readZero(zeros(0).front());
    for (int64_t column : llvm::seq(columns))
      for (int64_t number : zeros(column)) {
        double own = readZero(number);
        if (own != std::round(own) || std::abs(own) > INT16_MAX)
          return false;
        least = std::min(least, own);
        greatest = std::max(greatest, own);
      }
    for (ArrayRef<char> table : zero->getTables())
      dropPages(context, table);
  }
  lowest = std::min(leastCode, int64_t(least));
  int64_t span = std::max(greatestCode, int64_t(greatest)) - lowest;
  format.bits = span < 4 ? 2 : span < 16 ? 4 : 8;
  if (least == greatest)
    format.zero = int64_t(least) - lowest;

  int64_t stored = 0;
  for (ArrayRef<char> table : code->getTables())
    stored += std::ssize(table);
  return span < 256 && columns * depth * format.bits <= stored * 8;
}

ShapedType CodedMatrix::getType() const {
  return RankedTensorType::get(
      {llvm::divideCeilSigned(columns, CodeLayout::slabColumns),
       getLayout().countSlabWords()},
      Float32Type::get(context));
}

SmallVector<ArrayRef<char>> CodedMatrix::getTables() const {
  SmallVector<ArrayRef<char>> tables = code->getTables();
  if (scale)
    tables.append(scale->getTables());
  if (!format.zero)
    tables.append(zero->getTables());
  return tables;
}

std::vector<int64_t> CodedMatrix::getKey() const {
  std::vector<int64_t> key = {columns, depth, inputIsBytes, zeroIsFloat};
  for (const std::optional<ConstantCode> *part : {&code, &zero, &scale})
    llvm::append_range(key,
                       *part ? (*part)->getKey() : std::vector<int64_t>(1));
  return key;
}

class CodedMatrix::ColumnWriter {
public:
  explicit ColumnWriter(const CodedMatrix &matrix)
      : matrix(matrix), layout(matrix.getLayout()),
        codes(*matrix.code, llvm::to_vector(llvm::seq(matrix.depth))),
        words(layout.codes.end()) {
    if (matrix.scale)
      scales.emplace(*matrix.scale, matrix.listBlocks());
    if (!matrix.format.zero)
      zeros.emplace(*matrix.zero, matrix.listBlocks());
  }

  /// Its words, until the next call. Past the depth, the codes are 0.
  ArrayRef<uint32_t> operator()(int64_t column) {
    llvm::fill(words, 0);
    if (scales)
      write(layout.scales, (*scales)(column), 0);
    if (zeros)
      write(layout.zeros,
            llvm::map_to_vector(
                (*zeros)(column),
                [&](int64_t x) { return int64_t(matrix.readZero(x)); }),
            matrix.lowest);
    ArrayRef<int64_t> own = codes(column);
    write(layout.codes, own, matrix.lowest);
    if (layout.totals.count) {
      int64_t zero = layout.format.zero.value_or(words[layout.zeros.first]);
      words[layout.totals.first] = std::reduce(own.begin(), own.end()) -
                                   matrix.lowest * matrix.depth -
                                   zero * layout.codes.count;
    }
    return words;
  }

private:
  void write(Plane plane, ArrayRef<int64_t> numbers, int64_t lowest) {
    uint32_t mask = ~0U >> (32 - plane.bits), *first = &words[plane.first];
    uint64_t bit = 0;
    for (int64_t number : numbers) {
      first[bit / 32] |= (uint32_t(number - lowest) & mask) << bit % 32;
      bit += plane.bits;
    }
  }

  const CodedMatrix &matrix;
  CodeLayout layout;
  ConstantCode::Evaluator codes;
  std::optional<ConstantCode::Evaluator> scales, zeros;
  std::vector<uint32_t> words;
};

void CodedMatrix::operator()(PieceSink sink) const {
  constexpr int64_t width = CodeLayout::slabColumns;
  int64_t slabWords = getLayout().countSlabWords();
  int64_t most = llvm::divideCeilSigned(kPieceBytes / 4, slabWords) * width;
  ColumnWriter writer(*this);
  std::vector<uint32_t> piece;
  for (int64_t first = 0; first < columns; first += most) {
    int64_t count = std::min(most, columns - first);
    piece.assign(llvm::divideCeilSigned(count, width) * slabWords, 0);
    for (int64_t i = 0; i < count; ++i) {
      int64_t place = i / width * slabWords + i % width;
      for (uint32_t word : writer(first + i))
        piece[std::exchange(place, place + width)] = word;
    }
    for (ArrayRef<char> table : getTables())
      dropPages(context, table);
    sink({reinterpret_cast<const char *>(piece.data()), piece.size() * 4});
  }
}

std::optional<CodedMatrix::Copy>
CodedMatrix::findCopy(ArrayRef<char> table) const {
  CodeLayout layout = getLayout();
  ColumnWriter writer(*this);
  for (Plane plane : {layout.codes, layout.scales, layout.zeros}) {
    int64_t bytes = llvm::divideCeilSigned(plane.count * plane.bits, 8);
    if (bytes * columns != std::ssize(table))
      continue;
    auto differ = [&](int64_t column, ArrayRef<uint32_t> words, int64_t i) {
      return uint8_t(words[plane.first + i / 4] >> i % 4 * 8 ^
                     table[column * bytes + i]);
    };
    uint8_t flipped = differ(0, writer(0), 0);
    auto isCopy = [&](int64_t column) {
      ArrayRef<uint32_t> words = writer(column);
      for (int64_t i = 0; i < bytes; ++i)
        if (differ(column, words, i) != flipped)
          return false;
      return true;
    };
    bool matches = llvm::all_of(llvm::seq(columns), isCopy);
    for (ArrayRef<char> own : getTables())
      dropPages(context, own);
    if (matches)
      return Copy{plane, flipped};
  }
  return std::nullopt;
}

} // namespace attn::cpu
