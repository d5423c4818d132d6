//===- Fault.h - How the simulator refuses a program ----------------------===//

#ifndef SIMULATOR_PTX_FAULT_H
#define SIMULATOR_PTX_FAULT_H

#include <fmt/core.h>

#include <stdexcept>

namespace sim {

/// Bad PTX, or something that a kernel must not do. Each layer that catches it
/// adds what it knows of the place; the driver turns it into an error code.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn, gnu::cold]] void fail(fmt::format_string<Args...> format,
                                  Args &&...args) {
  throw Fault(fmt::format(format, std::forward<Args>(args)...));
}

} // namespace sim

#endif // SIMULATOR_PTX_FAULT_H
