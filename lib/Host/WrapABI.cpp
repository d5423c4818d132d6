// Gives each kernel its C entry points. docs/abi.md describes them.
#include "attn/Passes.h"
#include "dialect/NumberFormat.h"
#include "lib/Emit/WeightStore.h"
#include "lib/Host/Failures.h"
#include "lib/Host/RuntimeCalls.h"
#include "lib/Runtime/Call.h"
#include "lib/Runtime/CpuFeatures.h"
#include "lib/Runtime/Descriptors.h"
#include "lib/Target/KernelABI.h"
#include "lib/Target/Target.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/TargetParser/Triple.h"

#include <fmt/format.h>

namespace attn {
#define GEN_PASS_DEF_WRAPABIPASS
#include "attn/Passes.h.inc"
} // namespace attn

using namespace mlir;
using namespace attn;

namespace {

/// One input or output, as an entry point receives it.
struct Parameter {
  /// A memref or a scalar type.
  Type type;
  attn_dtype dtype;
  bool takesEitherSign;
  /// What messages call it.
  std::string description;
  /// A pointer to the caller's attn_tensor.
  Value descriptor;

  bool isScalar() const { return !isa<MemRefType>(type); }
  ArrayRef<int64_t> getShape() const {
    return isScalar() ? ArrayRef<int64_t>() : cast<MemRefType>(type).getShape();
  }
};

/// What an entry point takes before its tensors.
enum class Leading { Nothing, Context, Path };

/// Builds the body of one entry point.
class EntryBuilder {
public:
  EntryBuilder(func::FuncOp kernel, const Twine &name, Leading leading,
               bool takesTensors = true);

  void buildRun(uint64_t cpuFeatures);
  void buildShapes(uint64_t cpuFeatures);
  void buildStatus(uint64_t cpuFeatures);
  void buildLoadWeights(uint64_t cpuFeatures);

private:
  void declare(const Twine &name, Leading leading);
  void checkCpu(uint64_t features);
  void continueIfOk();
  void checkData(const Parameter &parameter, StringRef check);
  void passType(StringRef callee, const Parameter &parameter,
                function_ref<Value()> nextDynamicSize);
  void checkInputTypes();
  void checkApart();
  void passOutputTypes(StringRef callee);
  Value loadField(const Parameter &parameter, Type type, size_t offset);
  Value load(const Parameter &parameter);
  ValueRange callWith(func::FuncOp callee, ArrayRef<Parameter> parameters);

  Value constant(int64_t value, unsigned bits) {
    return arith::ConstantIntOp::create(b, value, bits);
  }

  ImplicitLocOpBuilder b;
  Type pointerType;
  func::FuncOp kernel;
  SmallVector<Parameter> inputs, outputs;
  Value call, path;
};

} // namespace

EntryBuilder::EntryBuilder(func::FuncOp kernel, const Twine &name,
                           Leading leading, bool takesTensors)
    : b(kernel.getLoc(), kernel),
      pointerType(b.getType<LLVM::LLVMPointerType>()), kernel(kernel) {
  // The first argument is the call state.
  for (unsigned index :
       llvm::seq(1U, takesTensors ? kernel.getNumArguments() : 1)) {
    bool isOutput = kernel.getArgAttr(index, kOutputAttr) != nullptr;
    (isOutput ? outputs : inputs)
        .push_back({kernel.getArgumentTypes()[index],
                    getDtype(kernel.getArgumentTypes()[index],
                             kernel.getArgAttrDict(index)),
                    takesEitherSign(kernel.getArgAttrDict(index)),
                    fmt::format("{} '{}'", isOutput ? "output" : "input",
                                getInputName(kernel, index)),
                    Value()});
  }
  declare(name, leading);
}

/// Creates the function and starts the call. Both supported hosts return a
/// struct as large as attn_status through a hidden first pointer.
void EntryBuilder::declare(const Twine &name, Leading leading) {
  SmallVector<Type> types(1 + (leading != Leading::Nothing) + inputs.size() +
                              outputs.size(),
                          pointerType);
  auto entry = LLVM::LLVMFuncOp::create(
      b, name.str(),
      LLVM::LLVMFunctionType::get(b.getType<LLVM::LLVMVoidType>(), types));
  entry.setArgAttr(0, LLVM::LLVMDialect::getStructRetAttrName(),
                   TypeAttr::get(LLVM::LLVMArrayType::get(
                       b.getI32Type(), sizeof(attn_status) / sizeof(int32_t))));
  b.setInsertionPointToStart(entry.addEntryBlock(b));
  b.setInsertionPoint(LLVM::ReturnOp::create(b, ValueRange()));

  const auto *argument = entry.args_begin();
  Value status = *argument++;
  Value context = leading == Leading::Context
                      ? Value(*argument++)
                      : LLVM::ZeroOp::create(b, pointerType);
  if (leading == Leading::Path)
    path = *argument++;
  for (Parameter &parameter : llvm::concat<Parameter>(inputs, outputs))
    parameter.descriptor = *argument++;

  call = createStackSlot(
      b, LLVM::LLVMArrayType::get(
             b.getI64Type(),
             llvm::divideCeil(sizeof(runtime::Call), sizeof(int64_t))));
  callExternal(b, "attn_rt_begin", nullptr, {call, status, context});
}

void EntryBuilder::checkCpu(uint64_t features) {
  if (features != 0)
    callExternal(b, "attn_rt_check_cpu", nullptr,
                 {call, constant(static_cast<int64_t>(features), 64)});
}

/// Makes the rest of the entry point depend on the checks so far.
void EntryBuilder::continueIfOk() {
  Value ok = arith::TruncIOp::create(
      b, b.getI1Type(), callExternal(b, "attn_rt_ok", b.getI32Type(), call));
  b.setInsertionPointToStart(scf::IfOp::create(b, ok).thenBlock());
}

void EntryBuilder::checkData(const Parameter &parameter, StringRef check) {
  callExternal(
      b, check, nullptr,
      {call, parameter.descriptor, createString(b, parameter.description)});
}

/// Calls a runtime function with a parameter's descriptor, dtype and shape.
void EntryBuilder::passType(StringRef callee, const Parameter &parameter,
                            function_ref<Value()> nextDynamicSize) {
  ArrayRef<int64_t> shape = parameter.getShape();
  Type i64 = b.getI64Type();
  Value sizes = createStackSlot(b, LLVM::LLVMArrayType::get(i64, shape.size()));
  for (auto [axis, size] : llvm::enumerate(shape)) {
    Value value =
        ShapedType::isDynamic(size) ? nextDynamicSize() : constant(size, 64);
    Value slot = LLVM::GEPOp::create(b, pointerType, i64, sizes,
                                     LLVM::GEPArg(static_cast<int32_t>(axis)));
    LLVM::StoreOp::create(b, value, slot);
  }
  callExternal(
      b, callee, nullptr,
      {call, parameter.descriptor, createString(b, parameter.description),
       constant(parameter.dtype |
                    (parameter.takesEitherSign ? runtime::kEitherSign : 0),
                32),
       constant(static_cast<int64_t>(shape.size()), 32), sizes});
}

void EntryBuilder::checkInputTypes() {
  for (const Parameter &input : inputs)
    passType(input.isScalar() ? "attn_rt_check_scalar" : "attn_rt_check_type",
             input, [&] { return constant(runtime::kAnySize, 64); });
}

/// Scalars are read before anything is written, so they may lie anywhere.
void EntryBuilder::checkApart() {
  SmallVector<Value> descriptors, names, caches;
  SmallVector<int64_t> positions;
  for (const Parameter &parameter : llvm::concat<Parameter>(inputs, outputs)) {
    positions.push_back(static_cast<int64_t>(descriptors.size()));
    if (parameter.isScalar())
      continue;
    descriptors.push_back(parameter.descriptor);
    names.push_back(createString(b, parameter.description));
  }
  for (size_t output : llvm::seq(outputs.size())) {
    auto input = kernel.getArgAttrOfType<IntegerAttr>(
        1 + inputs.size() + output, kUpdatesAttr);
    caches.push_back(constant(input ? positions[input.getInt()] : -1, 32));
  }
  auto count = static_cast<int64_t>(descriptors.size());
  callExternal(b, "attn_rt_check_apart", nullptr,
               {call, createStackArray(b, descriptors),
                createStackArray(b, names),
                constant(count - static_cast<int64_t>(outputs.size()), 32),
                constant(count, 32), createStackArray(b, caches)});
}

/// Runs the shape function, and hands each output's type to `callee`.
void EntryBuilder::passOutputTypes(StringRef callee) {
  auto shapes = SymbolTable::lookupNearestSymbolFrom<func::FuncOp>(
      kernel, kernel->getAttrOfType<SymbolRefAttr>(kShapesAttr));
  getCallState(shapes);
  auto size = callWith(shapes, inputs).begin();
  for (const Parameter &output : outputs)
    passType(callee, output, [&] { return toLLVMValue(b, *size++); });
}

Value EntryBuilder::loadField(const Parameter &parameter, Type type,
                              size_t offset) {
  Value field =
      LLVM::GEPOp::create(b, pointerType, b.getI8Type(), parameter.descriptor,
                          LLVM::GEPArg(static_cast<int32_t>(offset)));
  return LLVM::LoadOp::create(b, type, field);
}

/// The memref that a descriptor describes, or the scalar that it points to.
Value EntryBuilder::load(const Parameter &parameter) {
  Value data = loadField(parameter, pointerType, offsetof(attn_tensor, data));
  Type i64 = b.getI64Type();
  if (parameter.type.isInteger(1)) {
    Value byte = LLVM::LoadOp::create(b, b.getI8Type(), data);
    return arith::CmpIOp::create(b, arith::CmpIPredicate::ne, byte,
                                 constant(0, 8));
  }
  if (parameter.isScalar()) {
    Type stored = parameter.type.isIndex()   ? i64
                  : isFloat8(parameter.type) ? b.getI8Type()
                                             : parameter.type;
    return fromLLVMValue(b, LLVM::LoadOp::create(b, stored, data),
                         parameter.type);
  }
  SmallVector<Value> sizes, strides;
  for (size_t axis : llvm::seq(parameter.getShape().size())) {
    size_t offset = axis * sizeof(int64_t);
    sizes.push_back(
        loadField(parameter, i64, offsetof(attn_tensor, sizes) + offset));
    strides.push_back(
        loadField(parameter, i64, offsetof(attn_tensor, strides) + offset));
  }
  return createMemRef(b, cast<MemRefType>(parameter.type), data, sizes,
                      strides);
}

ValueRange EntryBuilder::callWith(func::FuncOp callee,
                                  ArrayRef<Parameter> parameters) {
  SmallVector<Value> arguments = {call};
  for (const Parameter &parameter : parameters)
    arguments.push_back(load(parameter));
  return func::CallOp::create(b, callee, arguments).getResults();
}

void EntryBuilder::buildRun(uint64_t cpuFeatures) {
  checkCpu(cpuFeatures);
  checkInputTypes();
  for (const Parameter &input : inputs)
    checkData(input, "attn_rt_check_readable");
  continueIfOk();
  passOutputTypes("attn_rt_check_type");
  for (const Parameter &output : outputs)
    checkData(output, "attn_rt_check_writable");
  checkApart();
  if (WeightStore::of(b.getContext()))
    callExternal(b, "attn_rt_need_weights", nullptr, call);
  continueIfOk();
  callWith(kernel, llvm::to_vector(llvm::concat<Parameter>(inputs, outputs)));
}

/// Shapes may depend on scalars, but on no tensor's data.
void EntryBuilder::buildShapes(uint64_t cpuFeatures) {
  checkCpu(cpuFeatures);
  checkInputTypes();
  for (const Parameter &input : inputs)
    if (input.isScalar())
      checkData(input, "attn_rt_check_readable");
  continueIfOk();
  passOutputTypes("attn_rt_describe");
}

/// Only a GPU's checks end after the call that started them.
void EntryBuilder::buildStatus(uint64_t cpuFeatures) {
  checkCpu(cpuFeatures);
  if (kernel->getParentOfType<ModuleOp>().lookupSymbol(kDeviceFailure))
    callExternal(b, "attn_rt_device_status", nullptr, call);
}

void EntryBuilder::buildLoadWeights(uint64_t cpuFeatures) {
  checkCpu(cpuFeatures);
  callExternal(b, "attn_rt_load_weights", nullptr, {call, path});
}

/// The features of `target`, as a mask over the runtime's table.
static uint64_t getFeatureMask(const Target &target) {
  ArrayRef<runtime::CpuFeature> table = runtime::kArmFeatures;
  if (llvm::Triple(target.triple).isX86())
    table = runtime::kX86Features;
  uint64_t mask = 0;
  for (auto [position, feature] : llvm::enumerate(table))
    if (target.has(feature.name))
      mask |= uint64_t{1} << position;
  return mask;
}

namespace {

struct WrapABIPass : attn::impl::WrapABIPassBase<WrapABIPass> {
  void runOnOperation() override {
    FailureOr<Target> target = Target::of(getOperation());
    if (failed(target))
      return signalPassFailure();
    uint64_t features = getFeatureMask(*target);
    for (auto kernel : llvm::to_vector(getOperation().getOps<func::FuncOp>())) {
      if (!kernel->hasAttr(kShapesAttr))
        continue;
      std::string name = kernel.getName().str();
      kernel.setName(name + ".body");
      kernel.setPrivate();
      getCallState(kernel);
      EntryBuilder(kernel, name, Leading::Context).buildRun(features);
      EntryBuilder(kernel, name + kShapesSuffix, Leading::Nothing)
          .buildShapes(features);
      EntryBuilder(kernel, name + kStatusSuffix, Leading::Context,
                   /*takesTensors=*/false)
          .buildStatus(features);
      if (WeightStore::of(&getContext()))
        EntryBuilder(kernel, name + kLoadWeightsSuffix, Leading::Path,
                     /*takesTensors=*/false)
            .buildLoadWeights(features);
      kernel->removeAttr(kShapesAttr);
      kernel.removeArgAttrsAttr();
    }
  }
};

} // namespace
