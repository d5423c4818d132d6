// RotaryEmbedding, of the standard domain and of ONNX Runtime.

#include "dialect/ProductOps.h"
#include "lib/Frontend/Onnx/Operators/Heads.h"

using namespace mlir;

namespace attn::import {

/// `cosines` and `sines` are `[batch, tokens, pairs]`.
static Tensor rotate(Emitter &emit, const Tensor &heads, Tensor cosines,
                     Tensor sines, bool isInterleaved) {
  requireSameType({heads, cosines, sines});
  Size pairs = emit.symbols.requireEqual(cosines.size(2), sines.size(2),
                                         "the widths of the two caches");
  Size width = heads.size(3), rotated = pairs * 2;
  emit.symbols.require(emit.symbols.valueOf(width - rotated) >= 0,
                       "it cannot rotate {} of {} channels", {rotated, width});
  for (Tensor *angles : {&cosines, &sines})
    *angles = emit.within(
        emit.reshape(*angles, {angles->size(0), 1, angles->size(1), pairs}),
        {heads.size(0), 1, heads.size(2), pairs});

  int64_t step = isInterleaved ? 2 : 1;
  Tensor real = emit.slice(heads, 3, {0, pairs, step});
  Tensor imaginary =
      emit.slice(heads, 3, {isInterleaved ? 1 : pairs, pairs, step});
  Type type = heads.element();
  Tensors halves;
  for (bool isReal : {true, false})
    halves.push_back(
        emit.map(type, {real, imaginary, cosines, sines}, [&](Elements x) {
          auto times = [&](size_t i, size_t j) {
            Expr left = x[i].to(widened(type));
            return left * x[j].to(widened(type));
          };
          Expr first = times(isReal ? 0 : 1, 2);
          return (isReal ? first - times(1, 3) : first + times(0, 3)).to(type);
        }));
  if (isInterleaved) {
    Shape shape = halves[0].shape;
    shape.push_back(1);
    for (Tensor &half : halves)
      half = emit.reshape(half, shape);
    shape.pop_back();
    shape.back() = rotated;
    halves = {emit.reshape(emit.concat(halves, 4), shape)};
  }
  halves.push_back(emit.slice(heads, 3, {rotated, width - rotated}));
  return emit.concat(halves, 3);
}

/// The table of attn.rotate, `[batch, tokens, 2, 2 · pairs]`.
static Tensor tabulate(Emitter &emit, const Tensor &cosines,
                       const Tensor &sines, const Tensor &positions,
                       int64_t pairs, bool isInterleaved) {
  Type type = widened(cosines.element());
  auto body = [&](Point point, Elements x) {
    Expr row = emit.locate(x[0], cosines.size(0), /*isNonNegative=*/true);
    Expr channel = point[3];
    Expr pair = isInterleaved ? channel / 2 : channel % pairs;
    Expr isFirst = isInterleaved ? equal(channel % 2, 0) : channel < pairs;
    Expr cosine = emit.gather(cosines, {row, pair}).to(type);
    Expr sine = emit.gather(sines, {row, pair}).to(type);
    sine = select(isFirst, -sine, sine);
    return select(equal(point[2], 0), cosine, sine);
  };
  return emit.compute(type,
                      {positions.size(0), positions.size(1), 2, 2 * pairs},
                      Operand{positions, {0, 1}}, {cosines, sines}, body);
}

/// As attn.rotate, which a product can apply to its sums.
static Tensor rotateByTable(Emitter &emit, const Tensor &input, Tensor table,
                            int64_t width, bool isInterleaved) {
  Shape shape = {input.size(0), input.size(-2), 2, table.size(3)};
  table = emit.within(table, shape);
  shape[0] = table.size(0);
  table = emit.expand(table, shape);
  if (input.rank() == 4) {
    shape.insert(shape.begin() + 1, 1);
    table = emit.reshape(table, shape);
  }
  Tensor rows = emit.refresh(input);
  return emit.withShape(RotateOp::create(emit.b, rows.value,
                                         emit.refresh(table).value,
                                         isInterleaved ? Pairing::Interleaved
                                                       : Pairing::HalfSplit,
                                         input.rank() == 4 ? 0 : width),
                        rows.shape);
}

Tensor rotateAt(Emitter &emit, const Tensor &input, const Size &count,
                const Tensor &cosines, const Tensor &sines,
                const Tensor &positions, bool isInterleaved) {
  if (cosines.rank() != 2 || sines.rank() != 2 || positions.rank() != 2)
    refuse("the caches and position_ids must have 2 dimensions");
  requireSameType({input, cosines, sines});
  Tensor heads = input.rank() == 4 ? input : splitHeads(emit, input, count);
  int64_t width = heads.size(3).asConstant().value_or(0);
  int64_t pairs = emit.symbols
                      .requireEqual(cosines.size(1), sines.size(1),
                                    "the widths of the two caches")
                      .asConstant()
                      .value_or(0);
  if (pairs > 0 && 2 * pairs <= width) {
    Tensors table = emit.share(
        isInterleaved ? "interleaved angles" : "angles",
        {cosines.value, sines.value, positions.value}, [&]() -> Tensors {
          return {tabulate(emit, emit.refresh(cosines), emit.refresh(sines),
                           positions, pairs, isInterleaved)};
        });
    return rotateByTable(emit, input, table[0], width, isInterleaved);
  }
  Tensor rows = gatherRows(emit, cosines, positions);
  heads = rotate(emit, heads, rows, gatherRows(emit, sines, positions),
                 isInterleaved);
  return input.rank() == 4 ? heads : joinHeads(emit, heads);
}

Tensor countFrom(Emitter &emit, const Tensor &firsts, const Size &tokens) {
  return emit.compute(emit.b.getI64Type(), {firsts.size(0), tokens},
                      Operand{firsts, {0}}, {}, [](Point point, Elements x) {
                        Expr first = x[0].toI64();
                        return first + point[1].toI64();
                      });
}

static Size countPairs(const Node &node, const Tensor &heads) {
  int64_t rotated = node.integer("rotary_embedding_dim", 0);
  if (rotated < 0 || rotated > kMaxSize)
    refuse("it cannot rotate {} channels", rotated);
  return node.emit.divide(rotated == 0 ? heads.size(3) : rotated, 2,
                          "the rotated width");
}

static Tensors rotaryEmbedding(const Node &node) {
  Emitter &emit = node.emit;
  const Tensor &input = node.floats(0), &cosines = node.floats(1, 2),
               &sines = node.floats(2, 2);
  Tensor heads = input.rank() == 4
                     ? input
                     : splitHeads(emit, input, countHeads(node, "num_heads"));
  emit.symbols.requireEqual(cosines.size(-1), countPairs(node, heads),
                            "a cache's width and half the rotated width");
  bool isInterleaved = node.integer("interleaved", 0) != 0;
  if (node.has(3)) {
    Tensor positions = node.indices(3);
    auto countFromStart = [&]() -> Tensors {
      return {emit.map(emit.b.getI64Type(), positions, [&](Elements x) {
        return emit.locate(x[0], cosines.size(0), false).toI64();
      })};
    };
    if (!positions.isNonNegative)
      positions = emit.share("positions", {positions.value, cosines.value},
                             countFromStart)[0];
    return {rotateAt(emit, input, heads.size(1), cosines, sines, positions,
                     isInterleaved)};
  }
  if (cosines.rank() != 3 || sines.rank() != 3)
    refuse("without position_ids, the caches must have 3 dimensions");
  heads = rotate(emit, heads, cosines, sines, isInterleaved);
  return {input.rank() == 4 ? heads : joinHeads(emit, heads)};
}

static Tensors runtimeRotaryEmbedding(const Node &node) {
  Emitter &emit = node.emit;
  node.requireDefault("is_packed_batching", 0);
  if (node.real("scale", 1) != 1)
    refuse("only a 'scale' of 1 is supported");
  const Tensor &input = node.floats(0, 3), &cosines = node.floats(2, 2);
  Tensor heads = input;
  if (input.rank() != 4) {
    // Without a rotated width, the caches say how wide a head is.
    Size count = node.integer("rotary_embedding_dim", 0)
                     ? countHeads(node, "num_heads")
                     : emit.divide(input.size(2), cosines.size(1) * 2,
                                   "the hidden size");
    heads = splitHeads(emit, input, count);
  }
  emit.symbols.requireEqual(cosines.size(1), countPairs(node, heads),
                            "a cache's width and half the rotated width");
  Tensor positions = node.indices(1);
  if (positions.rank() < 2)
    positions =
        countFrom(emit, emit.reshape(positions, Size(1)), heads.size(2));
  return {rotateAt(emit, input, heads.size(1), cosines, node.floats(3),
                   positions, node.integer("interleaved", 0) != 0)};
}

ArrayRef<Operator> getRotaryOperators() {
  static const Operator operators[] = {
      {"RotaryEmbedding", 4, rotaryEmbedding,
       "interleaved num_heads rotary_embedding_dim"},
      {"com.microsoft.RotaryEmbedding", 4, runtimeRotaryEmbedding,
       "interleaved is_packed_batching num_heads rotary_embedding_dim scale"},
  };
  return operators;
}

} // namespace attn::import
