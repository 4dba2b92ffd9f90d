// DumpTensor for addresses from GetPhyAddr.
#pragma once

#include "kernel_operator.h"

#define ASCEND_SIM_DUMP(name, memory)                                                         \
  template <typename T>                                                                       \
  void name(const T* address, int64_t label, int64_t count,                                   \
            ascend_ops::sim::Site site = ascend_ops::sim::Here()) {                           \
    namespace sim = ascend_ops::sim;                                                          \
    sim::DumpAt({#name, site}, sim::Memory::memory, sim::TypeOf<T>(), address, label, count); \
  }

ASCEND_SIM_DUMP(asc_dump_gm, kNone)
ASCEND_SIM_DUMP(asc_dump_ubuf, kUb)
ASCEND_SIM_DUMP(asc_dump_l1buf, kL1)
ASCEND_SIM_DUMP(asc_dump_cbuf, kL0c)

#undef ASCEND_SIM_DUMP
