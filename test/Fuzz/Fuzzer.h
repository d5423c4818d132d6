// What the fuzzers share. Each defines `fuzz`, and libFuzzer supplies `main`.
#ifndef ATTN_TEST_FUZZ_FUZZER_H
#define ATTN_TEST_FUZZ_FUZZER_H

#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

/// Reads one input. It may refuse it, but only with an error.
llvm::Error fuzz(llvm::StringRef bytes);

inline void require(bool holds, const llvm::Twine &property) {
  if (!holds)
    llvm::report_fatal_error("expected that " + property);
}

// NOLINTNEXTLINE(readability-identifier-naming,misc-definitions-in-headers)
extern "C" int LLVMFuzzerTestOneInput(const char *data, size_t size) {
  if (llvm::Error error = fuzz({data, size})) {
    std::string message = toString(std::move(error));
    require(!message.empty() && !llvm::StringRef(message).starts_with(
                                    "compilation failed without"),
            "a refusal says why");
  }
  return 0;
}

#endif // ATTN_TEST_FUZZ_FUZZER_H
