// One token is bound by memory, so the state is read once and written once.
// Adjacent threads take adjacent columns of it, and teams of them take turns at
// its rows.

#include "dialect/MapTensors.h"
#include "lib/Backend/NVGPU/Instructions.h"
#include "lib/Backend/NVGPU/Layout.h"
#include "lib/Backend/NVGPU/Recurrence/Forms.h"
#include "lib/Backend/NVGPU/Recurrence/TokenRows.h"

using namespace mlir;

namespace attn::nvgpu {

static int teamSizeFor(const RecurrenceKind &kind) {
  return static_cast<int>(
      llvm::PowerOf2Ceil(padded(static_cast<int>(kind.valueWidth))));
}

int countOneTokenThreads(const RecurrenceKind &kind) {
  constexpr int rowsOfThread = 16;
  auto teams = static_cast<int>(
      llvm::PowerOf2Ceil(llvm::divideCeil(kind.keyWidth, rowsOfThread)));
  return std::clamp(teams * teamSizeFor(kind), 4 * warpSize, 512);
}

namespace {

class OneToken {
public:
  OneToken(Builder &b, ChunksOp op)
      : b(b), op(op), operands(b, op), keyWidth(widthOf(operands.key)),
        valueWidth(widthOf(operands.value)),
        teamSize(teamSizeFor(operands.kind)),
        teams(countOneTokenThreads(operands.kind) / teamSize),
        thread(threadIndex(b)), lane(thread % warpSize),
        column(min(thread % teamSize, valueWidth - 1)),
        always(constant(b, b.getI1Type(), 1)),
        state(llvm::divideCeil(keyWidth, teams), f32Constant(b, 0)) {}

  void emit();

private:
  /// Calls `body` for each of the thread's elements of the state.
  void
  forEachRow(function_ref<void(Expr &element, Expr row, Expr exists)> body);
  Expr decayAt(Expr row) const;
  /// Leaves each team's part of Sᵀx in shared memory.
  void readState(const Strided &matrix, Expr token);
  Expr sumOfTeams(Expr at) const;
  Expr findUpdate();
  void writeOutput(Expr head);

  Builder &b;
  ChunksOp op;
  ChunkOperands operands;
  int keyWidth, valueWidth, teamSize, teams;
  Expr thread, lane, column, always;
  Exprs state;
};

} // namespace

void OneToken::forEachRow(function_ref<void(Expr &, Expr, Expr)> body) {
  Expr team = unhoistable(thread) / teamSize;
  for (int first = 0; first < keyWidth; first += teams) {
    Expr &element = state[first / teams], row = team + first;
    if (first + teams <= keyWidth) {
      body(element, row, always);
    } else {
      Expr exists = row < keyWidth;
      body(element, min(row, keyWidth - 1), exists);
    }
  }
}

Expr OneToken::decayAt(Expr row) const {
  Gating gating = operands.kind.gating;
  if (gating == Gating::None)
    return f32Constant(b, 1);
  if (gating == Gating::Constant)
    return operands.power(indexConstant(b, 1));
  Expr channel = gating == Gating::KeyChannel     ? row
                 : gating == Gating::ValueChannel ? column
                                                  : column.like(0);
  return exp(loadStored(*operands.gate, {operands.begin, channel}).toF32());
}

void OneToken::readState(const Strided &matrix, Expr token) {
  Expr sum = f32Constant(b, 0);
  forEachRow([&](Expr &element, Expr row, Expr exists) {
    sum = select(exists,
                 fma(loadStored(matrix, {token, row}).toF32(), element, sum),
                 sum);
  });
  syncBlock(b);
  store(sharedPointer(thread * 4), sum);
  syncBlock(b);
}

Expr OneToken::sumOfTeams(Expr at) const {
  Expr sum = f32Constant(b, 0);
  for (int team = 0; team < teams; ++team)
    sum = sum + load(sharedPointer((at + team * teamSize) * 4), sum.type());
  return sum;
}

/// What multiplies the key as it is stored.
Expr OneToken::findUpdate() {
  Expr token = operands.begin;
  Expr factor =
      factorOfRow(FetchedRow(operands.key, token, always, lane).unpack(lane),
                  operands.keyScale, op.getKeyEpsilon());
  Expr residual = loadStored(operands.value, {token, column}).toF32();
  if (op.getDelta()) {
    readState(operands.key, token);
    residual = residual - factor * sumOfTeams(column);
  }
  if (operands.beta)
    factor = factor * loadStored(*operands.beta, token).toF32();
  return residual * factor;
}

void OneToken::writeOutput(Expr head) {
  ChunkOperands own = operands.forHead(head);
  Expr row = own.begin - own.offset;
  readState(own.query, row);
  ifThen(thread < warpSize, {}, [&] {
    Expr factor =
        factorOfRow(FetchedRow(own.query, row, always, lane).unpack(lane),
                    operands.queryScale, op.getQueryEpsilon());
    finishRow(own, own.begin, lane,
              [&](Expr at) { return sumOfTeams(at) * factor; });
  });
}

void OneToken::emit() {
  ifThen(operands.hasInitial, state, [&] {
    forEachRow([&](Expr &element, Expr row, Expr) {
      element = loadStored(operands.initial, {row, column});
    });
  });
  bool decaysRows = operands.kind.gating == Gating::KeyChannel;
  Expr decay = decayAt(column.like(0));
  forEachRow([&](Expr &element, Expr row, Expr) {
    element = element * (decaysRows ? decayAt(row) : decay);
  });
  Expr update = findUpdate();
  forEachRow([&](Expr &element, Expr row, Expr) {
    Expr key = loadStored(operands.key, {operands.begin, row}).toF32();
    element = fma(key, update, element);
  });

  // A thread past the last column has read that one, perhaps from `final`.
  syncBlock(b);
  ifThen(operands.hasFinal, {}, [&] {
    forEachRow([&](Expr &element, Expr row, Expr exists) {
      ifThen(exists & (thread % teamSize < valueWidth), {}, [&] {
        store(elementPointer(operands.final, {row, column}), element);
      });
    });
  });
  forLoop(b, 0, operands.heads, 1, {}, [&](Expr head) { writeOutput(head); });
}

void emitOneToken(Builder &b, ChunksOp op) { OneToken(b, op).emit(); }

} // namespace attn::nvgpu
