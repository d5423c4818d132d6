#include "lib/Tiling/ScheduleTable.h"

#include "dialect/Schedules.h"
#include "llvm/Support/Regex.h"
#include "llvm/Support/ScopedPrinter.h"

#include <fmt/format.h>

using namespace mlir;

namespace attn {

/// The chip, the type and the widths.
static constexpr size_t kLeadingFacts = 3;

static llvm::MapVector<StringRef, bool> listTraits(const Problem &problem) {
  llvm::MapVector<StringRef, bool> traits;
  traits["score"] = problem.hasScore;
  traits["mask"] = problem.hasMask;
  traits["paged"] = problem.paged;
  traits["computed_q"] = problem.isComputed[0];
  traits["computed_k"] = problem.isComputed[1];
  traits["computed_v"] = problem.isComputed[2];
  traits["value_in_key"] = problem.valueInKey;
  traits["registers"] = problem.needsRegisters;
  traits["long_region"] = problem.hasLongRegion;
  return traits;
}

std::string spellFacts(const Problem &problem, const Target &target) {
  std::string text = fmt::format("{} {} {}x{}", target.name().str(),
                                 llvm::to_string(problem.elementType),
                                 problem.keyWidth, problem.valueWidth);
  for (auto [name, holds] : listTraits(problem))
    if (holds)
      text += " " + name.str();
  if (problem.products > 1)
    text += fmt::format(" products{}", problem.products);
  if (problem.rank > 4)
    text += fmt::format(" rank{}", problem.rank);
  return text;
}

std::optional<TableEntry> TableEntry::parse(StringRef item) {
  if (!item.contains(':'))
    return std::nullopt;
  TableEntry entry;
  llvm::SplitString(item.split(':').first, entry.facts);
  llvm::SplitString(item.split(':').second, entry.fields);
  return entry;
}

llvm::Error TableEntry::check() const {
  static const llvm::Regex start(
      "^[^ ]+ (f32|f16|bf16) [1-9][0-9]*x[1-9][0-9]*( |$)");
  static const llvm::Regex count("^(products[2-9]|products[1-9][0-9]+|"
                                 "rank[5-9])$");
  if (!start.match(llvm::join(facts, " ")) || fields.empty())
    return llvm::createStringError(
        "an entry of a table has a chip, a type, the widths of K and V, other "
        "facts, a colon and fields, as in 'sm_90a bf16 128x128 mask: "
        "stages=3'");
  llvm::Expected<Target> target = Target::get(getChip(), "", "");
  if (!target)
    return target.takeError();
  if (!target->gpu)
    return llvm::createStringError("a table of schedules is for GPUs");
  llvm::MapVector<StringRef, bool> traits = listTraits({});
  for (StringRef fact : ArrayRef(facts).drop_front(kLeadingFacts))
    if (!traits.contains(fact) && !count.match(fact))
      return llvm::createStringError(
          "unknown fact '" + fact + "'; the facts are " +
          llvm::join(traits.keys(), ", ") + ", productsN and rankN");
  for (StringRef field : fields)
    if (llvm::Error error = checkKernelField(field))
      return error;
  return llvm::Error::success();
}

bool TableEntry::serves(const Problem &problem, const Target &target) const {
  std::string text = spellFacts(problem, target);
  SmallVector<StringRef> wanted;
  llvm::SplitString(text, wanted);
  auto isAmong = [](ArrayRef<StringRef> words) {
    return [=](StringRef word) { return llvm::is_contained(words, word); };
  };
  return llvm::all_of(facts, isAmong(wanted)) &&
         llvm::all_of(wanted, isAmong(facts));
}

StringRef takeKernelPrefix(StringRef &field) {
  for (StringRef prefix : {"decode.", "shares.", "backward.", "dq."})
    if (field.consume_front(prefix))
      return prefix;
  return {};
}

llvm::Error checkKernelField(StringRef field) {
  takeKernelPrefix(field);
  return checkScheduleField(field);
}

} // namespace attn
