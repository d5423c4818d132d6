//===- Parser.h - Reads a PTX module --------------------------------------===//

#ifndef SIMULATOR_PTX_PARSER_H
#define SIMULATOR_PTX_PARSER_H

#include "PTX/Program.h"

#include <string_view>

namespace sim {

class GlobalMemory;

/// Decodes every instruction, so an unknown one is refused even where no test
/// reaches it. The module's global variables are placed in `memory`.
Module parseModule(std::string_view text, GlobalMemory &memory);

} // namespace sim

#endif // SIMULATOR_PTX_PARSER_H
