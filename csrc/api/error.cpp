#include "api/error.h"

#include <cstdarg>
#include <cstdio>

#include "api/entry.h"

namespace {
thread_local char message[4096];
}

int64_t ascend_ops::Fail(const char* format, ...) {
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof(message), format, values);
  va_end(values);
  return kFailed;
}

const char* ascend_ops_last_error(void) { return message; }
