// Protobuf would copy the weights that a model holds in its own file.

#ifndef ATTN_FRONTEND_ONNX_INLINEDATA_H
#define ATTN_FRONTEND_ONNX_INLINEDATA_H

#include "llvm/ADT/StringRef.h"

namespace attn::import {

/// The location that stands for the model's own file.
constexpr llvm::StringLiteral kOwnFile = "<the model's own file>";

/// `model`, with the large initializers of its graph as external data that lies
/// in `kOwnFile`. What is damaged stays as it is, for the parser to refuse.
std::string referToInlineData(llvm::StringRef model);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_INLINEDATA_H
