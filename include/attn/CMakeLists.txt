set(LLVM_TARGET_DEFINITIONS Passes.td)
mlir_tablegen(Passes.h.inc -gen-pass-decls -name=Attn)
add_public_tablegen_target(AttnPassesIncGen)
