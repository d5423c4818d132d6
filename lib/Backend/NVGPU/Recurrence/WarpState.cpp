#include "lib/Backend/NVGPU/Recurrence/WarpState.h"

#include "lib/Backend/NVGPU/Instructions.h"

using namespace mlir;

namespace attn::nvgpu {

/// The greatest origin of a lane, along the columns of a fragment.
constexpr int lastOrigin = 6;

WarpState::WarpState(const ChunkMemory &memory, Expr thread)
    : memory(memory), b(thread.builder()), lane(thread % warpSize),
      firstColumn(thread / warpSize * memory.columnsOfWarp),
      origin(FragmentLayout::originOf(lane)),
      state(b, memory.columnsOfWarp,
            padded(static_cast<int>(memory.kind.keyWidth))) {}

Expr WarpState::hasColumns() const {
  if ((memory.warps - 1) * memory.columnsOfWarp < memory.kind.valueWidth)
    return constant(b, b.getI1Type(), 1);
  return firstColumn < memory.kind.valueWidth;
}

Expr WarpState::tokenOf(int column) const {
  return origin.column + FragmentLayout::columnOffset(column);
}

Expr WarpState::columnOf(int row) const {
  return firstColumn + origin.row + FragmentLayout::rowOffset(row);
}

void WarpState::forEachElement(const Strided &matrices, ArrayRef<Expr> which,
                               function_ref<void(Expr &, Expr)> body) {
  int64_t keyWidth = memory.kind.keyWidth;
  Expr firstChannel = unhoistable(origin.column);
  for (int row = 0; row < state.layout.rows; ++row)
    ifThen(columnOf(row) < memory.kind.valueWidth, state, [&] {
      for (int column = 0; column < state.layout.columns; ++column) {
        int offset = FragmentLayout::columnOffset(column);
        Expr exists = offset + lastOrigin < keyWidth
                          ? constant(b, b.getI1Type(), 1)
                          : firstChannel < keyWidth - offset;
        Expr &element = state.at(row, column);
        ifThen(exists, element, [&] {
          Exprs at(which);
          at.append({firstChannel + offset, columnOf(row)});
          body(element, elementPointer(matrices, at));
        });
      }
    });
}

void WarpState::load(const Strided &matrix) {
  forEachElement(matrix, {}, [](Expr &element, Expr pointer) {
    element = nvgpu::load(pointer, element.type());
  });
}

void WarpState::store(const Strided &matrices, ArrayRef<Expr> which) {
  Exprs kept = state.registers;
  forEachElement(matrices, which, [](Expr &element, Expr pointer) {
    nvgpu::store(pointer, element);
  });
  llvm::copy(kept, state.registers.begin());
}

Fragment WarpState::createValues() const {
  return {b, memory.columnsOfWarp, chunkTokens};
}

void WarpState::forEachValue(
    Fragment &values, function_ref<void(Expr &, Expr, Expr)> body) const {
  for (int column = 0; column < values.layout.columns; ++column)
    for (int row = 0; row < values.layout.rows; ++row)
      body(values.at(row, column), tokenOf(column), columnOf(row));
}

std::optional<Exprs> WarpState::decaysAt(const Floats &decays,
                                         int token) const {
  if (memory.gatesKeys() || memory.kind.gating == Gating::None)
    return std::nullopt;
  if (memory.kind.gating != Gating::ValueChannel)
    return Exprs(state.layout.rows, decays.at(lane.like(token), 0));
  Exprs own;
  for (int row = 0; row < state.layout.rows; ++row)
    own.push_back(decays.at(lane.like(token), columnOf(row)));
  return own;
}

Fragment WarpState::read(const Factor &factor) {
  Fragment sums = createValues();
  memory.productsFor(factor, lane)
      .addTransposedProduct(sums, state, memory.tileAt(b, factor.tile));
  return sums;
}

/// A token's elements, from the lane that holds them.
Exprs WarpState::broadcast(Fragment &matrix, int token) const {
  Expr holder = lane / 4 * 4 + token % 8 / 2;
  Exprs elements;
  for (int row = 0; row < matrix.layout.rows; ++row)
    elements.push_back(
        readLane(matrix.at(row, token / 8 * 2 + token % 2), holder));
  return elements;
}

/// Rewrites the elements of the tokens from `first` on.
static void mapFrom(Fragment &matrix, Expr origin, int first,
                    function_ref<Expr(Expr, int row, int column)> function) {
  matrix.map([&](Expr element, int row, int column) {
    int offset = FragmentLayout::columnOffset(column);
    if (offset + lastOrigin < first)
      return element;
    Expr changed = function(element, row, column);
    return offset >= first ? changed
                           : select(origin >= first - offset, changed, element);
  });
}

void WarpState::decayFrom(Fragment &sums, int token) const {
  if (std::optional<Exprs> decays = decaysAt(memory.decays, token))
    mapFrom(sums, origin.column, token,
            [&](Expr sum, int row, int) { return sum * (*decays)[row]; });
}

void WarpState::addFrom(Fragment &sums, int first, const Factor &factor,
                        int token, ArrayRef<Expr> update) const {
  Exprs dots(sums.layout.columns, f32Constant(b, 0));
  for (int column = first / 8 * 2; column < sums.layout.columns; column += 2)
    llvm::copy(factor.dots.run(lane.like(token), tokenOf(column), 2),
               &dots[column]);
  mapFrom(sums, origin.column, first, [&](Expr sum, int row, int column) {
    return fma(dots[column], update[row], sum);
  });
}

Fragment WarpState::findUpdates(Fragment &values) {
  SmallVector<Exprs> factors;
  for (int column = 0; column < values.layout.columns; ++column)
    factors.push_back(memory.factors.run(tokenOf(column), 0, 2));
  auto residualsOf = [&](Fragment known) {
    known.map([&](Expr x, int row, int column) {
      return fma(x, -factors[column][0], values.at(row, column));
    });
    return known;
  };
  auto updatesOf = [&](Fragment residuals) {
    residuals.map(
        [&](Expr r, int, int column) { return r * factors[column][1]; });
    return residuals;
  };

  if (memory.kind.delta) {
    Fragment known = read(memory.keys);
    for (int token = 0; token < chunkTokens; ++token) {
      decayFrom(known, token);
      if (token + 1 == chunkTokens)
        break;
      Fragment updates = updatesOf(residualsOf(known));
      addFrom(known, token + 1, memory.keys, token, broadcast(updates, token));
    }
    llvm::copy(residualsOf(known).registers, values.registers.begin());
  }
  return updatesOf(values);
}

void WarpState::writeOutputs(Fragment &updates) {
  Fragment sums = read(memory.queries);
  for (int token = 0; token < chunkTokens; ++token) {
    decayFrom(sums, token);
    addFrom(sums, token, memory.queries, token, broadcast(updates, token));
  }
  forEachValue(sums, [&](Expr &sum, Expr token, Expr column) {
    nvgpu::store(memory.output.pointerTo(token, column), sum);
  });
}

void WarpState::advance(Fragment updates) {
  for (int token = 1; token < chunkTokens; ++token)
    if (std::optional<Exprs> decays = decaysAt(memory.decays, token))
      updates.map([&](Expr update, int row, int column) {
        if (FragmentLayout::columnOffset(column) >= token)
          return update;
        Expr isEarlier = tokenOf(column) < token;
        return select(isEarlier, update * (*decays)[row], update);
      });

  if (std::optional<Exprs> totals = decaysAt(memory.totals, 0))
    state.scaleRows(Rows(*totals));
  if (memory.gatesKeys())
    for (int column = 0; column < state.layout.columns; column += 2) {
      Exprs totals = memory.totals.run(lane.like(0), tokenOf(column), 2);
      for (int row = 0; row < state.layout.rows; ++row)
        for (int i : {0, 1})
          state.at(row, column + i) = state.at(row, column + i) * totals[i];
    }
  memory.productsFor(memory.keys, lane)
      .addProduct(state, updates, memory.tileAt(b, memory.addedKeys));
}

} // namespace attn::nvgpu
