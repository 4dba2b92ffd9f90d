#pragma once

#include "kernel_operator.h"

namespace matmul = AscendC;
