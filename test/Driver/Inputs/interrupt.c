/* Preloaded, this interrupts the process just before each rename of a file
   whose new name matches INTERRUPTED_AT. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <fnmatch.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

int rename(const char *from, const char *to) {
  if (fnmatch(getenv("INTERRUPTED_AT"), to, 0) == 0)
    raise(SIGTERM);
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}
