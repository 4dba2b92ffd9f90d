#include <utility>

#include "sim/acl/state.h"

namespace ascend_ops::acl {
namespace {
thread_local aclError last_error = ACL_SUCCESS;
thread_local std::string last_message;
}  // namespace

void SetError(aclError error, std::string message) {
  last_error = error;
  last_message = std::move(message);
}

aclError Guarded(const char* function, const std::function<void()>& body) {
  const std::lock_guard lock(state.mutex);
  try {
    body();
    return ACL_SUCCESS;
  } catch (const Refusal& refusal) {
    SetError(refusal.error, function + (": " + refusal.reason));
    // A fault was listed when it happened, and running out of memory is no mistake.
    if (refusal.error != ACL_ERROR_RT_AICORE_EXCEPTION &&
        refusal.error != ACL_ERROR_RT_MEMORY_ALLOCATION) {
      state.faults.push_back(last_message);
    }
    return refusal.error;
  }
}

void Require(bool condition, const std::string& reason, aclError error) {
  if (!condition) throw Refusal{error, reason};
}

void Fault(int card, std::string message) {
  if (state.cards[card].fault.empty()) state.cards[card].fault = message;
  state.faults.push_back(std::move(message));
}

void ReportFault(int card) {
  const std::string fault = std::exchange(state.cards[card].fault, "");
  Require(fault.empty(), fault, ACL_ERROR_RT_AICORE_EXCEPTION);
}

}  // namespace ascend_ops::acl

using namespace ascend_ops::acl;

aclError aclrtGetLastError(aclrtLastErrLevel) { return std::exchange(last_error, ACL_SUCCESS); }

aclError aclrtPeekAtLastError(aclrtLastErrLevel) { return last_error; }

const char* aclGetRecentErrMsg() { return last_message.c_str(); }
