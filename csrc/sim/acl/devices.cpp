// Two Atlas A2 cards, their contexts and their core limits.
#include "model/numbers.h"
#include "sim/acl/state.h"

namespace ascend_ops::acl {
namespace {

thread_local Context* current = nullptr;
thread_local int current_card = kHost;

void MakeCurrent(Context* context) {
  current = context;
  current_card = context ? context->card : kHost;
}

uint32_t& Limit(Cores& limits, aclrtDevResLimitType type) {
  Require(type == ACL_RT_DEV_RES_CUBE_CORE || type == ACL_RT_DEV_RES_VECTOR_CORE,
          "there is no such kind of core");
  return limits[type];
}

void SetLimit(Cores& limits, aclrtDevResLimitType type, uint32_t cores) {
  uint32_t& limit = Limit(limits, type);
  Require(cores >= 1 && cores <= kAllCores[type],
          "the limit must be from 1 to " + std::to_string(kAllCores[type]));
  limit = cores;
}

int64_t Attribute(aclrtDevAttr attribute) {
  switch (attribute) {
    case ACL_DEV_ATTR_AICORE_CORE_NUM:
    case ACL_DEV_ATTR_CUBE_CORE_NUM:
      return kAllCores[ACL_RT_DEV_RES_CUBE_CORE];
    case ACL_DEV_ATTR_VECTOR_CORE_NUM:
      return kAllCores[ACL_RT_DEV_RES_VECTOR_CORE];
    case ACL_DEV_ATTR_TOTAL_GLOBAL_MEM_SIZE:
      return kCardBytes;
    case ACL_DEV_ATTR_L2_CACHE_SIZE:
      return kL2Bytes;
  }
  throw Refusal{ACL_ERROR_INVALID_PARAM,
                "the host model lacks attribute " + std::to_string(attribute)};
}

}  // namespace

State::State() {
  for (int card = 0; card < kCards; ++card) {
    cards[card].context = {card};
    cards[card].default_stream = std::make_shared<Stream>(Stream{card});
    streams.Add(cards[card].default_stream);
  }
}

int CurrentCard() {
  Require(current, "this thread has no card; call aclrtSetDevice first", ACL_ERROR_RT_CONTEXT_NULL);
  return current_card;
}

Card& CardAt(int64_t index) {
  Require(index >= 0 && index < kCards, "there is no card " + std::to_string(index),
          ACL_ERROR_RT_INVALID_DEVICEID);
  return state.cards[index];
}

Cores LimitsOf(const Stream& stream) {
  Cores limits = state.cards[stream.card].limits;
  for (size_t type = 0; type < limits.size(); ++type) {
    if (stream.limits[type]) limits[type] = stream.limits[type];
  }
  return limits;
}

}  // namespace ascend_ops::acl

using namespace ascend_ops::acl;

aclError aclInit(const char*) { return ACL_SUCCESS; }
aclError aclFinalize() { return ACL_SUCCESS; }

float aclFloat16ToFloat(aclFloat16 value) { return ascend_ops::sim::HalfToFloat(value); }
aclFloat16 aclFloatToFloat16(float value) { return ascend_ops::sim::FloatToHalf(value); }

const char* aclrtGetSocName() { return "Ascend910B1"; }

aclError aclrtGetDeviceCount(uint32_t* count) {
  *count = kCards;
  return ACL_SUCCESS;
}

aclError aclrtGetDeviceInfo(uint32_t card, aclrtDevAttr attribute, int64_t* value) {
  return Guarded(__func__, [&] {
    CardAt(card);
    *value = Attribute(attribute);
  });
}

aclError aclrtSetDevice(int32_t card) {
  return Guarded(__func__, [&] { MakeCurrent(&CardAt(card).context); });
}

// Asking is how a program learns that it has no card yet, so that is not listed as a mistake.
aclError aclrtGetDevice(int32_t* card) {
  if (!current) return ACL_ERROR_RT_CONTEXT_NULL;
  *card = current_card;
  return ACL_SUCCESS;
}

aclError aclrtResetDevice(int32_t card) {
  return Guarded(__func__, [&] {
    CardAt(card);
    if (current_card == card) MakeCurrent(nullptr);
    WaitForCard(card);
  });
}

aclError aclrtCreateContext(aclrtContext* context, int32_t card) {
  return Guarded(__func__, [&] {
    *context = state.contexts.Add(std::make_shared<Context>(CardAt(card).context));
    MakeCurrent(static_cast<Context*>(*context));
  });
}

aclError aclrtDestroyContext(aclrtContext context) {
  return Guarded(__func__, [&] {
    state.contexts.Remove(context);
    if (current == context) MakeCurrent(&state.cards[current_card].context);
  });
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  return Guarded(__func__, [&] {
    for (Card& card : state.cards) {
      if (context == &card.context) return MakeCurrent(&card.context);
    }
    MakeCurrent(state.contexts[context].get());
  });
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  *context = current;
  return current ? ACL_SUCCESS : ACL_ERROR_RT_CONTEXT_NULL;
}

aclError aclrtGetDeviceResLimit(int32_t card, aclrtDevResLimitType type, uint32_t* cores) {
  return Guarded(__func__, [&] { *cores = Limit(CardAt(card).limits, type); });
}

aclError aclrtSetDeviceResLimit(int32_t card, aclrtDevResLimitType type, uint32_t cores) {
  return Guarded(__func__, [&] { SetLimit(CardAt(card).limits, type, cores); });
}

aclError aclrtResetDeviceResLimit(int32_t card) {
  return Guarded(__func__, [&] { CardAt(card).limits = kAllCores; });
}

aclError aclrtGetStreamResLimit(aclrtStream stream, aclrtDevResLimitType type, uint32_t* cores) {
  return Guarded(__func__, [&] {
    Cores limits = LimitsOf(*StreamAt(stream));
    *cores = Limit(limits, type);
  });
}

aclError aclrtSetStreamResLimit(aclrtStream stream, aclrtDevResLimitType type, uint32_t cores) {
  return Guarded(__func__, [&] { SetLimit(StreamAt(stream)->limits, type, cores); });
}

aclError aclrtResetStreamResLimit(aclrtStream stream) {
  return Guarded(__func__, [&] { StreamAt(stream)->limits = {}; });
}
