#include "lib/Backend/NVGPU/Loads/BitField.h"

#include "dialect/NumberFormat.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

#include <bit>

using namespace mlir;

namespace attn::nvgpu {

std::optional<BitField> BitField::as(int width, bool wantsSign) const {
  BitField same = *this;
  if (addend == 0 && bits + up == width) {
    same.isSigned = wantsSign;
    return same;
  }
  int64_t lowest = isSigned ? llvm::minIntN(bits) : 0;
  int64_t highest = lowest + llvm::maxIntN(bits + 1);
  return llvm::all_of(std::array{lowest, highest},
                      [&](int64_t field) {
                        int64_t number = field * (int64_t{1} << up) + addend;
                        return wantsSign ? llvm::isIntN(width, number)
                                         : llvm::isUIntN(width, number);
                      })
             ? std::optional(same)
             : std::nullopt;
}

std::optional<BitField> BitField::apply(Operation &op,
                                        std::optional<int64_t> number) const {
  auto widthOf = [](Type type) {
    return type.isInteger() ? int(type.getIntOrFloatBitWidth()) : INT_MAX;
  };
  int from = widthOf(op.getOperand(0).getType());
  int to = widthOf(op.getResult(0).getType());
  if (std::max(from, to) > 32)
    return std::nullopt;
  if (isa<arith::ExtSIOp, arith::ExtUIOp>(op))
    return as(from, isa<arith::ExtSIOp>(op));

  BitField result = *this;
  if (isa<arith::TruncIOp>(op) && up < to) {
    result.bits = std::min(bits, to - up);
    return result;
  }
  if (!number)
    return std::nullopt;
  if (isa<arith::AddIOp, arith::SubIOp>(op)) {
    result.addend += isa<arith::AddIOp>(op) ? *number : -*number;
    return result;
  }
  if (addend != 0 || *number < 0)
    return std::nullopt;
  if (isa<arith::ShLIOp>(op) && up + *number < to) {
    result.up += static_cast<int>(*number);
    result.bits = std::min(bits, to - result.up);
    return result;
  }
  if (isa<arith::ShRSIOp, arith::ShRUIOp>(op) && *number >= up &&
      *number < up + bits) {
    std::optional<BitField> rest = as(from, isa<arith::ShRSIOp>(op));
    int dropped = static_cast<int>(*number) - up;
    if (!rest)
      return std::nullopt;
    return BitField{word, shift + dropped, bits - dropped, rest->isSigned};
  }
  int length = std::bit_width(static_cast<uint64_t>(*number));
  if (isa<arith::AndIOp>(op) && up == 0 && llvm::isMask_64(*number) &&
      length <= bits)
    return BitField{word, shift, length};
  if (isa<arith::XOrIOp>(op) && up == 0 && !isSigned &&
      *number == int64_t{1} << (bits - 1))
    return BitField{word, shift, bits, true, 0, *number};
  return std::nullopt;
}

Expr BiasedNumber::times(Expr factor) const {
  return hasShortBias ? fma(sum, factor, -(bias * factor)) : get() * factor;
}

/// One mask serves the four bytes of the word. Then the field's byte moves into
/// the fraction of a power of two, to where the step is 1.
std::optional<BiasedNumber> BitField::toFloats() const {
  constexpr int fraction = 23, bias = 127;
  constexpr uint32_t allBytes = 0x01010101;
  if (up != 0 || shift % 8 + bits > 8 || !llvm::isInt<10>(addend))
    return std::nullopt;
  Builder &b = word.builder();
  int sign = isSigned ? 1 << (bits - 1) : 0;
  auto inAllBytes = [&](int byte) { return int32_t(byte * allBytes); };
  Expr fields =
      ((word >> shift % 8) & inAllBytes((1 << bits) - 1)) ^ inAllBytes(sign);

  int place = bits < 8 ? 2 : 1, top = fraction - 8 * place;
  int choice = (0x3210 & ~(0xf << 4 * place)) | (4 + shift / 8) << 4 * place;
  // In this order, ptxas keeps the power in a register.
  Expr sum = permuteBytes(word.like((bias + top) << fraction), fields, choice);
  int64_t excess = (1 << top) + sign - addend;
  return {{bitcast(sum, b.getF32Type()), f32Constant(b, double(excess)),
           bits < 8 || excess % 8 == 0}};
}

Expr BitField::toElement(Type type) const {
  Builder &b = word.builder();
  Expr field = (word >> shift).to(b.getIntegerType(bits));
  return {b, b.createOrFold<arith::BitcastOp>(type, field.value())};
}

Expr BitField::widenFloat8(Type type) const {
  Builder &b = word.builder();
  Expr pair = BitField{word, shift / 16 * 16, 16}.toElement(b.getI16Type());
  Expr bytes = bitcast(pair, VectorType::get(2, b.getI8Type()));
  Expr halves = reinterpret(bytes, type).to(b.getF16Type());
  return halfOf(bitcast(halves, word.type()), shift / 8 % 2, b.getF16Type());
}

} // namespace attn::nvgpu
