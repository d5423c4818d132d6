// Entries of a table of schedules. Each names a chip and the facts of a
// problem, and then the fields for attentions that have just those facts:
//
//   sm_90a bf16 128x128 mask: key_tile=96 decode.stages=3

#ifndef ATTN_TILING_SCHEDULETABLE_H
#define ATTN_TILING_SCHEDULETABLE_H

#include "lib/Target/Backend.h"

namespace attn {

struct TableEntry {
  /// Nothing, if `item` is a plain field.
  static std::optional<TableEntry> parse(llvm::StringRef item);

  llvm::Error check() const;
  llvm::StringRef getChip() const { return facts.front(); }
  bool serves(const Problem &problem, const Target &target) const;

  llvm::SmallVector<llvm::StringRef> facts, fields;
};

/// What an entry for this problem has before its colon.
std::string spellFacts(const Problem &problem, const Target &target);

/// Removes and returns the prefix that says which kernel a field is for.
llvm::StringRef takeKernelPrefix(llvm::StringRef &field);

/// Whether some kernel's schedule takes `field`, which may have such a prefix.
llvm::Error checkKernelField(llvm::StringRef field);

} // namespace attn

#endif // ATTN_TILING_SCHEDULETABLE_H
