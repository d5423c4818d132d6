#include "dialect/MapTensors.h"
#include "dialect/RecurrenceOps.h"
#include "lib/Checks/CheckData.h"
#include "lib/Checks/Search.h"
#include "lib/Sizes/Sizes.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

static void requireRising(Operation *op, Value sequences, Extent packed) {
  Builder b(op->getLoc(), op);
  Expr tokens = sizeOf(b, packed), last = sizeOf(b, {sequences, 0}) - 1;
  std::string message = fmt::format(
      "{}: boundary {{}} of the sequences{} is {{}}, but they must rise from 0 "
      "to the {{}} tokens",
      op->getName().getStringRef().str(), describeOrigin(sequences));
  inCheckRegion(b, [&] {
    Expr before = indexConstant(b, 0);
    forLoop(b, 0, last + 1, 1, before, [&](Expr i) {
      Expr boundary = extract(b, sequences, i).toIndex();
      Expr lowest = select(equal(i, last), tokens, before);
      Expr highest = select(equal(i, 0), 0, tokens);
      Expr isHighEnough = boundary >= lowest;
      RequireOp::create(b, isHighEnough & (boundary <= highest), message,
                        unwrap({i, boundary, tokens}));
      before = boundary;
    });
  });
}

/// The layers of a model share their boundaries, and one check serves them all.
void checkSequences(Scope &scope) {
  DenseSet<std::tuple<Block *, Value, Value, int64_t>> checked;
  auto check = [&](Operation *op, Value sequences, Extent tokens) {
    Extent source = traceBack(tokens);
    if (sequences && checked
                         .insert({op->getBlock(), sequences, source.tensor,
                                  source.dimension})
                         .second)
      requireRising(op, sequences, tokens);
  };
  for (Operation *each : scope.getOps())
    if (auto recurrence = dyn_cast<RecurrenceOp>(each))
      check(each, recurrence.getSequences(), {recurrence.getValue(), kRows});
    else if (auto convolution = dyn_cast<CausalConvOp>(each))
      check(each, convolution.getSequences(), convolution.getTokens());
}

} // namespace attn
