// Reduces a module to the functions to compile, and refuses what the later
// passes cannot handle, so that they need not check again.
#include "attn/Passes.h"
#include "dialect/AttnDialect.h"
#include "lib/Emit/CheckRegions.h"
#include "lib/Emit/Scope.h"
#include "lib/Frontend/MarkFormats.h"
#include "lib/Target/KernelABI.h"

#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/StringSet.h"

namespace attn {
#define GEN_PASS_DEF_SELECTENTRIESPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;
using namespace attn;

/// In one function, and in what calls expand to: a call graph may double its
/// size at each level.
static constexpr unsigned kMaxOps = 100000;

static bool isSupported(Operation *op) {
  if (isa<linalg::LinalgOp, linalg::IndexOp, linalg::YieldOp, linalg::SoftmaxOp,
          scf::IfOp, scf::ForOp, scf::YieldOp, affine::AffineApplyOp,
          affine::AffineMinOp, affine::AffineMaxOp, func::ReturnOp>(op))
    return true;
  if (isa<tensor::GatherOp, tensor::InsertOp, tensor::ReshapeOp,
          tensor::ScatterOp>(op))
    return false;
  return llvm::is_contained({"attn", "arith", "math", "tensor", "index"},
                            op->getName().getDialectNamespace());
}

static bool isSupported(Type type) {
  if (type.getDialect().getNamespace() == "attn")
    return true;
  auto tensor = dyn_cast<RankedTensorType>(type);
  if (isa<ShapedType>(type) && (!tensor || tensor.getEncoding()))
    return false;
  return getDtype(type).has_value();
}

static LogicalResult checkTypes(Location loc, TypeRange types) {
  for (Type type : types) {
    if (!isSupported(type))
      return emitError(loc) << "cannot compile the type " << type
                            << "; use f8E4M3FN, f8E5M2, f16, bf16, f32, f64, "
                               "i1, i8, i16, i32, "
                               "i64 or index, or a ranked tensor of one";
    auto tensor = dyn_cast<RankedTensorType>(type);
    if (tensor && llvm::any_of(tensor.getShape(), [](int64_t size) {
          return size > ATTN_MAX_SIZE;
        }))
      return emitError(loc)
             << type << " has a dimension larger than " << ATTN_MAX_SIZE;
  }
  return success();
}

/// Whether `op` runs once for each element of a tensor.
static bool isElementLevel(Operation *op) {
  Operation *owner = op->getParentOp();
  while (isa<scf::IfOp, scf::ForOp>(owner))
    owner = owner->getParentOp();
  return !isa<func::FuncOp>(owner);
}

static LogicalResult checkOp(Operation *op) {
  auto refuse = [&] {
    return emitError(op->getLoc())
           << "cannot compile '" << op->getName() << "'";
  };
  if (!isSupported(op) && !isInCheckRegion(op))
    return refuse();
  bool makesTensor =
      llvm::any_of(op->getResultTypes(), llvm::IsaPred<TensorType>);
  if (makesTensor && isElementLevel(op))
    return refuse() << " inside an op's scalar region";
  if (auto blob = op->getAttrOfType<DenseResourceElementsAttr>("value");
      blob && !blob.getRawHandle().getBlob())
    return refuse() << ", since the file does not hold its data";
  if (auto dim = dyn_cast<tensor::DimOp>(op)) {
    int64_t axis = dim.getConstantIndex().value_or(-1);
    if (axis < 0 || axis >= dim.getSource().getType().getRank())
      return refuse() << " unless its axis is a constant within the rank";
  }
  return checkTypes(op->getLoc(), op->getResultTypes());
}

static LogicalResult checkSignature(func::FuncOp function) {
  if (function.getNumResults() == 0)
    return emitError(function.getLoc())
           << "@" << function.getName() << " returns nothing";
  for (Type type : llvm::concat<const Type>(function.getArgumentTypes(),
                                            function.getResultTypes())) {
    if (failed(checkTypes(function.getLoc(), type)))
      return failure();
    auto tensor = dyn_cast<RankedTensorType>(type);
    if (!getDtype(type) || (tensor && tensor.getRank() > ATTN_MAX_RANK))
      return emitError(function.getLoc())
             << "a kernel takes and returns scalars and tensors of rank at "
                "most "
             << ATTN_MAX_RANK << ", not " << type;
  }
  return success();
}

/// Callers bind tensors by name, and name files after results.
static LogicalResult
checkNamesDiffer(func::FuncOp function, StringRef kind, unsigned count,
                 function_ref<std::string(func::FuncOp, unsigned)> getName) {
  llvm::StringSet<> seen;
  for (unsigned index : llvm::seq(count))
    if (std::string name = getName(function, index); !seen.insert(name).second)
      return emitError(function.getLoc())
             << "two " << kind << " are named '" << name << "'";
  return success();
}

static LogicalResult checkSize(func::FuncOp function) {
  unsigned ops = 0;
  function.getBody().walk([&](Operation *) { ++ops; });
  if (ops <= kMaxOps)
    return success();
  return emitError(function.getLoc())
         << "@" << function.getName() << " has " << ops
         << " ops, and the limit is " << kMaxOps;
}

static LogicalResult checkFunction(func::FuncOp function) {
  if (failed(checkSize(function)) || failed(checkSignature(function)) ||
      failed(checkNamesDiffer(function, "arguments", function.getNumArguments(),
                              getInputName)) ||
      failed(checkNamesDiffer(function, "results", function.getNumResults(),
                              getOutputName)))
    return failure();
  if (!function.getBody().hasOneBlock())
    return emitError(function.getLoc())
           << "@" << function.getName() << " must have exactly one block";
  WalkResult result = function.getBody().walk<WalkOrder::PreOrder>(
      [](Operation *op) { return WalkResult(checkOp(op)); });
  return failure(result.wasInterrupted());
}

/// Exporters leave attributes that upstream's lowerings would act on, such as
/// a data layout or a linkage. Only names, signs and formats matter to a
/// kernel.
static void keepOnlyNames(func::FuncOp function) {
  auto nameIn = [&](DictionaryAttr attributes) {
    NamedAttrList kept;
    for (StringRef key : {kNameAttr, kUnsignedAttr, kFormatAttr})
      if (Attribute value = attributes.get(key))
        kept.set(key, value);
    return kept.getDictionary(function.getContext());
  };
  SmallVector<DictionaryAttr> arguments, results;
  function.getAllArgAttrs(arguments);
  function.getAllResultAttrs(results);
  function.setAllArgAttrs(llvm::map_to_vector(arguments, nameIn));
  function.setAllResultAttrs(llvm::map_to_vector(results, nameIn));
  Attribute gradient = function->getAttr(kGradientAttr);
  function->setDiscardableAttrs(ArrayRef<NamedAttribute>());
  if (gradient)
    function->setAttr(kGradientAttr, gradient);
}

namespace {

/// Replaces calls by their callees' bodies.
class CallInliner {
public:
  explicit CallInliner(ModuleOp module) : symbols(module) {}

  LogicalResult inlineAll(func::FuncOp function) {
    SmallVector<func::CallOp> calls;
    function.walk([&](func::CallOp call) { calls.push_back(call); });
    active.insert(function);
    for (func::CallOp call : calls)
      if (failed(inlineCall(call)))
        return failure();
    active.erase(function);
    return success();
  }

private:
  LogicalResult inlineCall(func::CallOp call) {
    auto callee = symbols.lookup<func::FuncOp>(call.getCallee());
    if (active.contains(callee))
      return emitError(call.getLoc(), "cannot compile a recursive call");
    if (!callee.getBody().hasOneBlock())
      return emitError(call.getLoc())
             << "@" << call.getCallee() << " must have a body of one block";
    if (failed(inlineAll(callee)))
      return failure();

    OpBuilder b(call);
    IRMapping values;
    values.map(callee.getArguments(), call.getOperands());
    for (Operation &op : callee.front().without_terminator()) {
      if (++inlinedOps > kMaxOps)
        return emitError(call.getLoc())
               << "calls expand to more than " << kMaxOps << " ops";
      b.clone(op, values);
    }
    for (auto [result, returned] : llvm::zip_equal(
             call.getResults(), callee.front().getTerminator()->getOperands()))
      result.replaceAllUsesWith(values.lookup(returned));
    call.erase();
    return success();
  }

  SymbolTable symbols;
  DenseSet<Operation *> active;
  unsigned inlinedOps = 0;
};

struct SelectEntriesPass
    : attn::impl::SelectEntriesPassBase<SelectEntriesPass> {
  using Base::Base;

  FailureOr<SmallVector<func::FuncOp>> findEntries() {
    ModuleOp module = getOperation();
    SmallVector<func::FuncOp> entries;
    SmallVector<StringRef> names;
    for (auto function : module.getOps<func::FuncOp>()) {
      if (!function.isPublic())
        continue;
      names.push_back(function.getName());
      if (entry.empty() || function.getName() == entry)
        entries.push_back(function);
    }
    if (names.empty())
      return emitError(module.getLoc(), "the graph has no public function");
    if (entries.empty())
      return emitError(module.getLoc())
             << "the graph has no function '" << entry.getValue()
             << "'; choose from " << llvm::join(names, ", ");
    return entries;
  }

  void runOnOperation() override {
    FailureOr<SmallVector<func::FuncOp>> entries = findEntries();
    if (failed(entries))
      return signalPassFailure();
    CallInliner inliner(getOperation());
    for (func::FuncOp function : *entries)
      if (failed(inliner.inlineAll(function)) ||
          failed(checkFunction(function)))
        return signalPassFailure();
    llvm::for_each(*entries, keepOnlyNames);
    llvm::for_each(*entries, markFormats);
    getOperation()->setDiscardableAttrs(
        {NamedAttribute(kStandaloneAttr, UnitAttr::get(&getContext()))});
    for (Operation &op : llvm::make_early_inc_range(*getOperation().getBody()))
      if (!llvm::is_contained(*entries, dyn_cast<func::FuncOp>(op))) {
        op.dropAllUses();
        op.erase();
      }
  }
};

} // namespace
