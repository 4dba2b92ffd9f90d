// A host header, which does not compile without CANN.
#include "limits.h"
#include "register/tilingdata_base.h"

namespace optiling {
BEGIN_TILING_DATA_DEF(Scaling)
TILING_DATA_FIELD_DEF(float, factor);
TILING_DATA_FIELD_DEF(bool, enabled);
END_TILING_DATA_DEF;
REGISTER_TILING_DATA_CLASS(ScalingOp, Scaling)

BEGIN_TILING_DATA_DEF(ShiftTiling)
TILING_DATA_FIELD_DEF(uint8_t, base);
// TILING_DATA_FIELD_DEF(uint8_t, old);
TILING_DATA_FIELD_DEF_ARR(int64_t, kMaxTensors + 1, shifts);
TILING_DATA_FIELD_DEF_STRUCT(Scaling, scaling);
END_TILING_DATA_DEF;
REGISTER_TILING_DATA_CLASS(Shift, ShiftTiling)

ge::graphStatus Prepare(gert::TilingContext* context);
}  // namespace optiling
