// How the importer gives up. Nearly every line of an operator's conversion may
// meet a malformed model, so the importer throws, alone in this project.
// `importOnnx` turns the exception into a diagnostic at the current node.

#ifndef ATTN_FRONTEND_ONNX_REFUSE_H
#define ATTN_FRONTEND_ONNX_REFUSE_H

#include <fmt/format.h>

#include <stdexcept>

namespace attn::import {

struct Refusal : std::runtime_error {
  using runtime_error::runtime_error;
};

template <typename... Arguments>
[[noreturn]] void refuse(fmt::format_string<Arguments...> format,
                         Arguments &&...arguments) {
  throw Refusal(fmt::format(format, std::forward<Arguments>(arguments)...));
}

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_REFUSE_H
