// Keeps version 0.1's path to this helper working.
#pragma once

#include "torch_ascend_ops/detail/strided.h"
