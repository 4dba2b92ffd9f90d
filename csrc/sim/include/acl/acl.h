// The two runtime calls through which a failed launch is reported, as on a card.
#pragma once

using aclError = int;
constexpr aclError ACL_SUCCESS = 0;
enum aclrtLastErrLevel { ACL_RT_THREAD_LEVEL = 0 };

// Returns this thread's error and clears it.
aclError aclrtGetLastError(aclrtLastErrLevel level);

// The text of this thread's latest error.
const char* aclGetRecentErrMsg();
