// Replaces each public function by those that compute its gradients.

#include "dialect/NumberFormat.h"
#include "lib/Emit/GraphPass.h"
#include "lib/Emit/Scope.h"
#include "lib/Fusion/StoreLoads.h"
#include "lib/Gradient/Adjoints.h"
#include "lib/Gradient/SavedValues.h"
#include "lib/Target/KernelABI.h"

namespace attn {
#define GEN_PASS_DEF_DIFFERENTIATEPASS
#include "attn/Passes.h.inc"

using namespace mlir;

using Names = SmallVector<std::string>;

/// Fills the lists that are empty from the function's own request, if any.
static LogicalResult readRequest(func::FuncOp function, Names &wrt, Names &of) {
  Attribute attribute = function->removeAttr(kGradientAttr);
  if (!attribute || isa<UnitAttr>(attribute))
    return success();
  auto isList = [](NamedAttribute entry) {
    auto list = dyn_cast<ArrayAttr>(entry.getValue());
    return (entry.getName() == "wrt" || entry.getName() == "of") && list &&
           !list.empty() &&
           llvm::all_of(list, llvm::IsaPred<StringAttr, IntegerAttr>);
  };
  auto request = dyn_cast<DictionaryAttr>(attribute);
  if (!request || !llvm::all_of(request, isList))
    return emitError(function.getLoc())
           << kGradientAttr
           << R"( takes lists of names or positions, as in {wrt = ["q"], of = ["out"]})";
  for (auto [key, names] : {std::pair("wrt", &wrt), {"of", &of}})
    if (auto list = request.getAs<ArrayAttr>(key); list && names->empty())
      for (Attribute item : list)
        names->push_back(isa<StringAttr>(item)
                             ? cast<StringAttr>(item).str()
                             : toString(cast<IntegerAttr>(item).getValue(), 10,
                                        /*Signed=*/true));
  return success();
}

/// The positions, among the `types` of a function's arguments or results, of
/// those that `wanted` names or numbers. Without any, those of all floats
/// but fp8.
static FailureOr<SmallVector<unsigned>>
choose(func::FuncOp function, StringRef kind, ArrayRef<Type> types,
       function_ref<std::string(func::FuncOp, unsigned)> getName,
       ArrayRef<std::string> wanted) {
  auto refuse = [&] {
    return emitError(function.getLoc()) << "@" << function.getName() << " ";
  };
  SmallVector<std::string> names;
  BitVector floats(types.size()), chosen(types.size());
  for (auto [i, type] : llvm::enumerate(types)) {
    names.push_back(getName(function, i));
    floats[i] = isa<FloatType>(getElementTypeOrSelf(type)) && !isFloat8(type);
  }
  if (floats.none())
    return refuse() << "has no " << kind << " of floats, and so no gradient";
  for (StringRef name : wanted) {
    size_t i = llvm::find(names, name) - names.begin();
    if (i == names.size() && (name.getAsInteger(10, i) || i >= names.size()))
      return refuse() << "has no " << kind << " '" << name << "'; choose from "
                      << llvm::join(names, ", ");
    if (!floats[i])
      return refuse() << "has no gradient for the " << kind << " '" << names[i]
                      << "', which is " << types[i];
    chosen.set(i);
  }
  return SmallVector<unsigned>((wanted.empty() ? floats : chosen).set_bits());
}

namespace {

struct DifferentiatePass : impl::DifferentiatePassBase<DifferentiatePass> {
  using Base::Base;

  void runOnOperation() override;
  LogicalResult appendBackwardPass(func::FuncOp function);
};

} // namespace

/// Makes a JointFunction of `function`.
LogicalResult DifferentiatePass::appendBackwardPass(func::FuncOp function) {
  Names argumentNames(wrt.begin(), wrt.end()),
      resultNames(of.begin(), of.end());
  if (failed(readRequest(function, argumentNames, resultNames)))
    return failure();
  auto arguments = choose(function, "argument", function.getArgumentTypes(),
                          getInputName, argumentNames);
  if (failed(arguments))
    return failure();
  auto results = choose(function, "result", function.getResultTypes(),
                        getOutputName, resultNames);
  if (failed(results))
    return failure();
  if (!function.getBody().hasOneBlock() || usesBuffers(function))
    return refuseGradient(function) << ": it must be one block, on tensors";

  storeLoads(function);
  Operation *terminator = function.front().getTerminator();
  Builder b(function.getLoc(), terminator);
  Adjoints adjoints(b);
  for (unsigned i : *arguments)
    adjoints.watch(function.getArgument(i));
  auto seed = [&] {
    for (unsigned i : *results) {
      Value result = terminator->getOperand(i);
      adjoints.add(result,
                   addArgumentLike(function, function.getNumArguments(),
                                   "d_" + getOutputName(function, i), result));
    }
  };
  if (failed(adjoints.sweepBlock(seed)))
    return failure();
  for (unsigned i : *arguments)
    addResult(function, adjoints.ofOrZeros(function.getArgument(i)),
              "d_" + getInputName(function, i));
  return success();
}

void DifferentiatePass::runOnOperation() {
  ModuleOp module = getOperation();
  if (!llvm::is_contained({"both", "forward", "backward", "joint", "marked"},
                          StringRef(part))) {
    emitError(module.getLoc())
        << "unknown gradient '" << part.getValue()
        << "'; choose from both, forward, backward, joint";
    return signalPassFailure();
  }
  SmallVector<JointFunction> joints;
  for (auto function : module.getOps<func::FuncOp>()) {
    if (!function.isPublic() ||
        (part == "marked" && !function->hasAttr(kGradientAttr)))
      continue;
    joints.push_back(
        {function, function.getNumArguments(), function.getNumResults()});
    if (failed(appendBackwardPass(function)))
      return signalPassFailure();
  }
  cleanUp(module);
  if (part == "joint")
    return;
  for (JointFunction joint : joints) {
    std::string name = joint.function.getName().str();
    func::FuncOp backward = splitJoint(joint);
    for (auto [function, pass] :
         {std::pair(joint.function, "forward"), {backward, "backward"}}) {
      if (part != pass && part != "both" && part != "marked") {
        function.erase();
        continue;
      }
      std::string own = name + "_" + pass;
      if (module.lookupSymbol(own)) {
        emitError(function.getLoc())
            << "the " << pass << " pass of @" << name << " needs the name @"
            << own << ", which is taken";
        return signalPassFailure();
      }
      function.setName(own);
      function->setAttr(kPassAttr, StringAttr::get(&getContext(), pass));
    }
  }
  cleanUp(module);
}

} // namespace attn
