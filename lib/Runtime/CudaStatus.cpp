// The status words in which kernels on a GPU record a failed check of data.
//
// Each stream has a word, so that callers on different streams do not take each
// other's failures. A CUDA graph may be replayed on any stream, so all graphs
// share one more word, which every stream asks.
#include "CudaStatus.h"
#include "System.h"

using namespace attn::runtime;

namespace {

constexpr uint64_t kStreams = 255, kForGraphs = kStreams;

/// Each device's copy of these zeros is its status words.
DeviceFailure words[kStreams + 1];

/// Guards the two variables below it.
Mutex mutex;
void *streams[kStreams];
uint64_t streamsSeen;

/// Whether a check was ever launched, or captured.
bool mayHaveFailed;

/// A new stream takes the word of the oldest, once all are given out.
uint64_t wordOf(void *stream) {
  pthread_mutex_lock(&mutex);
  uint64_t known = streamsSeen < kStreams ? streamsSeen : kStreams, word = 0;
  while (word < known && streams[word] != stream)
    ++word;
  if (word == known)
    streams[word = streamsSeen++ % kStreams] = stream;
  pthread_mutex_unlock(&mutex);
  return word;
}

DeviceFailure *findWords(Call &call) {
  return static_cast<DeviceFailure *>(
      attn_rt_device_constant(call, words, sizeof(words)));
}

void report(Call &call, const DeviceFailure &failure) {
  const int64_t *values = failure.values;
  if (failure.isReal)
    attn_rt_reject(call, failure.format, __builtin_bit_cast(double, *values));
  else
    attn_rt_reject(call, failure.format, values[0], values[1], values[2],
                   values[3]);
}

} // namespace

/// The word for a launch of `tasks` tasks. Even with none it sets the words up,
/// so that a later call can be captured.
extern "C" [[gnu::noinline]] DeviceFailure *
attn_rt_device_failure(Call &call, int64_t tasks) {
  DeviceFailure *all = findWords(call);
  if (!all || tasks <= 0)
    return nullptr;
  __atomic_store_n(&mayHaveFailed, true, __ATOMIC_RELAXED);
  return all + (isCapturing(call) ? kForGraphs : wordOf(call.context.stream));
}

/// Waits for the stream, and reports and clears what its kernels recorded.
extern "C" void attn_rt_device_status(Call &call) {
  if (!__atomic_load_n(&mayHaveFailed, __ATOMIC_RELAXED))
    return;
  DeviceFailure *all = findWords(call);
  if (!all || isCapturing(call))
    return;
  const uint64_t asked[] = {wordOf(call.context.stream), kForGraphs};
  DeviceFailure found[2] = {};
  for (int i = 0; i < 2; ++i)
    if (!takeFailure(call, all + asked[i], found[i]))
      return;
  for (const DeviceFailure &failure : found)
    if (failure.count != 0 && failure.format)
      report(call, failure);
}
