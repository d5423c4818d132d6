// Draws the graph as it was written, with a cluster for each fused kernel.
#include "dialect/AttnDialect.h"
#include "lib/Inspect/Inspect.h"
#include "lib/Inspect/Labels.h"
#include "lib/Inspect/Trace.h"
#include "lib/Target/KernelABI.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Transforms/RegionUtils.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

/// Text for one of Graphviz's HTML labels, which also read a backslash.
static std::string escape(StringRef text) {
  std::string result;
  for (unsigned char c : text)
    if (StringRef("&<>\"\\").contains(c))
      result += c == '\\' ? "\\\\" : fmt::format("&#{};", int{c});
    else
      result += c < ' ' ? ' ' : c;
  return result;
}

/// The values whose contents `op` uses, as opposed to their sizes or memory.
static SetVector<Value> getDataOperands(Operation *op) {
  SetVector<Value> values;
  if (isa<tensor::DimOp, tensor::EmptyOp, PlaceholderOp>(op))
    return values;
  auto linalg = dyn_cast<linalg::LinalgOp>(op);
  for (OpOperand &use : op->getOpOperands())
    if (!linalg || !linalg.isDpsInit(&use) || linalg.isInitTensor(&use))
      values.insert(use.get());
  // The ops of a branch are drawn by themselves.
  if (auto branch = dyn_cast<scf::IfOp>(op); branch && computesTensor(op))
    for (scf::YieldOp yield : {branch.thenYield(), branch.elseYield()})
      values.insert_range(yield.getOperands());
  else
    getUsedValuesDefinedAbove(op->getRegions(), values);
  return values;
}

namespace {

class Drawing {
public:
  std::string draw(ModuleOp graph, Trace &trace);

private:
  void drawFunction(func::FuncOp function, Trace &trace);
  void drawOp(Operation *op, AsmState &state, StringRef indent);
  std::string drawNode(const void *key, StringRef title, StringRef type,
                       StringRef style);
  void drawEdges(SetVector<Value> values, const void *to);
  unsigned idOf(const void *key) {
    return ids.try_emplace(key, ids.size()).first->second;
  }

  std::string text;
  DenseMap<const void *, unsigned> ids;
};

} // namespace

static constexpr StringLiteral kPortStyle = R"(, fillcolor="#e8eaed")";

std::string Drawing::drawNode(const void *key, StringRef title, StringRef type,
                              StringRef style) {
  return fmt::format(
      R"(n{} [label=<<table border="0" cellspacing="0" cellpadding="1">)"
      R"(<tr><td><b>{}</b></td></tr>)"
      R"(<tr><td><font point-size="10" color="#5f6368">{}</font></td></tr>)"
      "</table>>{}]\n",
      idOf(key), escape(title.empty() ? " " : title), escape(type),
      style.str());
}

void Drawing::drawOp(Operation *op, AsmState &state, StringRef indent) {
  std::string types =
      llvm::join(llvm::map_range(op->getResults(), describeType), ", ");
  text += indent.str() + drawNode(op, describeOp(op, state), types, "");
}

/// Scalar ops are not drawn, so an edge passes through them to what they read.
void Drawing::drawEdges(SetVector<Value> values, const void *to) {
  for (size_t i = 0; i < values.size(); ++i) {
    Operation *op = values[i].getDefiningOp();
    if (op && !computesTensor(op))
      values.insert_range(getDataOperands(op));
    else
      // A heavy edge from the first operand keeps a chain of ops straight.
      text += fmt::format("  n{} -> n{}{}\n",
                          idOf(op ? op : values[i].getAsOpaquePointer()),
                          idOf(to), op && i == 0 ? " [weight=4]" : "");
  }
}

void Drawing::drawFunction(func::FuncOp function, Trace &trace) {
  AsmState state(function);
  for (BlockArgument input : function.getArguments())
    text += "  " + drawNode(input.getAsOpaquePointer(),
                            getInputName(function, input.getArgNumber()),
                            describeType(input), kPortStyle);

  // A box can be in one cluster only. Scores that the graph returns are also
  // computed by a product, which comes before the attention.
  DenseSet<Operation *> drawn;
  SmallVector<Trace::Fusion> fusions = trace.getFusions(function);
  for (auto &[kernel, members] : llvm::reverse(fusions)) {
    text += fmt::format("  subgraph cluster{} {{\n    label=\"fused {}\"\n",
                        idOf(kernel), kernel->getName().stripDialect().str());
    for (Operation *op : members)
      if (drawn.insert(op).second)
        drawOp(op, state, "    ");
    text += "  }\n";
  }
  for (Operation *op : getGraphOps(function)) {
    if (!computesTensor(op))
      continue;
    if (!drawn.contains(op))
      drawOp(op, state, "  ");
    drawEdges(getDataOperands(op), op);
  }

  for (OpOperand &result : function.front().getTerminator()->getOpOperands()) {
    std::string name = getOutputName(function, result.getOperandNumber());
    text += "  " + drawNode(&result, function.getName().str() + ": " + name,
                            describeType(result.get()), kPortStyle);
    drawEdges({llvm::from_range, ValueRange(result.get())}, &result);
  }
}

std::string Drawing::draw(ModuleOp graph, Trace &trace) {
  text = R"(digraph {
  graph [fontname=Helvetica, fontsize=12, ranksep=0.25, labelloc=b, labeljust=l,
         style="rounded,filled", color="#1a73e8", fillcolor="#e8f0fe", fontcolor="#174ea6"]
  node [fontname=Helvetica, fontsize=12, shape=box, style="rounded,filled",
        color="#9aa0a6", fillcolor=white, margin="0.12,0.03"]
  edge [color="#5f6368", arrowsize=0.6]
)";
  for (auto function : graph.getOps<func::FuncOp>())
    drawFunction(function, trace);
  return text + "}\n";
}

FailureOr<std::string> drawGraph(ModuleOp graph,
                                 const PipelineOptions &options) {
  FailureOr<Trace> trace = Trace::run(graph, options, Stage::Fused);
  if (failed(trace))
    return failure();
  return Drawing().draw(graph, *trace);
}

} // namespace attn
