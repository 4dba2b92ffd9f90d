#ifndef PAIRS
#define PAIRS 1
#endif
constexpr uint16_t kMaxTensors = 2 * PAIRS;
