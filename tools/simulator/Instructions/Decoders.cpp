//===- Decoders.cpp - From statements to actions --------------------------===//

#include "Instructions/Decoders.h"

using namespace sim;

Action sim::decode(Statement &statement) {
  for (auto family : {decodeMove, decodeConversion, decodeMemory, decodeCopy,
                      decodeCollective, decodeSynchronization, decodeMatrix,
                      decodeWgmma, decodeFloat, decodeInteger})
    if (Action action = family(statement)) {
      statement.finish();
      return action;
    }
  statement.refuse();
}
