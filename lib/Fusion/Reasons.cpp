#include "lib/Fusion/Reasons.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

char Reason::ID;

static constexpr StringLiteral kReasonAttr = "attn.not_fused";

namespace {

struct Wording {
  StringLiteral name, text;
};

} // namespace

/// In the order of Obstacle.
static constexpr Wording kWordings[] = {
    {"no_product",
     "no chain of elementwise ops leads from an attn.matmul to this softmax"},
    {"no_values", "the weights are not the left side of an attn.matmul"},
    {"double_precision",
     "fused kernels compute in f32, and this attention is in f64"},
    {"other_score", "a score depends on the product of another query and key"},
    {"not_elementwise",
     "the scores pass through '{}', which is not elementwise"},
    {"tie", "the scores are compared with one of themselves, such as their "
            "maximum, which another pass may round differently"},
    {"beyond_target", "{}"},
    {"no_recurrence", "{}"},
};

void Reason::log(raw_ostream &out) const {
  out << fmt::format(fmt::runtime(kWordings[size_t(obstacle)].text.str()),
                     subject);
}

void Reason::leaveOn(Operation *op) const {
  mlir::Builder b(op->getContext());
  op->setAttr(kReasonAttr,
              b.getStrArrayAttr({kWordings[size_t(obstacle)].name, subject}));
}

std::optional<Reason> Reason::of(Attribute attribute) {
  auto parts = dyn_cast_if_present<ArrayAttr>(attribute);
  if (!parts || parts.size() != 2 ||
      !llvm::all_of(parts, llvm::IsaPred<StringAttr>))
    return std::nullopt;
  for (auto [i, wording] : llvm::enumerate(kWordings))
    if (cast<StringAttr>(parts[0]) == wording.name)
      return Reason(Obstacle(i), cast<StringAttr>(parts[1]).str());
  return std::nullopt;
}

std::optional<Reason> Reason::of(Operation *op) {
  return of(op->getAttr(kReasonAttr));
}

std::optional<Reason> Reason::of(Diagnostic &remark) {
  return remark.getMetadata().empty()
             ? std::nullopt
             : of(remark.getMetadata().front().getAsAttribute());
}

void reportNotFused(Operation *op, llvm::Error error) {
  llvm::handleAllErrors(std::move(error), [&](const Reason &reason) {
    if (std::optional<Reason> earlier = Reason::of(op);
        earlier && earlier->getObstacle() != Obstacle::NoRecurrence)
      return;
    reason.leaveOn(op);
    InFlightDiagnostic remark = emitRemark(op->getLoc());
    remark << "not fused: " << reason.message();
    remark.getUnderlyingDiagnostic()->getMetadata().emplace_back(
        op->getAttr(kReasonAttr));
  });
}

} // namespace attn
