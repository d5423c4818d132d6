#include "lib/Host/RuntimeCalls.h"

#include "mlir/Conversion/LLVMCommon/MemRefBuilder.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/xxhash.h"

using namespace mlir;

template <typename OpT>
static OpT getEnclosing(OpBuilder &b) {
  return b.getInsertionBlock()->getParent()->getParentOfType<OpT>();
}

Value attn::getCallState(func::FuncOp function) {
  // No argument of a graph is a pointer.
  Type pointer = LLVM::LLVMPointerType::get(function.getContext());
  if (function.getNumArguments() == 0 ||
      function.getArgument(0).getType() != pointer)
    (void)function.insertArgument(0, pointer, {}, function.getLoc());
  return function.getArgument(0);
}

Value attn::callExternal(ImplicitLocOpBuilder &b, StringRef name,
                         Type resultType, ValueRange arguments) {
  auto module = getEnclosing<ModuleOp>(b);
  auto callee = module.lookupSymbol<LLVM::LLVMFuncOp>(name);
  if (!callee) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(module.getBody());
    callee = LLVM::LLVMFuncOp::create(
        b, name,
        LLVM::LLVMFunctionType::get(
            resultType ? resultType : b.getType<LLVM::LLVMVoidType>(),
            llvm::to_vector(arguments.getTypes())));
  }
  return LLVM::CallOp::create(b, callee, arguments).getResult();
}

Value attn::callRuntime(ImplicitLocOpBuilder &b, StringRef name,
                        Type resultType, ValueRange arguments) {
  SmallVector<Value> all = {getCallState(getEnclosing<func::FuncOp>(b))};
  for (Value argument : arguments)
    all.push_back(toLLVMValue(b, argument));
  return callExternal(b, name, resultType, all);
}

Value attn::createString(ImplicitLocOpBuilder &b, StringRef text) {
  auto module = getEnclosing<ModuleOp>(b);
  std::string name = "text." + llvm::utohexstr(llvm::xxh3_64bits(text));
  auto global = module.lookupSymbol<LLVM::GlobalOp>(name);
  if (!global) {
    OpBuilder::InsertionGuard guard(b);
    b.setInsertionPointToStart(module.getBody());
    global = LLVM::GlobalOp::create(
        b, LLVM::LLVMArrayType::get(b.getI8Type(), text.size() + 1),
        /*isConstant=*/true, LLVM::Linkage::Private, name,
        b.getStringAttr(text.str() + '\0'));
  }
  return LLVM::AddressOfOp::create(b, global);
}

Value attn::createStackSlot(ImplicitLocOpBuilder &b, Type type) {
  OpBuilder::InsertionGuard guard(b);
  b.setInsertionPointToStart(&getEnclosing<FunctionOpInterface>(b).front());
  Value one = LLVM::ConstantOp::create(b, b.getI64Type(), 1);
  return LLVM::AllocaOp::create(b, b.getType<LLVM::LLVMPointerType>(), type,
                                one);
}

static Type getLLVMType(Type type) {
  return LLVMTypeConverter(type.getContext()).convertType(type);
}

static Value castTo(ImplicitLocOpBuilder &b, Value value, Type type) {
  if (value.getType() == type)
    return value;
  if (type.isIndex() || value.getType().isIndex())
    return b.createOrFold<arith::IndexCastOp>(type, value);
  return UnrealizedConversionCastOp::create(b, type, value).getResult(0);
}

Value attn::createStackArray(ImplicitLocOpBuilder &b, ValueRange values) {
  Type element = values.empty() ? b.getI8Type() : values.front().getType();
  Value array =
      createStackSlot(b, LLVM::LLVMArrayType::get(element, values.size()));
  for (auto [i, value] : llvm::enumerate(values))
    LLVM::StoreOp::create(
        b, value,
        LLVM::GEPOp::create(b, array.getType(), element, array,
                            ArrayRef<LLVM::GEPArg>{static_cast<int32_t>(i)}));
  return array;
}

Value attn::toLLVMValue(ImplicitLocOpBuilder &b, Value value) {
  return castTo(b, value, getLLVMType(value.getType()));
}

Value attn::fromLLVMValue(ImplicitLocOpBuilder &b, Value value, Type type) {
  return castTo(b, value, type);
}

Value attn::createMemRef(ImplicitLocOpBuilder &b, MemRefType type,
                         Value pointer, ValueRange sizes, ValueRange strides) {
  Location loc = b.getLoc();
  auto descriptor = MemRefDescriptor::poison(b, loc, getLLVMType(type));
  descriptor.setAllocatedPtr(b, loc, pointer);
  descriptor.setAlignedPtr(b, loc, pointer);
  descriptor.setConstantOffset(b, loc, 0);
  for (auto [axis, size, stride] : llvm::enumerate(sizes, strides)) {
    descriptor.setSize(b, loc, axis, size);
    descriptor.setStride(b, loc, axis, stride);
  }
  return fromLLVMValue(b, descriptor, type);
}

static Value createI64(ImplicitLocOpBuilder &b, int64_t value) {
  return arith::ConstantIntOp::create(b, value, 64);
}

static SmallVector<Value> createSizes(ImplicitLocOpBuilder &b, MemRefType type,
                                      ValueRange dynamicSizes) {
  SmallVector<Value> sizes;
  auto next = dynamicSizes.begin();
  for (int64_t size : type.getShape())
    sizes.push_back(ShapedType::isDynamic(size) ? attn::toLLVMValue(b, *next++)
                                                : createI64(b, size));
  return sizes;
}

Value attn::createDenseMemRef(ImplicitLocOpBuilder &b, MemRefType type,
                              Value pointer, ValueRange dynamicSizes) {
  SmallVector<Value> sizes = createSizes(b, type, dynamicSizes);
  SmallVector<Value> strides(sizes.size(), createI64(b, 1));
  for (int64_t axis = type.getRank() - 1; axis > 0; --axis)
    strides[axis - 1] =
        b.createOrFold<arith::MulIOp>(strides[axis], sizes[axis]);
  return createMemRef(b, type, pointer, sizes, strides);
}
