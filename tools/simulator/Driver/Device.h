//===- Device.h - The simulated GPU, as the driver sees it ----------------===//

#ifndef SIMULATOR_DRIVER_DEVICE_H
#define SIMULATOR_DRIVER_DEVICE_H

#include "Machine/GlobalMemory.h"
#include "PTX/Fault.h"
#include "PTX/Program.h"

#include <list>
#include <memory>

/// An entry point of the driver API.
#define DRIVER_API extern "C" [[gnu::visibility("default")]] sim::Result

namespace sim {

/// The values of CUresult that the simulator returns.
enum class Result : int {
  Success = 0,
  InvalidValue = 1,
  OutOfMemory = 2,
  NotInitialized = 3,
  NoDevice = 100,
  InvalidDevice = 101,
  InvalidContext = 201,
  InvalidPtx = 218,
  NotFound = 500,
  LaunchFailed = 719,
  StreamCaptureUnsupported = 900,
};

/// What a block may have without asking through cuFuncSetAttribute.
constexpr uint32_t defaultSharedLimit = 48 * 1024;
constexpr uint32_t maxThreadsPerBlock = 1024;

struct Chip {
  /// 86 for sm_86.
  unsigned version;
  /// The most shared memory that one block may have.
  uint32_t sharedLimit;
};

struct Device;

/// The work that a stream has captured.
struct Graph {
  std::vector<std::function<void(Device &)>> work;
};

struct Stream {
  std::unique_ptr<Graph> capture;
};

/// Configured by the environment; see docs/simulator.md.
struct Device {
  Device();

  Chip chip;
  uint32_t multiprocessors;
  uint32_t seed;
  std::string reportPath;

  GlobalMemory memory;
  std::list<Module> modules;
  std::list<Stream> streams;
};

/// Runs the body of a driver call, one at a time. If it throws a fault, prints
/// the message and returns `onFault`.
Result withDevice(Result onFault, const std::function<void(Device &)> &body);
/// The same, for a call that needs a current context.
Result withContext(Result onFault, const std::function<void(Device &)> &body);

/// The same, for a call that waits for the device, which a capture forbids.
Result withIdleDevice(Result onFault,
                      const std::function<void(Device &)> &body);

/// Runs `work` now, or adds it to the graph that `stream` is capturing.
Result enqueue(Stream *stream, Result onFault,
               const std::function<void(Device &)> &work);

Result initializeDevice();

/// The calling thread's context. The only one is the device itself.
Device *&currentContext();

} // namespace sim

#endif // SIMULATOR_DRIVER_DEVICE_H
