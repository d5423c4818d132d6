#include "lib/Target/Target.h"

#include "attn/Passes.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"

#include <mutex>

using namespace mlir;

namespace attn {
#define GEN_PASS_DEF_SETTARGETPASS
#include "attn/Passes.h.inc"

namespace {

constexpr llvm::StringLiteral targetAttrName = "attn.target";

constexpr Chip chips[] = {
    {"sm_80", 80, 70, 163 * 1024, 108},
    {"sm_86", 86, 71, 99 * 1024, 82},
    {"sm_89", 89, 78, 99 * 1024, 128},
    {"sm_90", 90, 78, 227 * 1024, 132},
    {"sm_90a", 90, 80, 227 * 1024, 132, true},
    {"sm_100", 100, 87, 227 * 1024, 148},
    {"sm_120", 120, 87, 99 * 1024, 170},
};

std::unique_ptr<llvm::MCSubtargetInfo> subtarget(const llvm::Triple &triple,
                                                 StringRef cpu = "",
                                                 StringRef features = "") {
  initializeTargets();
  std::string error;
  return std::unique_ptr<llvm::MCSubtargetInfo>(
      llvm::TargetRegistry::lookupTarget(triple, error)
          ->createMCSubtargetInfo(triple, cpu, features));
}

/// A virtual machine may hide features that its CPU's name implies.
std::string hostFeatures() {
  SmallVector<std::string> features;
  for (const auto &[name, enabled] : llvm::sys::getHostCPUFeatures())
    features.push_back((enabled ? "+" : "-") + name.str());
  llvm::sort(features);
  return llvm::join(features, ",");
}

llvm::Expected<const Chip *> findChip(StringRef name) {
  std::string known = "cpu";
  for (const Chip &chip : chips) {
    if (chip.name == name)
      return &chip;
    known += ", " + chip.name.str();
  }
  return llvm::createStringError("unknown target '" + name +
                                 "'; the targets are " + known);
}

struct SetTarget : impl::SetTargetPassBase<SetTarget> {
  using Base::Base;

  void runOnOperation() override {
    llvm::Expected<Target> resolved = Target::get(target, mcpu, mtriple);
    if (!resolved) {
      emitError(getOperation().getLoc()) << toString(resolved.takeError());
      return signalPassFailure();
    }
    getOperation()->setAttr(
        targetAttrName,
        TargetAttr::get(&getContext(), resolved->triple, resolved->cpu,
                        resolved->features,
                        resolved->gpu ? resolved->gpu->name.str() : ""));
  }
};

} // namespace

void initializeTargets() {
  static std::once_flag initialized;
  std::call_once(initialized, [] {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    LLVMInitializeX86AsmParser();
    LLVMInitializeAArch64TargetInfo();
    LLVMInitializeAArch64Target();
    LLVMInitializeAArch64TargetMC();
    LLVMInitializeAArch64AsmPrinter();
    LLVMInitializeAArch64AsmParser();
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
}

llvm::Expected<Target> Target::get(StringRef target, StringRef mcpu,
                                   StringRef mtriple) {
  Target result;
  if (target != "cpu")
    if (llvm::Error error = findChip(target).moveInto(result.gpu))
      return error;

  llvm::Triple host(llvm::sys::getProcessTriple());
  llvm::Triple triple =
      mtriple.empty() ? host : llvm::Triple(llvm::Triple::normalize(mtriple));
  bool isX86 = triple.getArch() == llvm::Triple::x86_64;
  if (!isX86 && triple.getArch() != llvm::Triple::aarch64)
    return llvm::createStringError("unsupported triple '" + triple.str() +
                                   "'; use x86_64 or aarch64");
  result.triple = triple.str();

  // A launcher does no arithmetic, so it need not be tied to this CPU.
  if (mcpu == "native" || (mcpu.empty() && mtriple.empty() && !result.gpu)) {
    if (triple.getArch() != host.getArch())
      return llvm::createStringError("this machine's CPU is not one of '" +
                                     triple.str() + "'");
    result.cpu = llvm::sys::getHostCPUName();
    result.features = hostFeatures();
  } else if (mcpu.empty()) {
    result.cpu = !isX86 ? "generic" : result.gpu ? "x86-64" : "x86-64-v3";
  } else if (subtarget(triple)->isCPUStringValid(mcpu) &&
             (!isX86 || subtarget(triple, mcpu)->checkFeatures("+64bit"))) {
    result.cpu = mcpu;
  } else {
    return llvm::createStringError("unknown CPU '" + mcpu + "' for " +
                                   triple.str());
  }
  return result;
}

FailureOr<Target> Target::of(Operation *op) {
  TargetAttr attr;
  for (Operation *at = op; at && !attr; at = at->getParentOp())
    attr = at->getAttrOfType<TargetAttr>(targetAttrName);
  llvm::Expected<Target> target =
      attr ? get(attr.getGpu().empty() ? "cpu" : attr.getGpu(), attr.getCpu(),
                 attr.getTriple())
           : get("cpu", "", "");
  if (!target)
    return emitError(op->getLoc()) << toString(target.takeError());
  if (attr)
    target->features = attr.getFeatures();
  return *target;
}

bool Target::has(StringRef feature) const {
  std::unique_ptr<llvm::MCSubtargetInfo> info =
      subtarget(llvm::Triple(triple), cpu, features);
  return llvm::any_of(
      info->getEnabledProcessorFeatures(),
      [&](const llvm::SubtargetFeatureKV &kv) { return feature == kv.Key; });
}

} // namespace attn
