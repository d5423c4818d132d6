set(LLVM_TARGET_DEFINITIONS Passes.td)
mlir_tablegen(Passes.h.inc -gen-pass-decls -name=Attn)
add_public_tablegen_target(AttnPassesIncGen)

# The source of docs/reference/passes.md.
mlir_tablegen(passes.md -gen-pass-doc)
add_custom_target(AttnPassReference ALL DEPENDS passes.md)
