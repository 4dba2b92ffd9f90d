#define PAIRS 1
constexpr uint16_t kMaxTensors = 2 * PAIRS;
