// Walks a model's nodes, and inlines its functions and its branches.

#include "lib/Frontend/Onnx/ImportOnnx.h"

#include "attn/Runtime.h"
#include "dialect/AttnDialect.h"
#include "lib/Frontend/Onnx/Branch.h"
#include "lib/Frontend/Onnx/Model.h"
#include "lib/Frontend/Onnx/Weights.h"
#include "lib/Target/KernelABI.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/Verifier.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;
using namespace attn;
using namespace attn::import;

namespace {

/// The names that a graph, a branch or a function can see.
struct Scope {
  Scope *outer = nullptr;
  /// Those of the call that a function is inlined for.
  Attributes attributes;
  /// Of a branch that sizes may leave out.
  Branch *branch = nullptr;
  llvm::StringMap<Tensor> tensors;
  llvm::StringMap<const onnx::TensorProto *> initializers;
};

struct Request {
  llvm::MemoryBufferRef file;
  ArrayRef<std::string> feeds;
  /// Whether the sizes that have one name are required to be equal.
  bool trustsNames;
  /// Whether an `If` may be left to the call.
  bool defersBranches;
};

/// An `If` whose condition is not known.
struct OpenCondition : Refusal {
  OpenCondition() : Refusal("its condition is not known") {}
};

class Importer {
public:
  Importer(const Model &model, func::FuncOp function, const Request &request,
           Location &place)
      : model(model), request(request), function(function), place(place),
        emit(place, *function.addEntryBlock()), weights(emit, request.file) {}

  void run();

private:
  void moveTo(const Twine &name);
  DictionaryAttr describe(StringRef name, const Format *format);
  Tensor addScalar(Type element, ArrayRef<int64_t> sizes);
  Tensor addTensor(const onnx::ValueInfoProto &input, RankedTensorType type,
                   int64_t perWord);
  void addInput(const onnx::ValueInfoProto &input, Scope &scope);
  void addInputs(const onnx::GraphProto &graph, Scope &scope);
  Tensor lookUp(const std::string &name, Scope &scope);
  void importNodes(const Nodes &nodes, Scope &scope);
  Tensors importGraph(const onnx::GraphProto &graph, Scope &scope);
  Tensors inlineBranch(const Node &node, Scope &scope);
  Tensors inlineAttribute(const Node &node, StringRef name,
                          ArrayRef<Tensor> inputs, Scope &scope);
  Tensors inlineCall(const onnx::FunctionProto &callee, const Node &node);

  const Model &model;
  const Request &request;
  func::FuncOp function;
  /// Where a refusal is reported.
  Location &place;
  Emitter emit;
  Weights weights;
  llvm::StringMap<Size> namedSizes;
  SmallVector<DictionaryAttr> inputAttributes;
  int64_t depth = 0;
};

} // namespace

void Importer::moveTo(const Twine &name) {
  place = NameLoc::get(emit.b.getStringAttr(name), function.getLoc());
  emit.setLoc(place);
}

DictionaryAttr Importer::describe(StringRef name, const Format *format) {
  NamedAttrList attributes;
  attributes.set(kNameAttr, emit.b.getStringAttr(name));
  if (format && !format->isFloat())
    attributes.set(kUnsignedAttr, emit.b.getUnitAttr());
  return attributes.getDictionary(function.getContext());
}

/// Of an input or an output. The ABI has no unsigned type but that of bytes.
static Type getDeclaredType(attn::Builder &b, const Format &format) {
  if (format.bits > 8)
    refuse("the data type {} is not supported for inputs and outputs",
           format.name.str());
  return format.declaredType(b);
}

/// Sizes may depend on a scalar argument, but not on a tensor's data.
Tensor Importer::addScalar(Type element, ArrayRef<int64_t> sizes) {
  Value argument = function.front().addArgument(element, place);
  return emit.fromScalars(element, Shape(sizes.begin(), sizes.end()), argument);
}

/// An element of `type` holds `perWord` of those in a declared row.
Tensor Importer::addTensor(const onnx::ValueInfoProto &input,
                           RankedTensorType type, int64_t perWord) {
  Value argument = function.front().addArgument(type, place);
  Shape shape;
  for (auto [i, dimension] :
       llvm::enumerate(input.type().tensor_type().shape().dim())) {
    if (!type.isDynamicDim(i)) {
      shape.push_back(type.getDimSize(i));
      continue;
    }
    const std::string &name = dimension.dim_param();
    bool isNamed = !llvm::is_contained({"", "?", "None", "-1"}, name);
    Expr value(emit.prologue, tensor::DimOp::create(emit.prologue, argument,
                                                    static_cast<int64_t>(i)));
    Size size =
        emit.symbols.declare(value, fmt::format("{}[{}]", input.name(), i));
    // Exporters give one name to sizes that differ, and runtimes let them.
    if (isNamed) {
      Size named =
          std::cmp_equal(i + 1, type.getRank()) ? size * perWord : size;
      const Size &first = namedSizes.try_emplace(name, named).first->second;
      emit.symbols.suppose(first, named);
      if (request.trustsNames)
        emit.symbols.requireEqual(first, named,
                                  "the sizes named '" +
                                      withoutPlaceholders(name) + "'");
    }
    shape.push_back(size);
  }
  return emit.withShape(argument, shape);
}

void Importer::addInput(const onnx::ValueInfoProto &input, Scope &scope) {
  moveTo("input '" + input.name() + "'");
  const onnx::TypeProto::Tensor &declared = input.type().tensor_type();
  if (!declared.has_shape())
    refuse("it must be a tensor of a known rank");
  const Format *format = Format::find(declared.elem_type());
  if (format && format->isOrdinary() && format->lowest < 0)
    format = nullptr;
  Type element = format ? getDeclaredType(emit.b, *format)
                        : getElementType(emit.b, declared.elem_type());
  SmallVector<int64_t> sizes;
  for (const auto &dimension : declared.shape().dim()) {
    // Some converters write −1 for a dynamic size.
    bool isStatic = dimension.has_dim_value() && dimension.dim_value() >= 0;
    sizes.push_back(isStatic ? dimension.dim_value() : ShapedType::kDynamic);
  }
  if (sizes.size() > ATTN_MAX_RANK)
    refuse("it has {} dimensions; the limit is {}", sizes.size(),
           ATTN_MAX_RANK);
  bool isScalar = model.isDecisive(input.name()) &&
                  llvm::count(sizes, 1) == std::ssize(sizes);
  int64_t perWord = format ? format->perWord() : 1;
  if (perWord > 1 && (sizes.empty() || ShapedType::isStatic(sizes.back()))) {
    if (sizes.empty() || sizes.back() % perWord != 0)
      refuse("its rows of {} must fill whole bytes", format->name.str());
    sizes.back() /= perWord;
  }
  Tensor tensor =
      isScalar && !format
          ? addScalar(element, sizes)
          : addTensor(input, RankedTensorType::get(sizes, element), perWord);
  if (format) {
    Shape shape = tensor.shape;
    if (perWord > 1)
      shape.back() = shape.back() * perWord;
    tensor = emit.unpack(tensor, *format, shape);
  }
  if (!scope.tensors.try_emplace(input.name(), tensor).second)
    refuse("two inputs have this name");
  inputAttributes.push_back(describe(input.name(), format));
}

void Importer::addInputs(const onnx::GraphProto &graph, Scope &scope) {
  for (const onnx::ValueInfoProto &input : graph.input())
    if (!scope.initializers.contains(input.name()))
      addInput(input, scope);
  for (const onnx::ValueInfoProto &input : graph.input())
    if (scope.initializers.contains(input.name()) &&
        llvm::is_contained(request.feeds, input.name()))
      addInput(input, scope);
}

Tensor Importer::lookUp(const std::string &name, Scope &scope) {
  if (auto found = scope.tensors.find(name); found != scope.tensors.end()) {
    if (found->second.value)
      found->second = emit.refresh(found->second);
    return found->second;
  }
  if (const onnx::TensorProto *initializer = scope.initializers.lookup(name))
    return scope.tensors[name] = weights.load(*initializer);
  if (!scope.outer)
    refuse("nothing computes '{}'", name);
  auto find = [&] { return lookUp(name, *scope.outer); };
  return scope.branch ? scope.tensors[name] = scope.branch->admit(find)
                      : find();
}

static Tensors convert(const Operator &entry, const Node &node) {
  if (node.inputs.size() > entry.maxInputs)
    refuse("it takes at most {} inputs, but has {}", entry.maxInputs,
           node.inputs.size());
  for (StringRef name : node.attributes.keys())
    if (!llvm::is_contained(llvm::split(entry.attributes, ' '), name))
      refuse("the attribute '{}' is not supported", name.str());
  bool copies = entry.source == Source::FirstInput;
  for (auto [i, input] : llvm::enumerate(node.inputs))
    if (input.format && entry.source != Source::Quantized &&
        entry.name != "Concat" && (!copies || i > 0))
      refuse("the data type {} is not supported here; it needs "
             "DequantizeLinear",
             input.format->name.str());
  bool takesBytes = !entry.name.starts_with("Cast") &&
                    llvm::any_of(node.inputs, std::mem_fn(&Tensor::isUnsigned));

  Tensors results = entry.convert(node);
  auto hasSign = [](const Tensor &input) { return input.isNonNegative; };
  for (Tensor &result : results) {
    result.isNonNegative |= copies ? hasSign(node[0])
                                   : entry.source == Source::MonotonicInputs &&
                                         llvm::all_of(node.inputs, hasSign);
    if (copies) {
      result.isUnsigned = node[0].isUnsigned;
      result.format = node[0].format;
    } else if (takesBytes && result.element().isInteger(16) &&
               !node.emit.hasWords(result)) {
      result = wrapToBytes(node.emit, result);
    }
  }
  return results;
}

Tensors Importer::inlineBranch(const Node &node, Scope &scope) {
  const Tensor &condition = node[0];
  if (!condition.isBoolean())
    refuse("its condition must be boolean");
  emit.symbols.requireEqual(product(condition.shape), 1,
                            "the size of its condition and 1");
  Location caller = place;
  auto inlineSide = [&](bool side, Branch *branch) {
    const onnx::AttributeProto *graph =
        node.attributes.lookup(side ? "then_branch" : "else_branch");
    if (!graph)
      refuse("a branch is missing");
    Scope inner = {
        .outer = &scope, .attributes = scope.attributes, .branch = branch};
    Tensors results = importGraph(graph->g(), inner);
    emit.setLoc(place = caller);
    return results;
  };
  if (condition.known)
    if (auto taken = emit.symbols.sizeOf(condition.known->front()).asConstant())
      return inlineSide(*taken != 0, nullptr);
  if (!request.defersBranches)
    throw OpenCondition();
  return choose(emit, condition, inlineSide);
}

Tensors Importer::inlineAttribute(const Node &node, StringRef name,
                                  ArrayRef<Tensor> inputs, Scope &scope) {
  const onnx::GraphProto &graph = node.attributes.at(name)->g();
  if (graph.input_size() != std::ssize(inputs))
    refuse("'{}' must be a graph with {} input", name.str(), inputs.size());
  Scope inner = {.outer = &scope, .attributes = scope.attributes};
  for (auto [declared, input] : llvm::zip(graph.input(), inputs))
    inner.tensors[declared.name()] = input;
  Location caller = place;
  Tensors results = importGraph(graph, inner);
  emit.setLoc(place = caller);
  return results;
}

Tensors Importer::inlineCall(const onnx::FunctionProto &callee,
                             const Node &node) {
  Scope scope = {.attributes = node.attributes};
  std::vector<onnx::AttributeProto> defaults = getDefaultAttributes(callee);
  for (const onnx::AttributeProto &attribute : defaults)
    scope.attributes.try_emplace(attribute.name(), &attribute);
  for (auto [i, name] : llvm::enumerate(callee.input()))
    scope.tensors[name] = node.has(i) ? node[i] : Tensor();
  importNodes(callee.node(), scope);
  return llvm::map_to_vector<1>(callee.output(), [&](const std::string &name) {
    return lookUp(name, scope);
  });
}

void Importer::importNodes(const Nodes &nodes, Scope &scope) {
  if (depth > kMaxNesting)
    refuse("branches and functions nest more than {} deep", kMaxNesting);
  llvm::SaveAndRestore deeper(depth, depth + 1);
  for (const onnx::NodeProto *proto : sortNodes(nodes)) {
    moveTo(proto->op_type() + " '" + getName(*proto) + "'");
    Node node = {.emit = emit,
                 .weights = weights,
                 .opset = model.opset(),
                 .isAmongProducts = model.hasProducts()};
    for (const std::string &name : proto->input())
      node.inputs.push_back(name.empty() ? Tensor() : lookUp(name, scope));
    for (const std::string &name : proto->output())
      node.outputs.push_back(!name.empty());
    for (const onnx::AttributeProto &attribute : proto->attribute())
      if (const onnx::AttributeProto *value =
              attribute.ref_attr_name().empty()
                  ? &attribute
                  : scope.attributes.lookup(attribute.ref_attr_name()))
        node.attributes[attribute.name()] = value;
    auto call = [&](StringRef name, ArrayRef<Tensor> inputs) {
      return inlineAttribute(node, name, inputs, scope);
    };
    node.call = call;

    Tensors results;
    if (const onnx::FunctionProto *callee = model.findFunction(*proto))
      results = inlineCall(*callee, node);
    else if (isBranch(*proto))
      results = inlineBranch(node, scope);
    else
      results = convert(*findOperator(*proto), node);
    for (auto [i, name] : llvm::enumerate(proto->output())) {
      if (name.empty())
        continue;
      if (i >= results.size() || !results[i].value)
        refuse("it has no output {}", i);
      scope.tensors[name] = results[i];
    }
  }
}

Tensors Importer::importGraph(const onnx::GraphProto &graph, Scope &scope) {
  if (graph.sparse_initializer_size() > 0)
    refuse("sparse initializers are not supported");
  for (const onnx::TensorProto &initializer : graph.initializer())
    scope.initializers[initializer.name()] = &initializer;
  if (!scope.outer)
    addInputs(graph, scope);
  importNodes(graph.node(), scope);
  Tensors results;
  for (const onnx::ValueInfoProto &output : graph.output()) {
    moveTo("output '" + output.name() + "'");
    results.push_back(lookUp(output.name(), scope));
    if (!results.back().value)
      refuse("it is an input that was left out");
    if (const Format *format = results.back().findPacking();
        format && !scope.outer) {
      getDeclaredType(emit.b, *format);
      results.back() = emit.pack(results.back());
      results.back().format = format;
    }
  }
  return results;
}

void Importer::run() {
  Scope scope;
  Tensors results = importGraph(model.graph(), scope);
  emit.setLoc(place = function.getLoc());
  if (results.empty())
    refuse("the model has no outputs");
  SmallVector<DictionaryAttr> attributes;
  for (auto [result, output] : llvm::zip(results, model.graph().output()))
    attributes.push_back(describe(output.name(), result.format));
  emit.finish(results);
  function.setAllArgAttrs(inputAttributes);
  function.setAllResultAttrs(attributes);
}

static OwningOpRef<ModuleOp>
importModel(const Model &model, const Request &request, Location &place) {
  StringRef path = request.file.getBufferIdentifier();
  place = FileLineColLoc::get(place.getContext(), path, 0, 0);
  OwningOpRef<ModuleOp> module = ModuleOp::create(place);
  auto b = OpBuilder::atBlockEnd(module->getBody());
  StringRef name = llvm::sys::path::stem(path);
  auto function = func::FuncOp::create(
      b, place, name.empty() || name == "<stdin>" ? "model" : name,
      b.getFunctionType({}, {}));
  Importer(model, function, request, place).run();
  return module;
}

OwningOpRef<ModuleOp> attn::importOnnx(llvm::MemoryBufferRef file,
                                       MLIRContext &context,
                                       ArrayRef<std::string> feeds) {
  context.loadDialect<AttnDialect, arith::ArithDialect, func::FuncDialect,
                      linalg::LinalgDialect, math::MathDialect, scf::SCFDialect,
                      tensor::TensorDialect>();
  StringRef path = file.getBufferIdentifier();
  Location place = FileLineColLoc::get(&context, path, 0, 0);
  OwningOpRef<ModuleOp> module;
  try {
    Model model(file.getBuffer());
    auto attempt = [&](bool defersBranches) {
      Request request = {file, feeds, /*trustsNames=*/false, defersBranches};
      bool isOpen = false;
      try {
        return importModel(model, request, place);
      } catch (const Refusal &refusal) {
        isOpen = dynamic_cast<const OpenCondition *>(&refusal) != nullptr;
      }
      // What must be known, as a branch's condition, may follow from names.
      request.trustsNames = true;
      try {
        return importModel(model, request, place);
      } catch (const Refusal &) {
        // The names may be wrong, and the call can decide without them.
        if (isOpen)
          throw OpenCondition();
        throw;
      }
    };
    try {
      module = attempt(/*defersBranches=*/false);
    } catch (const OpenCondition &) {
      module = attempt(/*defersBranches=*/true);
    }
  } catch (const Refusal &refusal) {
    emitError(place, refusal.what());
    return nullptr;
  }
  return succeeded(verify(*module)) ? std::move(module) : nullptr;
}
