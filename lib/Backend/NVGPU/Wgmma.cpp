#include "lib/Backend/NVGPU/Wgmma.h"

#include "lib/Backend/NVGPU/Instructions.h"
#include "mlir/Dialect/Arith/IR/Arith.h"

using namespace mlir;

namespace attn::nvgpu {

Descriptor::Descriptor(Expr offset, SwizzledLayout layout)
    : layout(layout),
      low((sharedAddress(offset) >> 4) + (layout.panelSize() >> 4 << 16)) {}

Value Descriptor::at(int bytes) const {
  constexpr int64_t groupOfRows =
      int64_t{SwizzledLayout::period} * SwizzledLayout::panelBytes;
  constexpr int64_t swizzle128 = int64_t{1} << 62;
  Builder &b = low.builder();
  Expr wide(b, arith::ExtUIOp::create(b, b.getI64Type(),
                                      (low + (bytes >> 4)).value()));
  return wide | (swizzle128 | groupOfRows >> 4 << 32);
}

Value Descriptor::atColumns(int step) const {
  return at(layout.offsetOf<int>({0, 0}, {0, 2 * step}));
}

Value Descriptor::atRows(int step) const {
  return at(16 * step * SwizzledLayout::panelBytes);
}

void waitForProducts(const Carried &results, Builder &b, int pending) {
  SmallVector<Value> inFlight = results.values();
  results.rebind(
      WgmmaWaitOp::create(b, ValueRange(inFlight).getTypes(), inFlight, pending)
          .getResults());
}

} // namespace attn::nvgpu
