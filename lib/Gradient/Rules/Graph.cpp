// The rules of the graph ops whose plain spelling would be slow to reverse, or
// would let a NaN out from behind a mask.

#include "dialect/AppendOp.h"
#include "dialect/CumulativeOps.h"
#include "dialect/ProductOps.h"
#include "dialect/Shapes.h"
#include "lib/Analysis/Reach.h"
#include "lib/Emit/WidenFloats.h"
#include "lib/Gradient/Rules/Rules.h"
#include "lib/Sizes/Views.h"

using namespace mlir;

namespace attn {

/// A map over the elements of `model`, whose result has `element`s.
static Value mapLike(Builder &b, Value model, Type element,
                     ArrayRef<Indexed> inputs,
                     function_ref<Expr(Elements)> body) {
  Value empty = createEmptyCotangent(b, model, element);
  return mapTensors(b, inputs, whole(empty), [&](Elements x) {
    Exprs wide;
    for (Expr operand : x.drop_back())
      wide.push_back(isa<FloatType>(operand.type())
                         ? operand.to(getWideType(element))
                         : operand);
    return body(wide).to(element);
  });
}

/// How `rank` dimensions become one more, if `axis` is cut in two.
static SmallVector<ReassociationIndices> groupsCutAt(int64_t axis,
                                                     int64_t rank) {
  SmallVector<ReassociationIndices> groups;
  for (int64_t i : llvm::seq(rank))
    groups.push_back({i + (i > axis)});
  groups[axis].push_back(axis + 1);
  return groups;
}

static Value cutAxis(Builder &b, Value tensor, int64_t axis, Expr parts) {
  Expr each = sizeOf(b, {tensor, axis}) / max(parts, 1);
  SmallVector<OpFoldResult> sizes =
      tensor::getMixedSizes(b, b.getLoc(), tensor);
  sizes[axis] = getAsOpFoldResult(each.value());
  sizes.insert(sizes.begin() + axis, getAsOpFoldResult(parts.value()));
  return expand(b, tensor, groupsCutAt(axis, rankOf(tensor)), sizes);
}

/// `weight` times `term`, which may be anything where there is no weight.
static Expr weigh(Expr weight, Expr term) {
  Expr product = weight * term;
  return select(equal(weight, 0), 0, product);
}

//===----------------------------------------------------------------------===//
// attn.matmul
//===----------------------------------------------------------------------===//

static bool hidesKeys(Operation *op) {
  auto pointwise = dyn_cast<Pointwise>(op);
  return isa<SoftmaxOp, LogSumExpOp>(op) ||
         (pointwise && pointwise.hidesElements());
}

/// Keeps the time to compile a long chain linear in its length.
static constexpr size_t kMostSteps = 64;

bool becomesScores(Value tensor) {
  return llvm::any_of(findBelow(tensor, isPointwise, kMostSteps), hidesKeys);
}

/// A key that is hidden meets only zeros, and must then add nothing. One that
/// is seen and is not finite has made the cotangent NaN.
static Value keepFinite(Builder &b, Value factor) {
  return mapTensors(b, whole(factor), whole(createEmptyLike(b, factor)),
                    [](Elements x) {
                      Expr wide = x[0].to(getWideType(x[0].type()));
                      return select(equal(wide - wide, 0), x[0], 0);
                    });
}

/// Products widen their factors themselves, and are faster for narrow ones.
static Value skipWidening(Value factor) {
  auto widening = factor.getDefiningOp<arith::ExtFOp>();
  return widening ? widening.getIn() : factor;
}

static Value transposeMatrices(Builder &b, Value matrices) {
  Loops order = loopsOf(matrices);
  std::swap(atRows(order), atColumns(order));
  return transpose(b, matrices, order);
}

/// One matrix with the rows of all, so that a product sums over the batch too.
static Value stackRows(Builder &b, Value matrices) {
  Loops all = loopsOf(matrices);
  return collapse(b, matrices,
                  {ReassociationIndices(ArrayRef(all).drop_back()),
                   ReassociationIndices{all.back()}});
}

/// Sums each group of heads of `terms`, which leaves as many as `model` has.
static Value sumGroups(Builder &b, Value terms, Value model) {
  int64_t axis = rankOf(terms) + kHeads;
  Value split = cutAxis(b, terms, axis, sizeOf(b, {model, kHeads}));
  Loops kept = loopsOf(split);
  kept.erase(kept.begin() + axis + 1);
  return mapTensors(b, whole(split),
                    fillAlong(b, split, kept, getElementTypeOrSelf(terms), 0),
                    [](Elements x) { return x[1] + x[0]; });
}

static LogicalResult matmul(MatmulOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value g = skipWidening(adjoints.of(op)), lhs = skipWidening(op.getLhs()),
        rhs = skipWidening(op.getRhs());
  if (becomesScores(op)) {
    lhs = keepFinite(b, lhs);
    rhs = keepFinite(b, rhs);
  } else if (llvm::any_of(findAbove(lhs, isPointwise, kMostSteps), hidesKeys)) {
    rhs = keepFinite(b, rhs);
  }
  Type type = getComputeType(op);
  Value ofLhs = createInferred<MatmulOp>(b, type, g, rhs, !op.getTransposeRhs(),
                                         op.getGrouped());
  adjoints.add(op.getLhs(), sumTo(b, ofLhs, op.getLhs()));

  if (rankOf(rhs) == 2) {
    lhs = stackRows(b, lhs);
    g = stackRows(b, g);
  }
  if (op.getTransposeRhs())
    std::swap(lhs, g);
  Value ofRhs = createInferred<MatmulOp>(b, type, transposeMatrices(b, lhs), g);
  if (op.getGrouped())
    ofRhs = sumGroups(b, ofRhs, op.getRhs());
  adjoints.add(op.getRhs(), sumTo(b, ofRhs, op.getRhs()));
  return success();
}

//===----------------------------------------------------------------------===//
// attn.softmax, attn.logsumexp and attn.merge
//===----------------------------------------------------------------------===//

static Indexed zerosForRows(Builder &b, Value matrices, Type type) {
  return fillAlong(b, matrices,
                   ArrayRef<int64_t>(loopsOf(matrices)).drop_back(), type, 0);
}

/// ds = p ∘ (dp − D), where D = Σ p ∘ dp over the row.
static LogicalResult softmax(SoftmaxOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Type type = getComputeType(op);
  Indexed p = whole(op), dp = whole(adjoints.of(op));
  Indexed mean = zerosForRows(b, op, type);
  mean.operand = mapTensors(b, {p, dp}, mean, [&](Elements x) {
    Expr weight = x[0].to(type);
    return x[2] + weigh(weight, x[1].to(type));
  });
  adjoints.add(op.getInput(),
               mapLike(b, op, op.getType().getElementType(), {p, dp, mean},
                       [](Elements x) { return weigh(x[0], x[1] - x[2]); }));
  Value sink = op.getSink();
  if (!sink || !adjoints.wants(sink))
    return success();

  Value lse = createInferred<LogSumExpOp>(b, type, op.getInput());
  Loops batch(ArrayRef(mean.loops).drop_back());
  Value terms =
      mapLike(b, lse, type, {mean, whole(lse), {sink, batch}}, [](Elements x) {
        return weigh(x[0], -1 / (1 + exp(x[1] - x[2])));
      });
  Value sums = mapTensors(b, whole(terms), zerosForRows(b, terms, type),
                          [](Elements x) { return x[1] + x[0]; });
  adjoints.add(sink, sumTo(b, sums, sink));
  return success();
}

static LogicalResult logSumExp(LogSumExpOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value scores = op.getInput();
  Value p = SoftmaxOp::create(b, convertFloats(b, scores, getComputeType(op)),
                              Value());
  adjoints.add(scores, mapLike(b, scores, getElementTypeOrSelf(scores),
                               {whole(p), whole(adjoints.of(op))},
                               [](Elements x) { return weigh(x[0], x[1]); }));
  return success();
}

/// Each part has a share w of the row's weight, and one that saw no key has 0.
static LogicalResult merge(MergeOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Type type = getComputeType(op);
  Indexed g = whole(adjoints.ofOrZeros(op.getResult()));
  Indexed ofLse = whole(adjoints.ofOrZeros(op.getLse()));
  Indexed lead = zerosForRows(b, op.getLhs(), type);
  lead.operand = mapTensors(b, {g, whole(op.getLhs()), whole(op.getRhs())},
                            lead, [&](Elements x) {
                              Expr left = x[1].to(type);
                              Expr gap = left - x[2].to(type);
                              return x[3] + gap * x[0].to(type);
                            });
  auto shareOf = [](Expr own, Expr other) {
    Expr share = 1 / (1 + exp(other - own));
    return select(equal(own, -INFINITY), 0, share);
  };
  auto pull = [&](Value part, Value own, Value other, double sign) {
    adjoints.add(part, mapLike(b, part, type, {whole(own), whole(other), g},
                               [&](Elements x) {
                                 return weigh(shareOf(x[0], x[1]), x[2]);
                               }));
    adjoints.add(own,
                 mapLike(b, own, type, {whole(own), whole(other), lead, ofLse},
                         [&](Elements x) {
                           Expr gain = weigh(shareOf(x[1], x[0]), x[2]);
                           gain = gain * sign + x[3];
                           return weigh(shareOf(x[0], x[1]), gain);
                         }));
  };
  pull(op.getLhs(), op.getLhsLse(), op.getRhsLse(), 1);
  pull(op.getRhs(), op.getRhsLse(), op.getLhsLse(), -1);
  return success();
}

//===----------------------------------------------------------------------===//
// attn.group_norm, attn.rotate and attn.append
//===----------------------------------------------------------------------===//

/// Unlike the op's own spelling, this takes one root for each group, and reads
/// it with no gather.
static Value spellNorm(Builder &b, GroupNormOp op) {
  Type type = getComputeType(op);
  int64_t channel = op.getAxes().front();
  Value split = cutAxis(b, op.getInput(), channel,
                        indexConstant(b, op.getGroupsAttr().getInt()));
  Loops kept = loopsOf(split);
  Expr count = indexConstant(b, 1);
  for (int64_t axis : op.getAxes()) {
    axis += axis >= channel;
    llvm::erase(kept, axis);
    count = count * sizeOf(b, {split, axis});
  }
  Expr share = 1 / count.to(type);
  auto average = [&](ArrayRef<Indexed> inputs,
                     function_ref<Expr(Elements)> term,
                     function_ref<Expr(Expr)> finish) {
    Value sums = mapTensors(b, inputs, fillAlong(b, split, kept, type, 0),
                            [&](Elements x) { return x.back() + term(x); });
    return Indexed(mapLike(b, sums, type, whole(sums),
                           [&](Elements x) { return finish(x[0] * share); }),
                   kept);
  };
  SmallVector<Indexed> inputs = {whole(split)};
  if (!op.getRms())
    inputs.push_back(average(
        inputs, [&](Elements x) { return x[0].to(type); },
        [](Expr mean) { return mean; }));
  auto centre = [&](Elements x) {
    return op.getRms() ? x[0].to(type) : x[0].to(type) - x[1];
  };
  inputs.push_back(average(
      inputs,
      [&](Elements x) {
        Expr gap = centre(x);
        return gap * gap;
      },
      [&](Expr variance) {
        return 1 / sqrt(variance + op.getEpsilon().convertToDouble());
      }));
  Value result =
      collapse(b,
               mapLike(b, split, type, inputs,
                       [&](Elements x) { return centre(x) * x.back(); }),
               groupsCutAt(channel, rankOf(op.getInput())));
  auto apply = [&](Value operand, function_ref<Expr(Elements)> body) {
    if (operand)
      result = mapLike(b, result, type,
                       {whole(result), {operand, loopsOf(result)}}, body);
  };
  apply(op.getWeight(), [](Elements x) { return x[0] * x[1]; });
  apply(op.getBias(), [](Elements x) { return x[0] + x[1]; });
  return result;
}

static LogicalResult groupNorm(GroupNormOp op, Adjoints &adjoints) {
  return adjoints.through(
      op, [&] { return SmallVector{spellNorm(adjoints.b, op)}; });
}

/// The transpose of a rotation is one too: each channel takes its partner's
/// sine.
static LogicalResult rotate(RotateOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value table = op.getTable();
  int64_t width = shapeOf(table).back();
  Value transposed =
      mapTensors(b, {}, whole(createEmptyLike(b, table)), [&](Elements) {
        Exprs point = getPoint(b, table);
        Expr own = atColumns(point);
        Expr partner = op.getPairing() == Pairing::Interleaved
                           ? own ^ 1
                           : (own + width / 2) % width;
        atColumns(point) = select(equal(atRows(point), 0), own, partner);
        return extract(b, table, point);
      });
  adjoints.add(op.getInput(),
               RotateOp::create(b, adjoints.of(op), transposed, op.getPairing(),
                                op.getHeadWidth()));
  return adjoints.through(
      op, [&] { return op.decompose(b); }, /*held=*/op.getInput());
}

static LogicalResult appendToPages(AppendOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value g = adjoints.of(op), rows = op.getRows();
  auto gather = [&](Elements x) {
    Exprs point = getPoint(b, rows);
    Expr token = atRows(point) + x[0].toIndex();
    PagedRow place = findPagedRow(op.getTable(), g, point[0], token);
    point[0] = place.page;
    atRows(point) = place.row;
    Expr found = constant(b, getElementTypeOrSelf(g), 0);
    ifThen(place.page >= 0, found, [&] { found = extract(b, g, point); });
    return found;
  };
  adjoints.add(rows, mapTensors(b, whole(op.getPositions()),
                                whole(createEmptyLike(b, rows)), gather));
  Indexed newRows(findNewRows(b, op), {0, 2});
  adjoints.add(
      op.getCache(),
      mapTensors(b, {newRows, whole(g)}, whole(createEmptyLike(b, g)),
                 [](Elements x) { return select(x[0] < 0, x[1], 0); }));
  return success();
}

static LogicalResult append(AppendOp op, Adjoints &adjoints) {
  if (op.getTable())
    return appendToPages(op, adjoints);
  Builder &b = adjoints.b;
  Value g = adjoints.of(op), rows = op.getRows();
  Indexed first = whole(op.getPositions());
  adjoints.add(rows, mapTensors(b, first, whole(createEmptyLike(b, rows)),
                                [&](Elements x) {
                                  Exprs point = getPoint(b, rows);
                                  atRows(point) =
                                      atRows(point) + x[0].toIndex();
                                  return extract(b, g, point);
                                }));
  Expr count = sizeOf(b, {rows, kRows});
  adjoints.add(op.getCache(),
               mapTensors(b, {first, whole(g)}, whole(createEmptyLike(b, g)),
                          [&](Elements x) {
                            Expr row = loopIndex(b, rankOf(g) + kRows);
                            row = row - x[0].toIndex();
                            Expr isEarlier = row < 0;
                            return select(isEarlier | (row >= count), x[1], 0);
                          }));
  return success();
}

//===----------------------------------------------------------------------===//
// attn.cumprod
//===----------------------------------------------------------------------===//

/// A factor gets the sum of the later g · product, over itself. The first zero
/// gets that of the products without it, and the factors after it get nothing.
static LogicalResult cumProd(CumProdOp op, Adjoints &adjoints) {
  Builder &b = adjoints.b;
  Value x = op.getInput(), g = adjoints.of(op.getResult());
  Type wide = getWideType(x.getType());
  auto map = [&](ArrayRef<Value> inputs, function_ref<Expr(Elements)> body) {
    return mapLike(b, x, wide, llvm::map_to_vector(inputs, whole), body);
  };
  auto sum = [&](Value terms, bool exclusive, bool reverse) -> Value {
    return CumSumOp::create(b, terms.getType(), terms, op.getAxis(), exclusive,
                            reverse);
  };
  auto sumLater = [&](Value factors) {
    Value products =
        CumProdOp::create(b, factors.getType(), factors, op.getAxis(),
                          op.getExclusive(), op.getReverse());
    return sum(map({g, products}, [](Elements y) { return weigh(y[0], y[1]); }),
               op.getExclusive(), !op.getReverse());
  };
  Value zerosBefore =
      sum(map(x, [&](Elements y) { return equal(y[0], 0).to(wide); }),
          /*exclusive=*/true, op.getReverse());
  Value plain = sumLater(map(x, [](Elements y) { return y[0]; }));
  Value skipped = sumLater(map({x, zerosBefore}, [](Elements y) {
    Expr isZero = equal(y[0], 0);
    return select(isZero & equal(y[1], 0), 1, y[0]);
  }));
  adjoints.add(x, map({x, zerosBefore, plain, skipped}, [](Elements y) {
                 Expr quotient = y[2] / y[0];
                 Expr own = select(equal(y[0], 0), y[3], quotient);
                 return select(equal(y[1], 0), own, 0);
               }));
  return success();
}

void attachGraphRules(MLIRContext *context) {
  attachRule<cumProd, CumProdOp>(context);
  attachRule<matmul, MatmulOp>(context);
  attachRule<softmax, SoftmaxOp>(context);
  attachRule<logSumExp, LogSumExpOp>(context);
  attachRule<merge, MergeOp>(context);
  attachRule<groupNorm, GroupNormOp>(context);
  attachRule<rotate, RotateOp>(context);
  attachRule<append, AppendOp>(context);
}

} // namespace attn
