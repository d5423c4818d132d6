//===- Device.cpp - The simulated GPU, as the driver sees it --------------===//

#include "Driver/Device.h"

#include <charconv>
#include <cstdlib>
#include <mutex>

using namespace sim;

static std::mutex driverMutex;
static std::optional<Device> theDevice;

static std::string_view setting(const char *name, const char *fallback) {
  const char *text = std::getenv(name);
  return text != nullptr && *text != '\0' ? text : fallback;
}

static uint32_t numericSetting(const char *name, const char *fallback) {
  std::string_view text = setting(name, fallback);
  uint32_t value = 0;
  auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end())
    fail("{} must be a number, not '{}'", name, text);
  return value;
}

static Chip findChip(std::string_view name) {
  constexpr uint32_t kib = 1024;
  for (Chip chip : {Chip{75, 64 * kib}, Chip{80, 163 * kib}, Chip{86, 99 * kib},
                    Chip{89, 99 * kib}, Chip{90, 227 * kib},
                    Chip{100, 227 * kib}, Chip{120, 99 * kib}})
    if (name == fmt::format("sm_{}", chip.version))
      return chip;
  fail("ATTN_SIM_CHIP must be sm_75, sm_80, sm_86, sm_89, sm_90, sm_100 or "
       "sm_120, not '{}'",
       name);
}

Device::Device()
    : chip(findChip(setting("ATTN_SIM_CHIP", "sm_90"))),
      multiprocessors(numericSetting("ATTN_SIM_SMS", "3")),
      seed(numericSetting("ATTN_SIM_SEED", "0")),
      reportPath(setting("ATTN_SIM_REPORT", "")) {
  if (multiprocessors == 0)
    fail("ATTN_SIM_SMS must be at least 1");
}

static Result report(Result onFault, const std::function<void()> &body) {
  try {
    body();
    return Result::Success;
  } catch (const std::exception &fault) {
    fmt::print(stderr, "simulator: error: {}\n", fault.what());
    return onFault;
  }
}

Result sim::initializeDevice() {
  std::scoped_lock lock(driverMutex);
  return report(Result::NoDevice, [] {
    if (!theDevice)
      theDevice.emplace();
  });
}

Device *&sim::currentContext() {
  static thread_local Device *context = nullptr;
  return context;
}

Result sim::withDevice(Result onFault,
                       const std::function<void(Device &)> &body) {
  std::scoped_lock lock(driverMutex);
  if (!theDevice)
    return Result::NotInitialized;
  return report(onFault, [&device = *theDevice, &body] { body(device); });
}

Result sim::withContext(Result onFault,
                        const std::function<void(Device &)> &body) {
  Result result = withDevice(onFault, [&](Device &device) {
    if (currentContext() != nullptr)
      body(device);
  });
  bool skipped = result == Result::Success && currentContext() == nullptr;
  return skipped ? Result::InvalidContext : result;
}

Result sim::withIdleDevice(Result onFault,
                           const std::function<void(Device &)> &body) {
  Result result =
      withContext(Result::StreamCaptureUnsupported, [](Device &device) {
        for (const Stream &stream : device.streams)
          if (stream.capture)
            fail("a stream is being captured, and this call is not on it");
      });
  return result == Result::Success ? withContext(onFault, body) : result;
}

Result sim::enqueue(Stream *stream, Result onFault,
                    const std::function<void(Device &)> &work) {
  // The handles 0, 1 and 2 are the default streams.
  if (reinterpret_cast<uintptr_t>(stream) <= 2 || !stream->capture)
    return withIdleDevice(onFault, work);
  return withContext(onFault,
                     [&](Device &) { stream->capture->work.push_back(work); });
}
