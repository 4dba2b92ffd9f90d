// What torch_npu needs of libascendcl.so beyond the host model's stand-in, and the functions behind
// site/card_runtime.py.
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "sim/acl/runtime.h"

[[noreturn]] void Lacks(const char* function) {
  std::fprintf(stderr, "the virtual card lacks %s\n", function);
  std::abort();
}

extern "C" {

aclError aclGetDeviceCapability(uint32_t card, int which, int64_t* value) {
  constexpr aclrtDevAttr kAttributes[] = {ACL_DEV_ATTR_CUBE_CORE_NUM, ACL_DEV_ATTR_VECTOR_CORE_NUM,
                                          ACL_DEV_ATTR_L2_CACHE_SIZE};
  return aclrtGetDeviceInfo(card, kAttributes[which], value);
}

// The struct starts with the text.
aclError aclsysGetCANNVersion(int, char* version) {
  std::strcpy(version, CANN_VERSION);
  return ACL_SUCCESS;
}

aclError aclsysGetVersionStr(char*, char* version) { return aclsysGetCANNVersion(0, version); }

size_t aclGetCompileoptSize(int) { return sizeof("disable"); }

aclError aclGetCompileopt(int, char* value, size_t) {
  std::strcpy(value, "disable");
  return ACL_SUCCESS;
}

// Such as whether the vendor's kernels are to be deterministic. torch_npu reads back what it sets.
static int64_t system_options[8];

aclError aclrtSetSysParamOpt(int option, int64_t value) {
  system_options[option] = value;
  return ACL_SUCCESS;
}

aclError aclrtGetSysParamOpt(int option, int64_t* value) {
  *value = system_options[option];
  return ACL_SUCCESS;
}

aclError aclrtDestroyStreamForce(aclrtStream stream) { return aclrtDestroyStream(stream); }

// Settings of the vendor's own kernels, of its log and of its watchdog, none of which is here.
void aclAppLog() {}
aclError aclSetCompileopt() { return ACL_SUCCESS; }
aclError aclrtSetDeviceSatMode() { return ACL_SUCCESS; }
aclError aclrtSetStreamOverflowSwitch() { return ACL_SUCCESS; }
aclError aclrtSetStreamFailureMode() { return ACL_SUCCESS; }
aclError aclrtSetStreamAttribute() { return ACL_SUCCESS; }
aclError aclrtUseStreamResInCurrentThread() { return ACL_SUCCESS; }
aclError aclrtUnuseStreamResInCurrentThread() { return ACL_SUCCESS; }
aclError aclrtSetOpExecuteTimeOut() { return ACL_SUCCESS; }
aclError aclrtSetOpWaitTimeout() { return ACL_SUCCESS; }
aclError aclrtCtxSetSysParamOpt() { return ACL_SUCCESS; }
aclError aclmdlRICaptureThreadExchangeMode() { return ACL_SUCCESS; }

}  // extern "C"

namespace {

using RunOpApi = void(const std::string& name, std::function<int()> task, bool synchronise);

// Returns torch_npu's complaint, or null.
const char* Enqueue(RunOpApi* run_op_api, const char* name, std::function<int()> task) {
  thread_local std::string complaint;
  try {
    run_op_api(name, std::move(task), false);
    return nullptr;
  } catch (const std::exception& error) {
    return (complaint = error.what()).c_str();
  }
}

struct {
  std::mutex mutex;
  std::condition_variable released;
  bool held = false;
} gate;

}  // namespace

extern "C" {

// Has the stream call run(work), which writes any fault into a buffer of 4096 bytes.
const char* card_submit(RunOpApi* run_op_api, const char* name, aclrtStream stream,
                        void (*run)(int64_t, char*), int64_t work) {
  return Enqueue(run_op_api, name, [=, name = std::string(name)] {
    aclrtGetLastError(ACL_RT_THREAD_LEVEL);
    ascend_ops::acl::Launch(stream, name.c_str(), [=](const auto&) {
      char fault[4096] = "";
      run(work, fault);
      return std::string(fault);
    });
    return aclrtGetLastError(ACL_RT_THREAD_LEVEL);
  });
}

const char* card_fill_with_junk(RunOpApi* run_op_api, const char* name, aclrtStream stream,
                                void* start, size_t bytes) {
  return Enqueue(run_op_api, name,
                 [=] { return aclrtMemsetAsync(start, bytes, 0xff, bytes, stream); });
}

// Queues a task that keeps torch_npu's queue busy until card_release, or for `seconds`.
const char* card_hold(RunOpApi* run_op_api, const char* name, aclrtStream, double seconds) {
  gate.held = true;
  return Enqueue(run_op_api, name, [=] {
    std::unique_lock lock(gate.mutex);
    gate.released.wait_for(lock, std::chrono::duration<double>(seconds), [] { return !gate.held; });
    gate.held = false;
    return 0;
  });
}

// Returns whether the queue was still being held.
bool card_release() {
  const std::lock_guard lock(gate.mutex);
  const bool held = gate.held;
  gate.held = false;
  gate.released.notify_all();
  return held;
}

}  // extern "C"
