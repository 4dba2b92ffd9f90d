// How an entry point reports failure. error.cpp is compiled into each library.
#pragma once

#include <stdint.h>

namespace ascend_ops {

// Keeps the message for ascend_ops_last_error and returns kFailed.
int64_t Fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace ascend_ops
