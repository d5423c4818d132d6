#include "lib/Target/KernelABI.h"

#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

std::optional<attn_dtype> attn::getDtype(Type type) {
  Type element = getElementTypeOrSelf(type);
  const std::pair<bool, attn_dtype> choices[] = {
      {element.isF32(), ATTN_F32},
      {element.isF16(), ATTN_F16},
      {element.isBF16(), ATTN_BF16},
      {element.isF64(), ATTN_F64},
      {isa<Float8E4M3FNType>(element), ATTN_F8E4M3FN},
      {isa<Float8E5M2Type>(element), ATTN_F8E5M2},
      {element.isSignlessInteger(1), ATTN_BOOL},
      {element.isSignlessInteger(8), ATTN_I8},
      {element.isSignlessInteger(16), ATTN_I16},
      {element.isSignlessInteger(32), ATTN_I32},
      {element.isSignlessInteger(64) || element.isIndex(), ATTN_I64}};
  for (auto [matches, dtype] : choices)
    if (matches)
      return dtype;
  return std::nullopt;
}

attn_dtype attn::getDtype(Type type, DictionaryAttr attributes) {
  attn_dtype dtype = *getDtype(type);
  bool isUnsigned = attributes && attributes.contains(kUnsignedAttr);
  return dtype == ATTN_I8 && isUnsigned ? ATTN_U8 : dtype;
}

bool attn::takesEitherSign(DictionaryAttr attributes) {
  auto format =
      attributes ? attributes.getAs<StringAttr>(kFormatAttr) : nullptr;
  return format && format != "int8";
}

std::string attn::getInputName(func::FuncOp function, unsigned index) {
  auto name = function.getArgAttrOfType<StringAttr>(index, kNameAttr);
  return name ? name.str() : "arg" + std::to_string(index);
}

std::string attn::getOutputName(func::FuncOp function, unsigned index) {
  auto name = function.getResultAttrOfType<StringAttr>(index, kNameAttr);
  return name ? name.str() : "out" + std::to_string(index);
}
