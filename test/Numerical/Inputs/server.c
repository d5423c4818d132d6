/* Calls kernels on behalf of a test that cannot load them, as they are for
 * another processor. Both sides map the file that holds the arguments.
 *
 * Replies first with the mapping's address. A request is three lines (library,
 * symbol, the arguments' addresses) and its reply is the kernel's status. */
#include "../../../include/attn/Runtime.h"

#include <dlfcn.h>
#include <err.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Callers clean the stack, so a kernel ignores arguments past its own. */
#define EIGHT_WORDS long, long, long, long, long, long, long, long
#define EIGHT_OF(a)                                                            \
  (a)[0], (a)[1], (a)[2], (a)[3], (a)[4], (a)[5], (a)[6], (a)[7]
typedef attn_status (*Kernel)(EIGHT_WORDS, EIGHT_WORDS, EIGHT_WORDS,
                              EIGHT_WORDS);
enum { MOST_ARGUMENTS = 32 };

static void reply(const void *data, size_t size) {
  if (write(STDOUT_FILENO, data, size) != (ssize_t)size)
    err(1, "write");
}

int main(int argc, char **argv) {
  int file = open(argv[argc - 1], O_RDWR);
  void *arena = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE,
                     MAP_SHARED, file, 0);
  if (arena == MAP_FAILED)
    err(1, "mmap");
  reply(&arena, sizeof arena);

  char library[4096], symbol[256], addresses[1024];
  while (scanf(" %4095[^\n] %255s %1023[^\n]", library, symbol, addresses) ==
         3) {
    void *handle = dlopen(library, RTLD_NOW);
    Kernel kernel = handle ? (Kernel)dlsym(handle, symbol) : NULL;
    if (!kernel)
      errx(1, "%s", dlerror());
    long a[MOST_ARGUMENTS];
    char *rest = addresses;
    for (int i = 0; i < MOST_ARGUMENTS; ++i)
      a[i] = strtol(rest, &rest, 10);
    if (*rest)
      errx(1, "more than %d arguments", MOST_ARGUMENTS);
    attn_status status = kernel(EIGHT_OF(a), EIGHT_OF(a + 8), EIGHT_OF(a + 16),
                                EIGHT_OF(a + 24));
    reply(&status, sizeof status);
  }
  return 0;
}
