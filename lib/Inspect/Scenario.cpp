#include "lib/Inspect/Scenario.h"

#include "dialect/Axes.h"
#include "dialect/GradientOps.h"
#include "dialect/Tensors.h"
#include "lib/Fusion/MatchAttention.h"
#include "lib/Inspect/Trace.h"
#include "lib/Target/KernelABI.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace attn {

using Number = Evaluator::Number;

AttentionSizes::AttentionSizes(Builder &b, AttentionOp op) {
  View output(op.getOutputs()[0], op.getOutputLayoutAttr());
  queries = sizeOf(b, output[kRows]);
  valueWidth = sizeOf(b, output[kColumns]);
  keys = sizeOf(b, keyOf(op)[kRows]);
  keyWidth = sizeOf(b, keyOf(op)[kColumns]);
  if (Value table = op.getPageTable())
    keys = keys * sizeOf(b, {table, 1});
  matrices = indexConstant(b, 1);
  for (int64_t i : llvm::seq<int64_t>(op.getRank() - 2))
    matrices = matrices * sizeOf(b, output[i]);
}

AttentionOp findAttention(Operation *op) {
  auto backward = dyn_cast<AttentionBackwardOp>(op);
  if (!backward)
    return dyn_cast<AttentionOp>(op);
  return cast<AttentionOp>(
      OpBuilder(op).insert(backward.createForward().release()));
}

static bool parseSizes(StringRef text, char separator,
                       SmallVectorImpl<int64_t> &sizes) {
  return llvm::all_of(llvm::split(text, separator), [&](StringRef part) {
    int64_t &size = sizes.emplace_back();
    return llvm::to_integer(part, size, 10) && 0 <= size &&
           size <= ATTN_MAX_SIZE;
  });
}

namespace {

class Chooser {
public:
  explicit Chooser(func::FuncOp function) : function(function) {}

  LogicalResult readInput(StringRef item);
  LogicalResult readLengths(StringRef text);
  void propagate();
  void chooseTheRest();
  LogicalResult check();

  Evaluator numbers;

private:
  InFlightDiagnostic refuse() { return emitError(function.getLoc()); }
  void solve(Value size, int64_t wanted);
  SmallVector<std::array<Value, 2>> findScoreSizes();

  func::FuncOp function;
};

} // namespace

LogicalResult Chooser::readInput(StringRef item) {
  auto [name, text] = item.rsplit('=');
  SmallVector<std::string> names;
  for (unsigned index : llvm::seq(function.getNumArguments()))
    names.push_back(getInputName(function, index));
  unsigned index = llvm::find(names, name) - names.begin();
  if (index == names.size())
    return refuse() << "--inputs: @" << function.getName() << " has no input '"
                    << name << "'; choose from " << llvm::join(names, ", ");

  Type type = function.getArgumentTypes()[index];
  if (auto tensor = dyn_cast<RankedTensorType>(type)) {
    SmallVector<int64_t> shape;
    if (!parseSizes(text, 'x', shape) ||
        failed(verifyCompatibleShape(shape, tensor.getShape())))
      return refuse() << "--inputs: '" << text << "' is not a shape of '"
                      << name << "', a " << type;
    for (auto [axis, size] : llvm::enumerate(shape))
      numbers.set({index, axis}, size);
    return success();
  }
  int64_t number = 0;
  if (!type.isIntOrIndex() || !llvm::to_integer(text, number, 10))
    return refuse() << "--inputs takes an integer for an integer scalar, not '"
                    << text << "' for '" << name << "', of type " << type;
  numbers.set({index, kScalar}, number);
  return success();
}

/// Gives a size the number of one that must equal it.
void Chooser::propagate() {
  for (bool changed = true; std::exchange(changed, false);)
    for (auto require : function.getOps<RequireOp>()) {
      auto equality = require.getCondition().getDefiningOp<arith::CmpIOp>();
      if (!equality || equality.getPredicate() != arith::CmpIPredicate::eq)
        continue;
      for (unsigned side : {0, 1}) {
        Value size = equality->getOperand(side);
        Number other = numbers.valueOf(equality->getOperand(1 - side));
        std::set<Variable> open = numbers.findMissing(size);
        if (other && open.size() == 1 && open.begin()->second != kScalar) {
          solve(size, *other);
          changed = true;
        }
      }
    }
}

/// Makes `size` the number `wanted`, if it is open and linear in one variable.
/// So it is after a past is appended, or pages are counted.
void Chooser::solve(Value size, int64_t wanted) {
  std::set<Variable> open = numbers.findMissing(size);
  std::erase_if(open, [](Variable x) { return x.second == kScalar; });
  if (open.empty())
    return;
  for (Variable other : llvm::drop_begin(open))
    numbers.set(other, 1);
  auto at = [&](int64_t x) {
    numbers.set(*open.begin(), x);
    return numbers.valueOf(size).value_or(0);
  };
  int64_t offset = at(0), slope = at(1) - offset;
  if (slope > 0 && wanted >= offset)
    at((wanted - offset) / slope);
}

/// The queries and keys of each attention, whether it fused or not.
SmallVector<std::array<Value, 2>> Chooser::findScoreSizes() {
  SmallVector<std::array<Value, 2>> found;
  for (Operation *op : getGraphOps(function)) {
    Builder b(op->getLoc(), op->getNextNode() ? op->getNextNode() : op);
    Operation *source = Trace::anchorOf(op->getLoc());
    if (AttentionOp attention = findAttention(op)) {
      AttentionSizes sizes(b, attention);
      found.push_back({sizes.queries, sizes.keys});
    } else if (isa_and_present<SoftmaxOp, DecayOp>(source) &&
               computesTensor(op) &&
               op->getResultTypes() == source->getResultTypes()) {
      if (Exprs sizes = sizesOf(b, op->getResult(0)); sizes.size() >= 2)
        found.push_back({atRows(sizes), atColumns(sizes)});
    }
  }
  return found;
}

LogicalResult Chooser::readLengths(StringRef text) {
  SmallVector<int64_t> lengths;
  if (text.empty())
    lengths = {kDefaultLength};
  else if (!parseSizes(text, ',', lengths) || lengths.size() > 2)
    return refuse() << "--lengths takes QUERIES,KEYS or one number for both, "
                       "each from 0 to 2^29, not '"
                    << text << "'";
  lengths.resize(2, lengths.front());

  SmallVector<std::array<Value, 2>> scores = findScoreSizes();
  for (const std::array<Value, 2> &sizes : scores)
    for (auto [size, wanted] : llvm::zip(sizes, lengths)) {
      solve(size, wanted);
      propagate();
    }
  if (text.empty())
    return success();
  if (scores.empty())
    return refuse() << "--lengths: the graph has no attention; use --inputs";
  for (auto [size, wanted, what] :
       llvm::zip(scores.front(), lengths, std::array{"queries", "keys"}))
    if (Number actual = numbers.valueOf(size); actual && actual != wanted)
      return refuse() << "--lengths asks for " << wanted << " " << what
                      << ", but the graph and the other sizes make " << *actual;
  return success();
}

void Chooser::chooseTheRest() {
  for (BlockArgument input : function.getArguments())
    if (auto tensor = dyn_cast<RankedTensorType>(input.getType()))
      for (int64_t axis : llvm::seq(tensor.getRank()))
        if (!numbers.sizeOf({input, axis})) {
          numbers.set({input.getArgNumber(), axis}, 1);
          propagate();
        }
  // From Stage::Tiled on, the results are further arguments.
  unsigned index = function.getNumArguments();
  for (Value result : function.front().getTerminator()->getOperands()) {
    if (auto tensor = dyn_cast<RankedTensorType>(result.getType()))
      for (int64_t axis : llvm::seq(tensor.getRank()))
        numbers.set({index, axis}, numbers.sizeOf({result, axis}));
    ++index;
  }
}

LogicalResult Chooser::check() {
  for (auto require : function.getOps<RequireOp>()) {
    if (numbers.valueOf(require.getCondition()) != 0)
      continue;
    InFlightDiagnostic error = emitError(require.getLoc());
    StringRef rest = require.getMessage();
    for (Value value : require.getValues()) {
      Number number = numbers.valueOf(value);
      error << rest.split("{}").first
            << (number ? std::to_string(*number) : "?");
      rest = rest.split("{}").second;
    }
    return error << rest << "; choose other sizes with --inputs";
  }
  return success();
}

FailureOr<Evaluator> chooseSizes(func::FuncOp function,
                                 const Question &question) {
  Chooser chooser(function);
  if (!question.inputs.empty())
    for (StringRef item : llvm::split(question.inputs, ','))
      if (failed(chooser.readInput(item)))
        return failure();
  chooser.propagate();
  if (failed(chooser.readLengths(question.lengths)))
    return failure();
  chooser.chooseTheRest();
  if (failed(chooser.check()))
    return failure();
  return std::move(chooser.numbers);
}

} // namespace attn
