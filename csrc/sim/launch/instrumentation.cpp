// What the compiler calls from a kernel that is built with -fsanitize=thread and
// -fsanitize-coverage=trace-pc. The sanitizer's own runtime is not linked.
//
// So the model sees each access through a plain pointer, which on a core is a scalar access like
// GetValue and SetValue, and gets its turn in a loop that calls nothing.
#include <link.h>

#include <utility>

#include "sim/global_memory.h"
#include "sim/scheduler.h"

namespace ascend_ops::sim {
namespace {

// Whether the address is a constant's or a variable's in any loaded library.
bool IsStatic(uintptr_t address) {
  const auto holds = [](dl_phdr_info* library, size_t, void* wanted) -> int {
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      const auto& segment = library->dlpi_phdr[i];
      const uintptr_t start = segment.p_type == PT_TLS
                                  ? reinterpret_cast<uintptr_t>(library->dlpi_tls_data)
                                  : library->dlpi_addr + segment.p_vaddr;
      const bool mapped = segment.p_type == PT_LOAD || (segment.p_type == PT_TLS && start);
      if (mapped && reinterpret_cast<uintptr_t>(wanted) - start < segment.p_memsz) return true;
    }
    return false;
  };
  thread_local uintptr_t known[64];  // Libraries stay loaded, so an answer stays true.
  uintptr_t& slot = known[address / 8 % std::size(known)];
  if (address && slot == address) return true;
  if (!dl_iterate_phdr(holds, reinterpret_cast<void*>(address))) return false;
  slot = address;
  return true;
}

// In pieces of up to 8 bytes, as the scalar unit would.
void AccessPieces(const Call& call, uintptr_t address, size_t bytes, bool write) {
  constexpr Type kBySize[] = {Type::kUint8, Type::kUint16, Type::kUint32, Type::kUint64};
  const auto access = [&](const auto& element) {
    if (write) return WriteScalar(call, element, 0);  // The kernel's own store follows.
    ReadScalar(call, element);
  };
  const Core& core = RunningCore();
  const uintptr_t first = address;
  const std::optional<int64_t> offset = core.OffsetInUb(first);
  for (const uintptr_t end = address + bytes; address != end;) {
    const int log_size = __builtin_ctzll(address | (end - address) | 8);
    if (offset) {
      access(core.allocator.TensorAt(Memory::kUb, kBySize[log_size], *offset + address - first));
    } else {
      access(Global{kBySize[log_size], false, address, 0});
    }
    address += 1 << log_size;
  }
}

void Access(const void* pointer, size_t bytes, bool write, void* return_address) {
  Scheduler* scheduler = Scheduler::Current();
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (!scheduler || scheduler->IsPrivate(address)) return;
  const Core& core = RunningCore();
  if (!core.chip.global.RegionAt(address) && !core.OffsetInUb(address) && IsStatic(address)) return;
  scheduler->Stack().Push(reinterpret_cast<uintptr_t>(return_address));
  const Site site = scheduler->chains.Intern(scheduler->Stack(), {});
  scheduler->Stack().Pop();
  Violation violation;
  try {
    return AccessPieces({write ? kPointerStore : kPointerLoad, site}, address, bytes, write);
  } catch (const Violation& caught) {
    violation = caught;
  }
  scheduler->Abandon(std::move(violation));  // The compiler assumes that these calls never throw.
}

}  // namespace
}  // namespace ascend_ops::sim

#define ACCESS(pointer, bytes, write) \
  ascend_ops::sim::Access(pointer, bytes, write, __builtin_return_address(0))

#define ACCESSES(bytes)                                                     \
  void __tsan_read##bytes(void* at) { ACCESS(at, bytes, false); }           \
  void __tsan_write##bytes(void* at) { ACCESS(at, bytes, true); }           \
  void __tsan_unaligned_read##bytes(void* at) { ACCESS(at, bytes, false); } \
  void __tsan_unaligned_write##bytes(void* at) { ACCESS(at, bytes, true); }

// The compiler leaves atomic operations to the runtime. A program's host code may have some.
#define UPDATE(bits, name, builtin)                                                            \
  uint##bits##_t __tsan_atomic##bits##_##name(uint##bits##_t* at, uint##bits##_t value, int) { \
    return builtin(at, value, __ATOMIC_SEQ_CST);                                               \
  }
#define ATOMICS(bits, T)                                                                      \
  T __tsan_atomic##bits##_load(T* at, int) { return __atomic_load_n(at, __ATOMIC_SEQ_CST); }  \
  void __tsan_atomic##bits##_store(T* at, T value, int) {                                     \
    __atomic_store_n(at, value, __ATOMIC_SEQ_CST);                                            \
  }                                                                                           \
  bool __tsan_atomic##bits##_compare_exchange_strong(T* at, T* expected, T value, int, int) { \
    return __atomic_compare_exchange_n(at, expected, value, false, __ATOMIC_SEQ_CST,          \
                                       __ATOMIC_SEQ_CST);                                     \
  }                                                                                           \
  bool __tsan_atomic##bits##_compare_exchange_weak(T* at, T* expected, T value, int, int) {   \
    return __tsan_atomic##bits##_compare_exchange_strong(at, expected, value, 0, 0);          \
  }                                                                                           \
  T __tsan_atomic##bits##_compare_exchange_val(T* at, T expected, T value, int, int) {        \
    return __sync_val_compare_and_swap(at, expected, value);                                  \
  }                                                                                           \
  UPDATE(bits, exchange, __atomic_exchange_n)                                                 \
  UPDATE(bits, fetch_add, __atomic_fetch_add)                                                 \
  UPDATE(bits, fetch_sub, __atomic_fetch_sub)                                                 \
  UPDATE(bits, fetch_and, __atomic_fetch_and)                                                 \
  UPDATE(bits, fetch_or, __atomic_fetch_or)                                                   \
  UPDATE(bits, fetch_xor, __atomic_fetch_xor)

extern "C" {

void __sanitizer_cov_trace_pc() {
  if (auto* scheduler = ascend_ops::sim::Scheduler::Current()) scheduler->Spend(1);
}

ACCESSES(1)
ACCESSES(2)
ACCESSES(4)
ACCESSES(8)
ACCESSES(16)
void __tsan_read_range(void* at, size_t bytes) { ACCESS(at, bytes, false); }
void __tsan_write_range(void* at, size_t bytes) { ACCESS(at, bytes, true); }

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  ACCESS(from, bytes, false);
  ACCESS(to, bytes, true);
  return std::memmove(to, from, bytes);
}
void* __tsan_memcpy(void* to, const void* from, size_t bytes)
    __attribute__((alias("__tsan_memmove")));
void* __tsan_memset(void* to, int value, size_t bytes) {
  ACCESS(to, bytes, true);
  return std::memset(to, value, bytes);
}
// Some compilers leave copies of structs to the C library. The linker sends those calls here.
void* __wrap_memcpy(void*, const void*, size_t) __attribute__((alias("__tsan_memmove")));
void* __wrap_memmove(void*, const void*, size_t) __attribute__((alias("__tsan_memmove")));
void* __wrap_memset(void*, int, size_t) __attribute__((alias("__tsan_memset")));

ATOMICS(8, uint8_t)
ATOMICS(16, uint16_t)
ATOMICS(32, uint32_t)
ATOMICS(64, uint64_t)
void __tsan_atomic_thread_fence(int) { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
void __tsan_atomic_signal_fence(int) {}

void __tsan_init() {}
void __tsan_func_entry(void* return_address) {
  if (auto* scheduler = ascend_ops::sim::Scheduler::Current()) {
    scheduler->Stack().Push(reinterpret_cast<uintptr_t>(return_address));
  }
}
void __tsan_func_exit() {
  if (auto* scheduler = ascend_ops::sim::Scheduler::Current()) scheduler->Stack().Pop();
}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}

}  // extern "C"
