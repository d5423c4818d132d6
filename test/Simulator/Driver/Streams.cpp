//===- Streams.cpp - Driver calls for streams and events ------------------===//
//
// All work is done by the time its call returns, so there is nothing to wait
// for, and events measure the simulator's own time.
//
//===----------------------------------------------------------------------===//

#include "Driver/Device.h"

#include <chrono>

using namespace sim;

namespace {
struct Stream {};
using TimePoint = std::chrono::steady_clock::time_point;
using Timestamp = std::optional<TimePoint>;
} // namespace

static Result call(const std::function<void()> &body = [] {}) {
  return withContext(Result::InvalidValue, [&](Device &) { body(); });
}

DRIVER_API cuCtxSynchronize() { return call(); }

DRIVER_API cuStreamCreate(void **stream, unsigned /*flags*/) {
  return call([&] { *stream = new Stream; });
}

DRIVER_API cuStreamDestroy_v2(void *stream) {
  return call([&] { delete static_cast<Stream *>(stream); });
}

DRIVER_API cuStreamSynchronize(void * /*stream*/) { return call(); }

DRIVER_API cuEventCreate(Timestamp **event, unsigned /*flags*/) {
  return call([&] { *event = new Timestamp; });
}

DRIVER_API cuEventDestroy_v2(Timestamp *event) {
  return call([&] { delete event; });
}

DRIVER_API cuEventRecord(Timestamp *event, void * /*stream*/) {
  return call([&] { *event = std::chrono::steady_clock::now(); });
}

DRIVER_API cuEventSynchronize(Timestamp * /*event*/) { return call(); }

DRIVER_API cuEventElapsedTime(float *milliseconds, const Timestamp *start,
                              const Timestamp *end) {
  return call([&] {
    if (!start->has_value() || !end->has_value())
      fail("cuEventElapsedTime: an event was never recorded");
    *milliseconds =
        std::chrono::duration<float, std::milli>(**end - **start).count();
  });
}
