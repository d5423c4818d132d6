// What the runtime needs from libc and OpenMP. It is declared here because the
// runtime is also compiled for hosts whose system headers are not installed.
#ifndef ATTN_RUNTIME_SYSTEM_H
#define ATTN_RUNTIME_SYSTEM_H

#include <stdarg.h>
#include <stddef.h>

/// Zeros are an unlocked pthread_mutex_t, which is no larger than this.
struct alignas(8) Mutex {
  char opaque[64];
};

/// pthread_t
using Thread = unsigned long;

/// O_RDONLY | O_CLOEXEC
constexpr int kReadWithoutInheriting = 0x80000;
/// RTLD_NOW
constexpr int kResolveNow = 2;
/// MADV_HUGEPAGE
constexpr int kUseHugePages = 14;
/// PATH_MAX, ENOMEM and SEEK_END
constexpr int kMaxPath = 4096, kNoMemory = 12, kFromEnd = 2;
/// PROT_READ and MAP_PRIVATE
constexpr int kReadable = 1, kPrivate = 2;
/// RTLD_DL_LINKMAP and RTLD_DI_ORIGIN
constexpr int kWantLoadedObject = 2, kWantFolder = 6;

/// Dl_info
struct SymbolInfo {
  void *opaque[4];
};

/// The start of link_map. The program itself has an empty name.
struct LoadedObject {
  size_t address;
  const char *name;
};

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {
void *aligned_alloc(size_t alignment, size_t bytes);
void *malloc(size_t bytes);
void free(void *memory);
int madvise(void *first, size_t bytes, int advice);
unsigned long getauxval(unsigned long type);
int snprintf(char *buffer, size_t size, const char *format, ...);
int vsnprintf(char *buffer, size_t size, const char *format, va_list values);
unsigned long strtoul(const char *text, char **end, int base);
char *strchr(const char *text, int character);
char *strrchr(const char *text, int character);
int open(const char *path, int flags, ...);
long read(int file, void *buffer, size_t bytes);
long lseek(int file, long offset, int whence);
long readlink(const char *path, char *buffer, size_t bytes);
void *mmap(void *address, size_t bytes, int protection, int flags, int file,
           long offset);
int munmap(void *address, size_t bytes);
int close(int file);
int *__errno_location(); // NOLINT(bugprone-reserved-identifier)
char *strerror(int error);
int getpid();
long syscall(long number, ...);
int pthread_create(Thread *thread, const void *attributes,
                   void *(*body)(void *), void *data);
int pthread_join(Thread thread, void **result);
int pthread_mutex_lock(Mutex *mutex);
int pthread_mutex_unlock(Mutex *mutex);
void *dlopen(const char *file, int flags);
void *dlsym(void *library, const char *name);
char *dlerror();
int dladdr1(const void *address, SymbolInfo *symbol, LoadedObject **object,
            int flags);
int dlinfo(void *library, int request, void *result);

// GCC's entry point, which LLVM's and Intel's OpenMP runtimes also export.
void GOMP_parallel(void (*body)(void *), void *data, unsigned threads,
                   unsigned flags);
void GOMP_barrier();
int omp_get_max_threads();
int omp_get_num_procs();
int omp_get_thread_num();
}
// NOLINTEND(readability-identifier-naming)

#endif // ATTN_RUNTIME_SYSTEM_H
