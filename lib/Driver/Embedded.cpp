#include "lib/Driver/Embedded.h"

// The assembler reads these files, so CMake lists them as dependencies.
#define ATTN_EMBED(name, path)                                                 \
  asm(".pushsection .rodata\n"                                                 \
      ".balign 16\n" #name "Begin:\n"                                          \
      ".incbin \"" path "\"\n" #name "End:\n"                                  \
      ".popsection");                                                          \
  extern "C" [[gnu::visibility("hidden")]] const char name##Begin[],           \
      name##End[];                                                             \
  static llvm::StringRef name() {                                              \
    return {name##Begin, static_cast<size_t>(name##End - name##Begin)};        \
  }

ATTN_EMBED(embeddedHeader, ATTN_RUNTIME_HEADER)
ATTN_EMBED(embeddedMacros, ATTN_SYSTEM_MACROS)
ATTN_EMBED(embeddedX86, ATTN_RUNTIME_DIR "/x86_64.bc")
ATTN_EMBED(embeddedArm, ATTN_RUNTIME_DIR "/aarch64.bc")

llvm::StringRef attn::getRuntimeHeader() { return embeddedHeader(); }

llvm::StringRef attn::getSystemMacros() { return embeddedMacros(); }

llvm::StringRef attn::getRuntimeBitcode(llvm::Triple::ArchType architecture) {
  return architecture == llvm::Triple::aarch64 ? embeddedArm() : embeddedX86();
}
