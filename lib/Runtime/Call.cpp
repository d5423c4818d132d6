// The start of a call, and its status.
#include "lib/Runtime/Call.h"
#include "lib/Runtime/System.h"

using namespace attn::runtime;

static void recordFailure(Call &call, attn_code code, const char *format,
                          va_list values) {
  // Several tasks may fail at once.
  int32_t ok = ATTN_OK;
  if (!__atomic_compare_exchange_n(&call.status->code, &ok, code, false,
                                   __ATOMIC_RELAXED, __ATOMIC_RELAXED))
    return;
  vsnprintf(call.status->message, sizeof(call.status->message), format, values);
}

void attn::runtime::fail(Call &call, attn_code code, const char *format, ...) {
  va_list values;
  va_start(values, format);
  recordFailure(call, code, format, values);
  va_end(values);
}

extern "C" void attn_rt_begin(Call &call, attn_status *status,
                              const attn_context *context) {
  status->code = ATTN_OK;
  status->message[0] = '\0';
  call = {.status = status, .context = context ? *context : attn_context{}};
  if (call.context.threads < 0)
    fail(call, ATTN_INVALID_ARGUMENT, "the context asks for %d threads",
         call.context.threads);
  if (!call.context.allocate != !call.context.release)
    fail(call, ATTN_INVALID_ARGUMENT,
         "the context must set both allocate and release, or neither");
}

extern "C" int32_t attn_rt_ok(Call &call) { return !call.failed(); }

/// Rejects the call's arguments.
extern "C" [[gnu::cold]] void attn_rt_reject(Call &call, const char *format,
                                             ...) {
  va_list values;
  va_start(values, format);
  recordFailure(call, ATTN_INVALID_ARGUMENT, format, values);
  va_end(values);
}
