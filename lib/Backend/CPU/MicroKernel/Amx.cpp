#include "lib/Backend/CPU/MicroKernel/Amx.h"

#include "lib/Backend/CPU/MicroKernel/Parts.h"
#include "mlir/Dialect/AMX/AMXDialect.h"
#include "mlir/Dialect/LLVMIR/FunctionCallUtils.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace attn::cpu {
namespace {

amx::TileType tileOf(Type element) {
  return amx::TileType::get(
      {tileSide, tileSide * WordFormat(element).elements()}, element);
}

Value pitchOf(const Place &place) {
  return place.buffer.materialize(place.pitch).front();
}

Expr loadTile(const Place &place, Type element) {
  Builder &b = place.buffer.memref.builder();
  SmallVector<Value> indices = place.buffer.materialize(place.indices);
  return {b, amx::TileLoadOp::create(b, tileOf(element), place.buffer.memref,
                                     indices, pitchOf(place))};
}

void storeTile(Expr tile, const Place &place) {
  SmallVector<Value> indices = place.buffer.materialize(place.indices);
  amx::TileStoreOp::create(tile.builder(), place.buffer.memref, indices, tile,
                           pitchOf(place));
}

/// Adds one step of words to `tiles`, which go row by row. Each factor is
/// loaded just before its first use, since tiles are not renamed.
void addStep(const BlockProduct &product, Type element, Expr word,
             Exprs &tiles) {
  Builder &b = word.builder();
  Exprs rights;
  Expr *sum = tiles.begin();
  for (int64_t row = 0; row < product.rows; row += tileSide) {
    Expr left = loadTile(product.left(row, word), element);
    for (int64_t vector = 0; vector < product.vectors; ++vector, ++sum) {
      if (row == 0)
        rights.push_back(loadTile(product.right(vector, word), element));
      *sum = {b, amx::TileMulFOp::create(b, sum->type(), left, rights[vector],
                                         *sum)};
    }
  }
  for (int64_t i = 0; product.prefetch && i < tileSide; ++i)
    product.prefetch(word + i);
}

/// The same for f32 in parts.
void addParts(const BlockProduct &product, Expr word, Exprs &tiles) {
  BlockProduct plane = product;
  for (int64_t i = 0; i < rightPlanes; ++i) {
    plane.left = [&](int64_t row, Expr at) {
      return product.left(row, at).after(leftPlaneFor[i] * tileSide);
    };
    plane.right = [&](int64_t vector, Expr at) {
      return product.right(vector, at).after(i * tileSide);
    };
    addStep(plane, word.builder().getBF16Type(), word, tiles);
  }
}

} // namespace

void multiplyTiles(const BlockProduct &product, Type element, LocateSums sums,
                   Expr adds) {
  assert(product.rows % tileSide == 0 &&
         product.rows <= tilesAcrossBlock * tileSide &&
         product.vectors <= tilesAcrossBlock && "a block fits the registers");
  Builder &b = adds.builder();
  Type f32 = b.getF32Type();
  auto multiplyFrom = [&](function_ref<Expr(const Place &)> start) {
    SmallVector<Place> places;
    for (int64_t row = 0; row < product.rows; row += tileSide)
      for (int64_t vector = 0; vector < product.vectors; ++vector)
        places.push_back(sums(row, vector));
    Exprs tiles = llvm::map_to_vector<4>(places, start);
    forLoop(b, product.begin, product.end, tileSide, {tiles}, [&](Expr word) {
      if (element.isF32())
        addParts(product, word, tiles);
      else
        addStep(product, element, word, tiles);
    });
    for (auto [tile, place] : llvm::zip_equal(tiles, places))
      storeTile(tile, place);
  };
  auto load = [&](const Place &place) { return loadTile(place, f32); };
  auto zero = [&](const Place &) {
    return Expr(b, amx::TileZeroOp::create(b, tileOf(f32)));
  };
  ifThen(adds, {}, [&] { multiplyFrom(load); }, [&] { multiplyFrom(zero); });
}

void branchOnTiles(Builder &b, const Simd &simd, Type element,
                   function_ref<void(const Simd &)> emit) {
  auto module = b.getBlock()->getParentOp()->getParentOfType<ModuleOp>();
  Type i32 = b.getI32Type();
  FailureOr<LLVM::LLVMFuncOp> request =
      LLVM::lookupOrCreateFn(b, module, "attn_rt_request_tiles", i32, i32);
  Value needsF16 = i32Constant(b, element.isF16());
  Expr granted(b, LLVM::CallOp::create(b, *request, needsF16).getResult());
  Simd refused = simd;
  refused.mayUseTiles = false;
  ifThen(notEqual(granted, 0), {}, [&] { emit(simd); }, [&] { emit(refused); });
}

} // namespace attn::cpu
