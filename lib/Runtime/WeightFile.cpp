// Finds, checks and maps the file of weights.
#include "lib/Runtime/WeightFile.h"
#include "lib/Runtime/Call.h"
#include "lib/Runtime/System.h"

using namespace attn::runtime;

// The compiler defines these. Kernels find their weights at fixed offsets from
// the second, which is null until the file is mapped.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" const ExpectedWeightFile attn_rt_weight_file;
extern "C" const char *attn_rt_weights;
// NOLINTEND(readability-identifier-naming)

static Mutex mutex;

/// Writes the folder of the library or program that holds this code.
static bool findOwnFolder(char (&folder)[kMaxPath]) {
  SymbolInfo symbol;
  LoadedObject *object = nullptr;
  // The loader noted a library's folder before the program could change its
  // own.
  if (dladdr1(&mutex, &symbol, &object, kWantLoadedObject) && object->name[0])
    return dlinfo(object, kWantFolder, folder) == 0;
  long length = readlink("/proc/self/exe", folder, kMaxPath - 1);
  if (length <= 0)
    return false;
  folder[length] = '\0';
  *strrchr(folder, '/') = '\0';
  return true;
}

static void failToRead(Call &call, const char *path) {
  int error = *__errno_location();
  fail(call, error == kNoMemory ? ATTN_OUT_OF_MEMORY : ATTN_INVALID_ARGUMENT,
       "cannot read the weights (%s): '%s'", strerror(error), path);
}

static void checkFile(Call &call, int file, const char *path) {
  const ExpectedWeightFile &expected = attn_rt_weight_file;
  WeightFileStart start{};
  long length = read(file, &start, sizeof(start));
  if (length < 0)
    return failToRead(call, path);
  if (__builtin_memcmp(&start, &expected.start, length) != 0)
    return fail(call, ATTN_INVALID_ARGUMENT,
                "these are not the weights that were compiled with this "
                "kernel: '%s'",
                path);
  uint64_t bytes = lseek(file, 0, kFromEnd);
  if (bytes != expected.bytes)
    fail(call, ATTN_INVALID_ARGUMENT,
         "the weights are %s, with %lu bytes in place of %lu: '%s'",
         bytes < expected.bytes ? "truncated" : "damaged", bytes,
         expected.bytes, path);
}

/// Every file that passes the check holds the same, so the first stays.
static void mapOnce(Call &call, int file, const char *path) {
  pthread_mutex_lock(&mutex);
  if (!attn_rt_weights) {
    const ExpectedWeightFile &expected = attn_rt_weight_file;
    void *memory = mmap(nullptr, expected.bytes, kReadable, kPrivate, file, 0);
    if (reinterpret_cast<intptr_t>(memory) == -1)
      failToRead(call, path);
    else
      __atomic_store_n(&attn_rt_weights,
                       static_cast<const char *>(memory) + sizeof(uint64_t) +
                           expected.start.headerBytes,
                       __ATOMIC_RELEASE);
  }
  pthread_mutex_unlock(&mutex);
}

/// A null `path` means the file beside this code.
extern "C" [[gnu::cold, gnu::noinline]] void
attn_rt_load_weights(Call &call, const char *path) {
  if (call.failed())
    return;
  const ExpectedWeightFile &expected = attn_rt_weight_file;
  char folder[kMaxPath], beside[kMaxPath + sizeof(expected.name)];
  if (!path) {
    if (!findOwnFolder(folder))
      return fail(call, ATTN_INVALID_ARGUMENT,
                  "cannot tell where the kernel lies; give the path of '%s' to "
                  "its load_weights function",
                  expected.name);
    snprintf(beside, sizeof(beside), "%s/%s", folder, expected.name);
    path = beside;
  }
  int file = open(path, kReadWithoutInheriting);
  if (file < 0)
    return failToRead(call, path);
  checkFile(call, file, path);
  if (!call.failed())
    mapOnce(call, file, path);
  close(file);
}

/// For code that is about to be freed, and that no call is in.
extern "C" void attn_rt_unload_weights() {
  const ExpectedWeightFile &expected = attn_rt_weight_file;
  munmap(const_cast<char *>(attn_rt_weights) - sizeof(uint64_t) -
             expected.start.headerBytes,
         expected.bytes);
}

extern "C" void attn_rt_need_weights(Call &call) {
  if (!__atomic_load_n(&attn_rt_weights, __ATOMIC_ACQUIRE))
    attn_rt_load_weights(call, nullptr);
}
