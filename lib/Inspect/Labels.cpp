#include "lib/Inspect/Labels.h"

#include "dialect/AttnDialect.h"
#include "lib/Target/KernelABI.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/IR/Matchers.h"
#include "llvm/Support/Regex.h"
#include "llvm/Support/ScopedPrinter.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

/// Longer formulas would make a box wider than the rest of the picture.
static constexpr size_t kMaxFormula = 56;

static std::string nameOf(Value outside) {
  auto argument = dyn_cast<BlockArgument>(outside);
  auto function =
      dyn_cast<func::FuncOp>(outside.getParentBlock()->getParentOp());
  return argument && function ? getInputName(function, argument.getArgNumber())
                              : "…";
}

static std::string nameCoordinate(int64_t axis, Operation *owner) {
  int64_t rank = cast<ShapedType>(owner->getResult(0).getType()).getRank();
  return rank <= 4 ? std::string(1, "bhij"[4 - rank + axis])
                   : fmt::format("i{}", axis);
}

static StringRef getSign(Operation *op) {
  static const llvm::StringMap<StringRef> signs = {
      {"add", "+"},   {"sub", "−"},  {"mul", "·"}, {"div", "/"}, {"rem", "%"},
      {"and", "and"}, {"ori", "or"}, {"eq", "="},  {"ne", "≠"},  {"lt", "<"},
      {"le", "≤"},    {"gt", ">"},   {"ge", "≥"}};
  if (auto compare = dyn_cast<arith::CmpIOp>(op))
    return signs.lookup(stringifyEnum(compare.getPredicate()).take_back(2));
  if (auto compare = dyn_cast<arith::CmpFOp>(op))
    return signs.lookup(stringifyEnum(compare.getPredicate()).take_back(2));
  return signs.lookup(op->getName().stripDialect().take_front(3));
}

/// A higher number binds more tightly.
static int getPrecedence(StringRef sign) {
  return llvm::StringSwitch<int>(sign)
      .Case("or", 1)
      .Case("and", 2)
      .Cases({"+", "−"}, 4)
      .Cases({"·", "/", "%"}, 5)
      .Default(3);
}

/// A scalar as a formula, in brackets if it binds less tightly than `context`.
/// Each op spends one of `budget`, since a shared value is spelled repeatedly.
static std::string spell(Value value, int context, int &budget) {
  if (auto argument = dyn_cast<BlockArgument>(value)) {
    Operation *owner = argument.getOwner()->getParentOp();
    if (isa<tensor::GenerateOp>(owner))
      return nameCoordinate(argument.getArgNumber(), owner);
    return isa<linalg::LinalgOp>(owner) && argument.getArgNumber() < 3
               ? std::string(1, "xyz"[argument.getArgNumber()])
               : nameOf(value);
  }
  Operation *op = value.getDefiningOp();
  if (--budget < 0)
    return "…";
  if (APInt number; matchPattern(value, m_ConstantInt(&number)))
    return std::to_string(number.getSExtValue());
  if (FloatAttr number; matchPattern(value, m_Constant(&number)))
    return fmt::format("{:g}", number.getValueAsDouble());
  if (auto index = dyn_cast<linalg::IndexOp>(op))
    return nameCoordinate(index.getDim(), op->getParentOp());
  if (isa<CastOpInterface>(op))
    return spell(op->getOperand(0), context, budget);
  if (StringRef sign = getSign(op);
      !sign.empty() && op->getNumOperands() == 2) {
    int precedence = getPrecedence(sign);
    std::string text = spell(op->getOperand(0), precedence, budget);
    text += " " + sign.str() + " ";
    text += spell(op->getOperand(1), precedence + 1, budget);
    return precedence < context ? "(" + text + ")" : text;
  }
  SmallVector<std::string> operands;
  for (Value operand : op->getOperands())
    operands.push_back(isa<TensorType>(operand.getType())
                           ? nameOf(operand)
                           : spell(operand, 0, budget));
  if (isa<tensor::ExtractOp>(op))
    return operands[0] + "[" + llvm::join(llvm::drop_begin(operands), ", ") +
           "]";
  return op->getName().stripDialect().str() + "(" + llvm::join(operands, ", ") +
         ")";
}

/// The op's own syntax without its operands and types, so that a new op needs
/// no case here.
static std::string describeAttnOp(Operation *op, AsmState &state) {
  static const llvm::Regex noise(
      R"(^[^=]*= attn\.| ?%[-#$._[:alnum:]]+,?| ?[a-z]*\([^)]*\)| : [if]64|[{}])");
  std::string text;
  llvm::raw_string_ostream stream(text);
  op->print(stream, state);
  while (noise.match(text))
    text = noise.sub("", text);

  SmallVector<std::string> words;
  for (StringRef word : llvm::split(StringRef(text).split(" : ").first, ' ')) {
    double number = 0;
    if (word.contains('.') && !word.rtrim(',').getAsDouble(number))
      words.push_back(fmt::format("{:g}", number));
    else if (!word.empty())
      words.push_back(word.str());
  }
  if (words.back() == "to")
    words.pop_back();
  return llvm::join(words, " ");
}

std::string describeOp(Operation *op, AsmState &state) {
  std::string name = op->getName().stripDialect().str();
  if (isa<AttnDialect>(op->getDialect()) && op->getNumRegions() == 0)
    return describeAttnOp(op, state);
  if (auto transpose = dyn_cast<linalg::TransposeOp>(op))
    return fmt::format("transpose [{}]",
                       fmt::join(transpose.getPermutation(), ", "));
  if (!isa<tensor::GenerateOp, linalg::GenericOp, linalg::MapOp>(op) ||
      op->getNumResults() != 1)
    return name;
  auto linalg = dyn_cast<linalg::LinalgOp>(op);
  if (linalg && linalg.getNumReductionLoops() > 0)
    return "reduce";
  int budget = kMaxFormula;
  std::string formula =
      spell(op->getRegion(0).front().getTerminator()->getOperand(0), 0, budget);
  return formula.size() <= kMaxFormula ? formula : "elementwise";
}

std::string describeType(Value value) {
  auto tensor = dyn_cast<RankedTensorType>(value.getType());
  if (!tensor)
    return llvm::to_string(value.getType());
  ArrayAttr names;
  if (auto place = dyn_cast<FusedLocWith<DictionaryAttr>>(value.getLoc()))
    names = place.getMetadata().getAs<ArrayAttr>("attn.dims");
  SmallVector<std::string> sizes;
  for (auto [axis, size] : llvm::enumerate(tensor.getShape())) {
    auto name = names && axis < names.size() ? dyn_cast<StringAttr>(names[axis])
                                             : nullptr;
    sizes.push_back(ShapedType::isStatic(size) ? std::to_string(size)
                    : name                     ? name.str()
                                               : "?");
  }
  return llvm::to_string(tensor.getElementType()) + "[" +
         llvm::join(sizes, ", ") + "]";
}

std::string describePlace(Location place) {
  auto line = place->findInstanceOf<FileLineColLoc>();
  if (line && line.getLine() != 0)
    return fmt::format("{}:{}", line.getFilename().str(), line.getLine());
  auto name = place->findInstanceOf<NameLoc>();
  return name ? name.getName().str() : "";
}

} // namespace attn
