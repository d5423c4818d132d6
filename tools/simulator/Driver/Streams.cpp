//===- Streams.cpp - Driver calls for streams, events and graphs ----------===//
//
// All work is done by the time its call returns, so there is nothing to wait
// for, and events measure the simulator's own time.
//
//===----------------------------------------------------------------------===//

#include "Driver/Device.h"

#include <chrono>

using namespace sim;

namespace {
using TimePoint = std::chrono::steady_clock::time_point;
using Timestamp = std::optional<TimePoint>;
} // namespace

static Result call(const std::function<void()> &body = [] {}) {
  return withIdleDevice(Result::InvalidValue, [&](Device &) { body(); });
}

DRIVER_API cuCtxSynchronize() { return call(); }

DRIVER_API cuStreamCreate(Stream **stream, unsigned /*flags*/) {
  return withContext(Result::InvalidValue, [&](Device &device) {
    *stream = &device.streams.emplace_back();
  });
}

DRIVER_API cuStreamDestroy_v2(Stream *stream) {
  return withContext(Result::InvalidValue, [&](Device &device) {
    device.streams.remove_if([&](Stream &each) { return &each == stream; });
  });
}

DRIVER_API cuStreamSynchronize(Stream * /*stream*/) { return call(); }

DRIVER_API cuEventCreate(Timestamp **event, unsigned /*flags*/) {
  return call([&] { *event = new Timestamp; });
}

DRIVER_API cuEventDestroy_v2(Timestamp *event) {
  return call([&] { delete event; });
}

DRIVER_API cuEventRecord(Timestamp *event, Stream * /*stream*/) {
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

DRIVER_API cuStreamBeginCapture_v2(Stream *stream, int /*mode*/) {
  if (stream == nullptr)
    return Result::StreamCaptureUnsupported;
  return call([&] { stream->capture = std::make_unique<Graph>(); });
}

DRIVER_API cuStreamEndCapture(Stream *stream, Graph **graph) {
  return withContext(Result::InvalidValue, [&](Device &) {
    if (stream == nullptr || !stream->capture)
      fail("cuStreamEndCapture: the stream is not being captured");
    *graph = stream->capture.release();
  });
}

DRIVER_API cuStreamIsCapturing(Stream *stream, int *state) {
  return withContext(Result::InvalidValue, [&](Device &device) {
    *state = 0;
    for (const Stream &each : device.streams)
      *state |= &each == stream && each.capture;
  });
}

DRIVER_API cuGraphInstantiateWithFlags(Graph **executable, const Graph *graph,
                                       unsigned long long /*flags*/) {
  return call([&] { *executable = new Graph(*graph); });
}

DRIVER_API cuGraphLaunch(const Graph *executable, Stream *stream) {
  return enqueue(stream, Result::LaunchFailed,
                 [graph = *executable](Device &device) {
                   for (const auto &work : graph.work)
                     work(device);
                 });
}

DRIVER_API cuGraphDestroy(Graph *graph) {
  return call([&] { delete graph; });
}

DRIVER_API cuGraphExecDestroy(Graph *executable) {
  return cuGraphDestroy(executable);
}
