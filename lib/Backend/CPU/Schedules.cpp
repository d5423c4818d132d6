#include "lib/Backend/CPU/Schedules.h"

#include "dialect/Axes.h"
#include "lib/Fusion/MatchAttention.h"

using namespace mlir;

namespace attn::cpu {

Simd Simd::of(const Target &target) {
  // Intel's vdpbf16ps is slower than two multiply-adds. Only AMD has SSE4a.
  bool isAmd = target.has("sse4a");
  // These cores start a BFMMLA about as often as a multiply-add.
  bool isNeoverse =
      target.name().starts_with("neoverse") || target.name() == "grace";
  if (target.has("avx512bw") && target.has("avx512vl"))
    return {.lanes = 16,
            .registers = 32,
            .hasFma = true,
            .hasMasks = true,
            .hasFastBf16Dot = isAmd && target.has("avx512bf16"),
            .hasBf16Tiles = target.has("amx-bf16"),
            .hasF16Tiles = target.has("amx-fp16"),
            .hasBytePairs = true,
            .hasByteDots = target.has("avx512vnni"),
            .hasPermute = true};
  if (target.has("neon"))
    return {.lanes = 4,
            .registers = 32,
            .hasFma = true,
            .hasFastBfmmla = isNeoverse && target.has("bf16")};
  return {.lanes = target.has("avx") ? 8 : 4,
          .registers = 16,
          .hasFma = target.has("fma"),
          .hasBytePairs = target.has("avx2"),
          .hasByteDots = target.has("avxvnni"),
          .hasPermute = target.has("avx2")};
}

/// Dynamic widths get the schedule of large ones.
static int64_t greatestWidth(const Problem &problem) {
  if (ShapedType::isDynamic(problem.keyWidth) ||
      ShapedType::isDynamic(problem.valueWidth))
    return 256;
  return std::max<int64_t>({problem.keyWidth, problem.valueWidth, 1});
}

namespace {
struct Tiles {
  unsigned queries, keys, registerRows;
};
} // namespace

/// The rows that a head of K has, if the numbers of heads are known.
static std::optional<int64_t> countFewestRows(const Problem &problem) {
  if (!problem.op)
    return std::nullopt;
  auto countHeads = [](const View &view) {
    return view.layout.size() < 3 ? 1 : view[kHeads].staticSize();
  };
  View query = queryOf(problem.op);
  int64_t heads = countHeads(query), shared = countHeads(keyOf(problem.op));
  if (heads < 1 || shared < 1)
    return std::nullopt;
  return heads / shared * std::max<int64_t>(query[kRows].staticSize(), 1);
}

/// A row that is left over takes a pass of its own over the tile.
static unsigned chooseBlock(const Problem &problem, const Simd &simd) {
  int64_t rows = countFewestRows(problem).value_or(1);
  for (unsigned block : {4, 6, 5, 3, 2})
    if (rows % block == 0 && block <= (simd.registers > 16 ? 6 : 5))
      return block;
  return 4;
}

static Tiles chooseDots(const Problem &problem, const Simd &simd) {
  // A tile is also the distance at which K and V are prefetched.
  constexpr int64_t tileBits = 512 * cacheLineBits;
  int64_t rowBits =
      greatestWidth(problem) * problem.elementType.getIntOrFloatBitWidth();
  auto keys = static_cast<unsigned>(tileBits / rowBits);
  return {.queries = simd.lanes < 8 ? 8U : 16U,
          .keys = llvm::bit_floor(std::clamp(keys, 32U, 64U)),
          .registerRows = chooseBlock(problem, simd)};
}

static Tiles chooseLanes(const Problem &problem, const Simd &simd) {
  // Sixteen registers hold 6 × 2 sums, their two factors and one to spare.
  if (simd.registers == 16)
    return {.queries = 256, .keys = 96, .registerRows = 6};
  if (simd.lanes < 16)
    return {.queries = 128, .keys = 64, .registerRows = 4};
  // Sums leave AMX's registers once for each tile of keys, which is slow.
  if (simd.hasTilesFor(problem.elementType))
    return {.queries = 256,
            .keys = greatestWidth(problem) > 128 ? 128U : 256U,
            .registerRows = 8};
  // Larger tiles pay for their copies better, while they fit the second cache.
  if (greatestWidth(problem) > 128)
    return {.queries = 128, .keys = 64, .registerRows = 8};
  return {.queries = 256, .keys = 128, .registerRows = 8};
}

/// Five copies of a key tile and three of a query tile share the second cache.
static Tiles chooseBackward(const Problem &problem, const Simd &simd) {
  unsigned keys = greatestWidth(problem) > 128 ? 128 : 256;
  // Sums leave AMX's registers once for each tile of queries, which is slow.
  if (simd.hasTilesFor(problem.elementType))
    return {.queries = 128, .keys = keys, .registerRows = 6};
  bool isNeon = simd.lanes < 16 && simd.registers > 16;
  return {.queries = 48, .keys = keys, .registerRows = isNeon ? 4U : 6U};
}

/// Latent attention has so many heads for each key that even one query is bound
/// by arithmetic, unless the sizes say otherwise.
static bool decodesManyRows(const Problem &problem) {
  constexpr int64_t fewRows = 8;
  return problem.valueInKey && problem.keyWidth > problem.valueWidth &&
         countFewestRows(problem).value_or(fewRows + 1) > fewRows;
}

CpuScheduleAttr chooseSchedule(const Problem &problem, const Simd &simd) {
  bool takesDots = problem.decode && !decodesManyRows(problem);
  Tiles tiles = problem.backward ? chooseBackward(problem, simd)
                : takesDots      ? chooseDots(problem, simd)
                                 : chooseLanes(problem, simd);
  return CpuScheduleAttr::get(problem.elementType.getContext(),
                              takesDots ? KeyLoop::Dots : KeyLoop::Lanes,
                              tiles.queries, tiles.keys, /*cache_mib=*/0,
                              tiles.registerRows, /*bf16_parts=*/false);
}

Choices listChoices(CpuScheduleAttr schedule, const Simd &simd) {
  unsigned keys = schedule.getKeyTile(), rows = schedule.getRegisterRows();
  if (schedule.getKeyLoop() == KeyLoop::Dots)
    return {choiceOf("key_tile", keys, {16, 32, 64, 128, 256}),
            choiceOf("register_rows", rows, {1, 2, 4, 8})};
  Choices choices = {
      choiceOf("query_tile", schedule.getQueryTile(),
               {64, 128, 192, 256, 384, 512, 768}),
      choiceOf("key_tile", keys, {32, 48, 64, 96, 128, 192, 256}),
      choiceOf("register_rows", rows, {4, 6, 8, 12})};
  // First, since the best tiles depend on it.
  if (simd.hasBf16Tiles)
    choices.insert(choices.begin(),
                   choiceOf("bf16_parts", schedule.getBf16Parts(), {0, 1}));
  return choices;
}

LogicalResult checkSchedule(ScheduleAttr schedule, const Simd &simd,
                            Location loc) {
  auto own = dyn_cast<CpuScheduleAttr>(schedule);
  if (!own)
    return emitError(loc, "a CPU schedule needs key_loop = lanes or dots, not ")
           << schedule.getLoopName();
  // One register is for each factor of a product.
  int64_t rows = own.getRegisterRows(), most = simd.registers - 2;
  if (rows < 1 || rows > most)
    return emitError(loc, "a CPU schedule needs register_rows from 1 to ")
           << most << " on this target, not " << rows;
  return success();
}

} // namespace attn::cpu
