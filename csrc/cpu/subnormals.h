// Keeps subnormal numbers out of a kernel's arithmetic.
#pragma once

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace ascend_ops {

// While one lives, results below 2^-126 become 0 on this thread. Many x86 processors take over a
// hundred cycles for an instruction that makes or meets a subnormal. The whole mode is set, so that
// results do not depend on which thread had torch.set_flush_denormal called.
class FlushSubnormals {
#ifdef __x86_64__
 public:
  FlushSubnormals() { _mm_setcsr(_MM_MASK_MASK | _MM_ROUND_NEAREST | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(usual_); }
  FlushSubnormals(const FlushSubnormals&) = delete;
  FlushSubnormals& operator=(const FlushSubnormals&) = delete;

 private:
  const unsigned usual_ = _mm_getcsr();
#endif
};

}  // namespace ascend_ops
