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
  Exprs locateRows(const Strided &matrix, Exprs at, size_t axis) const;
  /// A token's elements for the thread's rows of the state.
  Exprs loadChannels(const Strided &matrix, Expr token) const;
  /// Only the last of those rows may lie past the end.
  Expr exists(size_t row) const;
  Exprs findDecays() const;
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

/// The addresses at which `axis` is each of the thread's rows. Each comes from
/// the one before, so that no row's number has to be kept in a register.
Exprs OneToken::locateRows(const Strided &matrix, Exprs at, size_t axis) const {
  at[axis] = min(unhoistable(thread) / teamSize, keyWidth - 1);
  Expr step = matrix.strides[axis].toI64() *
              (teams * matrix.elementType.getIntOrFloatBitWidth() / 8);
  Exprs pointers = {elementPointer(matrix, at)};
  for (size_t row = 1; row < state.size(); ++row)
    pointers.push_back(advance(pointers.back(), select(exists(row), step, 0)));
  return pointers;
}

Exprs OneToken::loadChannels(const Strided &matrix, Expr token) const {
  return llvm::map_to_vector<4>(
      locateRows(matrix, {token, Expr()}, 1),
      [&](Expr pointer) { return load(pointer, matrix.elementType).toF32(); });
}

Expr OneToken::exists(size_t row) const {
  int left = keyWidth - static_cast<int>(row) * teams;
  return left >= teams ? always : thread / teamSize < left;
}

Exprs OneToken::findDecays() const {
  Gating gating = operands.kind.gating;
  if (gating == Gating::KeyChannel)
    return llvm::map_to_vector<4>(loadChannels(*operands.gate, operands.begin),
                                  [](Expr log) { return exp(log); });
  Expr decay = f32Constant(b, 1);
  Expr channel = gating == Gating::ValueChannel ? column : column.like(0);
  if (gating == Gating::Constant)
    decay = operands.power(indexConstant(b, 1));
  else if (gating != Gating::None)
    decay = exp(loadStored(*operands.gate, {operands.begin, channel}).toF32());
  Exprs decays(state.size(), decay);
  return decays;
}

void OneToken::readState(const Strided &matrix, Expr token) {
  Expr sum = f32Constant(b, 0);
  Exprs factors = loadChannels(matrix, token);
  for (auto [row, factor, element] : llvm::enumerate(factors, state))
    sum = select(exists(row), fma(factor, element, sum), sum);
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
    Exprs pointers = locateRows(operands.initial, {Expr(), column}, 0);
    for (auto [element, pointer] : llvm::zip(state, pointers))
      element = load(pointer, operands.initial.elementType);
  });
  for (auto [element, decay] : llvm::zip(state, findDecays()))
    element = element * decay;
  Expr update = findUpdate();
  for (auto [element, key] :
       llvm::zip(state, loadChannels(operands.key, operands.begin)))
    element = fma(key, update, element);

  // A thread past the last column has read that one, perhaps from `final`.
  syncBlock(b);
  ifThen(operands.hasFinal, {}, [&] {
    Exprs pointers = locateRows(operands.final, {Expr(), column}, 0);
    for (size_t row : llvm::seq(state.size()))
      ifThen(exists(row) & (thread % teamSize < valueWidth), {},
             [&] { store(pointers[row], state[row]); });
  });
  forLoop(b, 0, operands.heads, 1, {}, [&](Expr head) { writeOutput(head); });
}

void emitOneToken(Builder &b, ChunksOp op) { OneToken(b, op).emit(); }

} // namespace attn::nvgpu
