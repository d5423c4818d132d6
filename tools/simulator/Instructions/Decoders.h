//===- Decoders.h - From statements to actions ----------------------------===//

#ifndef SIMULATOR_INSTRUCTIONS_DECODERS_H
#define SIMULATOR_INSTRUCTIONS_DECODERS_H

#include "PTX/Statement.h"

namespace sim {

/// Does all the work that does not depend on values, once. Refuses a statement
/// that is not understood in every part.
Action decode(Statement &statement);

// Each family returns an empty action for an opcode that is not its own.
Action decodeMove(Statement &statement);
Action decodeConversion(Statement &statement);
Action decodeMemory(Statement &statement);
Action decodeCopy(Statement &statement);
Action decodeCollective(Statement &statement);
Action decodeSynchronization(Statement &statement);
Action decodeMatrix(Statement &statement);
Action decodeWgmma(Statement &statement);
Action decodeFloat(Statement &statement);
Action decodeInteger(Statement &statement);

/// `cp.async.bulk.tensor`, with those modifiers taken.
Action decodeTensorCopy(Statement &statement);

} // namespace sim

#endif // SIMULATOR_INSTRUCTIONS_DECODERS_H
