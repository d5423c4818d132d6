#include "dialect/TokenLoop.h"

#include "dialect/Shapes.h"
#include "dialect/Tensors.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;

namespace attn {

/// It is static in those of `sizes` that are constants.
static Value createEmpty(Builder &b, ArrayRef<Expr> sizes, Type element) {
  return tensor::EmptyOp::create(b, getAsOpFoldResult(unwrap(sizes)), element);
}

static Value fill(Builder &b, ArrayRef<Expr> sizes, Expr number) {
  Value empty = createEmpty(b, sizes, number.type());
  return linalg::FillOp::create(b, number.value(), empty).getResult(0);
}

Value findOwners(Builder &b, Value sequences, Expr tokens) {
  return mapTensors(b, Indexed(sequences, 1),
                    whole(fill(b, tokens, indexConstant(b, -1))),
                    [&](Elements x) {
                      Expr begin = x[0].toIndex();
                      return x[1] + (begin <= loopIndex(b, 0)).toIndex();
                    });
}

static Exprs join(ArrayRef<Expr> first, ArrayRef<Expr> second) {
  return llvm::to_vector<4>(llvm::concat<const Expr>(first, second));
}

namespace {

/// All the states take each step together. Those of other sequences than the
/// token's keep what they had.
class TokenLoop {
public:
  TokenLoop(Builder &b, const RecurrenceOperands &operands,
            const TokenRule &rule);

  RecurrenceOperands run();

private:
  using Point = ArrayRef<Expr>;

  Value tabulate(ArrayRef<Expr> sizes, function_ref<Expr(Point)> element);
  Expr read(Value tensor, Point batch, Point inner, Point sizes);
  Expr read(Value tensor, Point batch, Point inner) {
    return read(tensor, batch, inner, stateBatch);
  }
  Value change(Value states, function_ref<Expr(Expr old, Point at)> element);
  Value multiply(Value tokens, Expr heads, Value states);
  Exprs ownState(Point batch);
  Value insert(Value part, Value all, Expr position);
  void step(RecurrenceOperands &carried);

  Builder &b;
  const RecurrenceOperands &in;
  const TokenRule &rule;
  Expr zero, one, tokens, keyWidth, valueWidth, token;
  /// The heads of Q that share a state.
  Expr group;
  Exprs stateBatch, outputBatch;
  Value owners;
};

} // namespace

TokenLoop::TokenLoop(Builder &b, const RecurrenceOperands &operands,
                     const TokenRule &rule)
    : b(b), in(operands), rule(rule), zero(indexConstant(b, 0)),
      one(indexConstant(b, 1)), tokens(sizeOf(b, {in.value, kRows})),
      keyWidth(sizeOf(b, {in.key, kColumns})),
      valueWidth(sizeOf(b, {in.value, kColumns})), group(one),
      stateBatch(rule.batch), outputBatch(rule.batch) {
  if (rule.grouped) {
    outputBatch.back() = sizeOf(b, {in.query, kHeads});
    group = outputBatch.back() / max(stateBatch.back(), 1);
  }
  if (in.sequences) {
    stateBatch[0] = sizeOf(b, {in.sequences, 0}) - 1;
    owners = findOwners(b, in.sequences, tokens);
  }
}

Value TokenLoop::tabulate(ArrayRef<Expr> sizes,
                          function_ref<Expr(Point)> element) {
  Value empty = createEmpty(b, sizes, rule.type);
  return mapTensors(b, {}, whole(empty),
                    [&](Elements) { return element(getPoint(b, empty)); });
}

/// The element that serves a point of a batch of `sizes`.
Expr TokenLoop::read(Value tensor, Point batch, Point inner, Point sizes) {
  Exprs point = join(batch, inner), own;
  int64_t missing = std::ssize(point) - rankOf(tensor);
  for (int64_t i : llvm::seq(rankOf(tensor))) {
    Expr index = shapeOf(tensor)[i] == 1 ? zero : point[missing + i];
    if (missing + i < std::ssize(batch))
      index =
          index / max(sizes[missing + i] / max(sizeOf(b, {tensor, i}), 1), 1);
    own.push_back(index);
  }
  return extract(b, tensor, own).to(rule.type);
}

/// Rewrites the states of the token's sequence.
Value TokenLoop::change(Value states, function_ref<Expr(Expr, Point)> element) {
  return mapTensors(b, {}, whole(states), [&](Elements x) {
    Exprs point = getPoint(b, states);
    Expr changed = element(x[0], point);
    if (!owners)
      return changed;
    return select(equal(point[0], extract(b, owners, token)), changed, x[0]);
  });
}

/// The token's row of Q or K, in each of `heads` heads, times each state:
/// [batch…, heads, dv].
Value TokenLoop::multiply(Value operand, Expr heads, Value states) {
  Value rows = tabulate(join(stateBatch, {heads, keyWidth}), [&](Point at) {
    Exprs batch(batchOf(at)), sizes = stateBatch;
    if (rule.grouped) {
      batch.back() = batch.back() * heads + atRows(at);
      sizes.back() = sizes.back() * heads;
    }
    return read(operand, batch, {token, atColumns(at)}, sizes);
  });
  Indexed lhs = whole(rows), rhs = whole(states);
  atColumns(lhs.loops) = atRows(rhs.loops) = rankOf(states);
  Value sums =
      fill(b, join(stateBatch, {heads, valueWidth}), constant(b, rule.type, 0));
  return mapTensors(b, {lhs, rhs}, whole(sums),
                    [](Elements x) { return x[2] + x[0] * x[1]; });
}

/// The coordinates of the state that the token meets at a point of the batch.
Exprs TokenLoop::ownState(Point batch) {
  Exprs own(batch);
  if (owners)
    own[0] = extract(b, owners, token);
  return own;
}

/// `part` is 1 long in the dimension after the batch.
Value TokenLoop::insert(Value part, Value all, Expr position) {
  SmallVector<OpFoldResult> offsets(rankOf(all), b.getIndexAttr(0));
  SmallVector<OpFoldResult> strides(rankOf(all), b.getIndexAttr(1));
  offsets[rule.batch.size()] = position.value();
  return tensor::InsertSliceOp::create(
      b, part, all, offsets, tensor::getMixedSizes(b, b.getLoc(), part),
      strides);
}

void TokenLoop::step(RecurrenceOperands &carried) {
  Value &states = carried.finalState;
  if (in.gate)
    states = change(states, [&](Expr old, Point at) {
      Expr channel = rule.gatesValues ? atColumns(at) : atRows(at);
      return old * exp(read(in.gate, batchOf(at), {token, channel}));
    });
  Value known = rule.delta ? multiply(in.key, one, states) : Value();
  auto residual = [&](Point batch, Expr column) {
    Expr value = read(in.value, batch, {token, column});
    return known ? value - read(known, batch, {zero, column}) : value;
  };
  states = change(states, [&](Expr old, Point at) {
    Expr update = residual(batchOf(at), atColumns(at));
    if (in.beta)
      update = update * read(in.beta, batchOf(at), token);
    return old + read(in.key, batchOf(at), {token, atRows(at)}) * update;
  });

  Value sums = multiply(in.query, group, states);
  Value outputs = tabulate(join(outputBatch, {one, valueWidth}), [&](Point at) {
    Exprs batch = ownState(batchOf(at));
    Expr head = zero;
    if (rule.grouped) {
      head = batch.back() % max(group, 1);
      batch.back() = batch.back() / max(group, 1);
    }
    return read(sums, batch, {head, atColumns(at)}) * rule.scale;
  });
  carried.output = insert(outputs, carried.output, token);

  if (rule.wantsResiduals) {
    Value rows = tabulate(join(rule.batch, {one, valueWidth}), [&](Point at) {
      return residual(ownState(batchOf(at)), atColumns(at));
    });
    carried.residuals = insert(rows, carried.residuals, token);
  }
  if (rule.every != 0) {
    // The last token of a block overwrites what the others stored.
    Value own =
        tabulate(join(rule.batch, {one, keyWidth, valueWidth}), [&](Point at) {
          return read(states, ownState(at.drop_back(3)), at.take_back(2));
        });
    carried.checkpoints = insert(own, carried.checkpoints, token / rule.every);
  }
}

RecurrenceOperands TokenLoop::run() {
  RecurrenceOperands carried;
  SmallVector<Value *> slots = {&carried.finalState};
  carried.finalState =
      tabulate(join(stateBatch, {keyWidth, valueWidth}), [&](Point at) {
        return in.state ? extract(b, in.state, at).to(rule.type)
                        : constant(b, rule.type, 0);
      });
  auto carry = [&](Value &slot, Point batch, Point inner) {
    slot = createEmpty(b, join(batch, inner), rule.type);
    slots.push_back(&slot);
  };
  carry(carried.output, outputBatch, {tokens, valueWidth});
  if (rule.wantsResiduals)
    carry(carried.residuals, rule.batch, {tokens, valueWidth});
  if (rule.every != 0)
    carry(carried.checkpoints, rule.batch,
          {tokens / rule.every + 1, keyWidth, valueWidth});

  auto values = [&] {
    return llvm::to_vector(llvm::make_pointee_range(slots));
  };
  auto rebind = [&](ValueRange next) {
    llvm::copy(next, llvm::make_pointee_range(slots).begin());
  };
  auto loop = scf::ForOp::create(
      b, zero.value(), tokens.value(), one.value(), values(),
      [&](OpBuilder &, Location, Value position, ValueRange arguments) {
        token = {b, position};
        rebind(arguments);
        step(carried);
        scf::YieldOp::create(b, values());
      });
  rebind(loop.getResults());

  if (rule.every != 0) {
    Exprs sizes = join(rule.batch, {tokens / rule.every, keyWidth, valueWidth});
    SmallVector<OpFoldResult> offsets(sizes.size(), b.getIndexAttr(0));
    SmallVector<OpFoldResult> strides(sizes.size(), b.getIndexAttr(1));
    carried.checkpoints = tensor::ExtractSliceOp::create(
        b, carried.checkpoints, offsets, getAsOpFoldResult(unwrap(sizes)),
        strides);
  }
  return carried;
}

RecurrenceOperands runTokenLoop(Builder &b, const RecurrenceOperands &operands,
                                const TokenRule &rule) {
  return TokenLoop(b, operands, rule).run();
}

} // namespace attn
