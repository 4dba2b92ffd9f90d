// What a whole program needs of its launches.
#pragma once

#include <string>

namespace ascend_ops::sim {

// If set, it hears of each violation as it happens, whether or not the program ever asks.
extern void (*on_violation)(const std::string& message);

}  // namespace ascend_ops::sim
