// The state of one kernel call, shared by the runtime's files.
//
// The runtime is compiled to bitcode for every supported host and linked into
// each compiled module, so it includes only freestanding headers. Generated
// code calls the functions named `attn_rt_*`.
#ifndef ATTN_RUNTIME_CALL_H
#define ATTN_RUNTIME_CALL_H

#include "attn/Runtime.h"

namespace attn::runtime {

/// Lives in the entry point's stack frame. The status is sticky: after the
/// first failure, allocations and parallel loops do nothing, so generated code
/// runs to its end without error branches.
struct Call {
  attn_status *status;
  attn_context context;

  bool failed() const { return status->code != ATTN_OK; }
};

/// Temporaries and scratch start on a cache line.
constexpr uint64_t kAlignment = 64;

/// In an expected shape, a size that the caller chooses.
constexpr int64_t kAnySize = -1;

/// Records a failure, unless there already is one.
[[gnu::cold, gnu::format(printf, 3, 4)]] void fail(Call &call, attn_code code,
                                                   const char *format, ...);

} // namespace attn::runtime

#endif // ATTN_RUNTIME_CALL_H
