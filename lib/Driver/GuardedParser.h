// Parsing MLIR without dying of it.
#ifndef ATTN_DRIVER_GUARDEDPARSER_H
#define ATTN_DRIVER_GUARDEDPARSER_H

#include "mlir/AsmParser/AsmParserState.h"
#include "mlir/IR/Block.h"
#include "llvm/Support/SourceMgr.h"

namespace attn {

enum class ParseOutcome : uint8_t { Parsed, Refused, Crashed };

/// Parses and verifies the main file of `sources`, as text or bytecode, into
/// `block`. Some of upstream's parsers crash on a malformed attribute. That too
/// gives a diagnostic, after which `context` is fit only to be destroyed.
ParseOutcome parseGuarded(const llvm::SourceMgr &sources,
                          mlir::MLIRContext &context, mlir::Block &block,
                          mlir::AsmParserState &definitions);

} // namespace attn

#endif // ATTN_DRIVER_GUARDEDPARSER_H
