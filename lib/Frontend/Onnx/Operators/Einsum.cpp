// Einsum, as sums over two operands at a time. Each is one `linalg.generic`, in
// which `attn-raise` finds the matrix product.

#include "lib/Frontend/Onnx/Node.h"
#include "lib/Frontend/Raise/Scores.h"

using namespace mlir;

namespace attn::import {

/// One label for each of `rank` dimensions. Those that `...` stands for count
/// down to −1.
static Integers parseLabels(StringRef term, int64_t rank) {
  auto [before, after] = term.split("...");
  int64_t hidden = rank - std::ssize(before) - std::ssize(after);
  if (hidden < 0 || (hidden > 0 && !term.contains("...")) ||
      !llvm::all_of((before + after).str(), llvm::isAlpha))
    refuse("'{}' does not label {} dimensions", term.str(), rank);
  Integers labels(before.begin(), before.end());
  llvm::append_range(labels, llvm::seq<int64_t>(-hidden, 0));
  llvm::append_range(labels, after);
  return labels;
}

namespace {

/// Here the loops of an operand are its labels.
class Contraction {
public:
  explicit Contraction(const Node &node);
  Tensor run();

private:
  void parseResult(StringRef equation, StringRef term);
  void unifySizes();
  Integers findKept(ArrayRef<size_t> taken) const;
  double countPoints(ArrayRef<size_t> taken) const;
  Operand contract(ArrayRef<size_t> taken, Integers labels);

  Emitter &emit;
  Type type;
  std::vector<Operand> operands;
  Integers result;
  std::map<int64_t, Size> sizes;
};

} // namespace

Contraction::Contraction(const Node &node)
    : emit(node.emit), type(node[0].element()) {
  std::string equation = node.text("equation", "");
  std::erase(equation, ' ');
  auto [left, right] = StringRef(equation).split("->");
  SmallVector<StringRef> terms(llvm::split(left, ','));
  if (terms.size() != node.inputs.size())
    refuse("the equation '{}' is not for {} inputs", equation,
           node.inputs.size());
  for (auto [i, term] : llvm::enumerate(terms))
    operands.push_back({node[i], parseLabels(term, node[i].rank())});
  requireSameType(node.inputs);
  parseResult(equation, right);
  unifySizes();
}

void Contraction::parseResult(StringRef equation, StringRef term) {
  std::map<int64_t, int> counts;
  for (const Operand &operand : operands)
    for (int64_t label : operand.loops)
      ++counts[label];
  if (equation.contains("->")) {
    int64_t hidden =
        counts.empty() ? 0 : std::max<int64_t>(-counts.begin()->first, 0);
    result = parseLabels(term, std::ssize(term) +
                                   (term.contains("...") ? hidden - 3 : 0));
  } else {
    for (auto [label, count] : counts)
      if (label < 0 || count == 1)
        result.push_back(label);
  }
  for (int64_t label : result)
    if (!counts.erase(label))
      refuse("each label of the result must be in an input, and appear once");
}

void Contraction::unifySizes() {
  bool takesWeights = llvm::any_of(operands, [](const Operand &operand) {
    return isMadeOfScores(operand.tensor.value);
  });
  for (const auto &[tensor, labels] : operands)
    for (auto [label, size] : llvm::zip(labels, tensor.shape)) {
      Size &known = sizes.try_emplace(label, 1).first->second;
      // Attention cannot fuse if its weights may stretch along the keys.
      if (takesWeights && !llvm::is_contained(result, label) && known != 1 &&
          size != 1)
        emit.symbols.requireEqual(known, size, "the contracted sizes");
      known = emit.symbols.broadcast(known, size);
    }
  for (auto &[tensor, labels] : operands)
    tensor =
        emit.within(tensor, llvm::map_to_vector(labels, [&](int64_t label) {
                      return sizes[label];
                    }));
}

/// The labels of the operands `taken` that the result or another one needs.
Integers Contraction::findKept(ArrayRef<size_t> taken) const {
  SetVector<int64_t> kept;
  for (size_t i : taken)
    kept.insert_range(operands[i].loops);
  kept.remove_if([&](int64_t label) {
    return !llvm::is_contained(result, label) &&
           llvm::all_of(llvm::seq(operands.size()), [&](size_t i) {
             return llvm::is_contained(taken, i) ||
                    !llvm::is_contained(operands[i].loops, label);
           });
  });
  return Integers(kept.getArrayRef());
}

double Contraction::countPoints(ArrayRef<size_t> taken) const {
  // A guess that only decides the order.
  constexpr int64_t typicalSize = 256;
  SetVector<int64_t> labels;
  for (size_t i : taken)
    labels.insert_range(operands[i].loops);
  double count = 1;
  for (int64_t label : labels)
    count *=
        static_cast<double>(sizes.at(label).asConstant().value_or(typicalSize));
  return count;
}

/// Multiplies the operands `taken`, and sums over all but `labels`.
Operand Contraction::contract(ArrayRef<size_t> taken, Integers labels) {
  SetVector<int64_t> order(llvm::from_range, labels);
  SmallVector<Operand, 2> factors;
  for (size_t i : taken) {
    order.insert_range(operands[i].loops);
    for (int64_t &loop : factors.emplace_back(operands[i]).loops)
      loop = llvm::find(order, loop) - order.begin();
  }
  // Along a static 1, these operands may not have the label's full size.
  Shape loops(order.size(), 1);
  for (const auto &[tensor, own] : factors)
    for (auto [loop, size] : llvm::zip(own, tensor.shape))
      if (size != 1)
        loops[loop] = size;

  Type wide = widened(type);
  auto multiplyAll = [&](Elements x) {
    Expr first = x[0].to(wide);
    return x.size() == 1 ? first : first * x[1].to(wide);
  };
  if (order.size() == labels.size())
    return {emit.compute(wide, loops, factors, {},
                         [&](Point, Elements x) { return multiplyAll(x); }),
            labels};
  return {emit.reduce(wide, loops, factors, loopRange(0, std::ssize(labels)), 0,
                      [&](Elements x) {
                        return x.back() + multiplyAll(x.drop_back());
                      }),
          labels};
}

Tensor Contraction::run() {
  for (size_t i = 0; operands.size() > 1 && i < operands.size(); ++i)
    if (Integers kept = findKept(i); kept.size() < operands[i].loops.size())
      operands[i] = contract(i, kept);
  while (operands.size() > 2) {
    // The cheapest pair, but an outer product only if nothing else is left.
    auto costOf = [&](const std::array<size_t, 2> &pair) {
      bool isOuter = llvm::none_of(operands[pair[0]].loops, [&](int64_t label) {
        return llvm::is_contained(operands[pair[1]].loops, label);
      });
      return std::pair(isOuter, countPoints(pair));
    };
    std::array<size_t, 2> best = {0, 1};
    for (size_t j : llvm::seq(operands.size()))
      for (size_t i : llvm::seq(j))
        if (costOf({i, j}) < costOf(best))
          best = {i, j};
    operands[best[0]] = contract(best, findKept(best));
    operands.erase(operands.begin() + static_cast<int64_t>(best[1]));
  }
  Operand last = contract(llvm::to_vector(llvm::seq(operands.size())), result);
  return emit.convert(last.tensor, type);
}

Tensors einsum(const Node &node) { return {Contraction(node).run()}; }

} // namespace attn::import
