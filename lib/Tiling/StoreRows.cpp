#include "lib/Tiling/StoreRows.h"

#include "dialect/MapTensors.h"
#include "dialect/Tensors.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn {

void fillBuffer(Builder &b, Value buffer, ComputeElement compute) {
  mapTensors(b, {}, whole(buffer),
             [&](ArrayRef<Expr> x) { return compute().to(x[0].type()); });
}

Value allocateFloats(ArrayRef<Expr> sizes) {
  Builder &b = sizes.front().builder();
  return memref::AllocOp::create(b, getAsOpFoldResult(unwrap(sizes)),
                                 b.getF32Type());
}

Value tabulate(ArrayRef<Expr> sizes, ComputeElement compute) {
  Value buffer = allocateFloats(sizes);
  fillBuffer(sizes.front().builder(), buffer, compute);
  return buffer;
}

namespace {

/// The mean and the factor of each group of columns of a buffer.
class Groups {
public:
  Groups(Builder &b, Value rows, const RowEpilogue &epilogue)
      : b(b), rows(rows) {
    NormalizeOp norm = epilogue.getNorm();
    Exprs sizes = sizesOf(b, rows);
    size = sizes.back() / norm.getGroups();
    sizes.back() = constant(b, size.type(), norm.getGroups());
    means = allocateFloats(sizes);
    factors = tabulate(sizes, [&] {
      auto [mean, factor] = epilogue.measure(
          b, [&](function_ref<Expr(Expr)> term) { return average(term); });
      store(mean, means, getPoint(b, means));
      return factor;
    });
  }

  /// Within a map over the elements.
  Expr normalize() const {
    Exprs point = getPoint(b, rows);
    Expr element = load(rows, point);
    point.back() = point.back() / size;
    Expr deviation = element - load(means, point);
    return deviation * load(factors, point);
  }

private:
  /// Within a map over the groups.
  Expr average(function_ref<Expr(Expr)> term) const {
    Exprs point = getPoint(b, rows);
    Expr first = point.back() * size, sum = f32Constant(b, 0);
    forLoop(b, first, first + size, 1, sum, [&](Expr column) {
      point.back() = column;
      sum = sum + term(load(rows, point));
    });
    return sum / size.toF32();
  }

  Builder &b;
  Value rows, means, factors;
  Expr size;
};

} // namespace

void storeRows(Builder &b, Value output, const RowEpilogue &epilogue,
               ComputeElement compute) {
  auto apply = [&](auto part, Expr element) {
    Exprs row = getPoint(b, output);
    Expr column = row.pop_back_val();
    return (epilogue.*part)(element, row, column, readTable);
  };
  std::optional<Groups> groups;
  if (epilogue.getNorm()) {
    Value rows = tabulate(sizesOf(b, output), [&] {
      return apply(&RowEpilogue::inlineFirstPart, compute());
    });
    groups.emplace(b, rows, epilogue);
  }
  fillBuffer(b, output, [&] {
    Expr element = groups ? groups->normalize() : compute();
    return epilogue.hasSecondPart()
               ? apply(&RowEpilogue::inlineSecondPart, element)
               : element;
  });
}

} // namespace attn
