#include "lib/Backend/CPU/Attention/KeyStreams.h"

#include "dialect/Loads.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/MemRef/IR/MemRef.h"

using namespace mlir;

namespace attn::cpu {

constexpr int64_t oneSlot = int64_t{1} << 32;
constexpr int64_t lineBytes = cacheLineBits / 8;

static int64_t bytesOf(const Matrix &matrix) {
  return matrix.elementType.getIntOrFloatBitWidth() / 8;
}

void forEachKeyRow(const Task &task, const Keys &keys, int64_t slots,
                   function_ref<void(Expr, Expr, Expr)> visit) {
  const Operands &operands = task.operands;
  Expr slot = indexConstant(task.b, 0);
  auto locateRun = [&] {
    Expr key = keys.at(slot), left = keys.count - slot;
    Expr count = min(operands.evenlySpacedKeys(key).toIndex(), left);
    Expr keyRow = operands.keyOffset(key), valueRow = operands.valueOffset(key);
    Expr keyStride = select(left > 0, operands.key.rowStride(), 0);
    Expr valueStride = select(left > 0, operands.value.rowStride(), 0);
    Expr end = select(left > 0, slot + max(count, 1), slots);
    forLoop(task.b, slot, end, 1, {keyRow, valueRow}, [&](Expr i) {
      visit(i, keyRow, valueRow);
      keyRow = keyRow + keyStride;
      valueRow = valueRow + valueStride;
    });
    slot = end;
  };
  whileLoop(task.b, slot, [&] { return slot < slots; }, locateRun);
}

static void prefetchAddress(Expr address) {
  Builder &b = address.builder();
  Value pointer = LLVM::IntToPtrOp::create(
      b, LLVM::LLVMPointerType::get(b.getContext()), address.value());
  LLVM::Prefetch::create(b, pointer, /*rw=*/0, /*hint=*/2, /*cache=*/1);
}

KeyStreams::KeyStreams(const Task &task)
    : slots(llvm::alignTo(task.schedule.getKeyTile(), task.simd.lanes)),
      task(task) {
  addSources(kKey, task.key);
  if (task.readsValues && !task.op.getValueInKey())
    addSources(kValue, task.value);
  parts = streamed.size() == 1 ? 4 : 2;
  addresses =
      Buffer::scratch(task.b, task.b.getI64Type(), {slots, streamed.size()});
}

void KeyStreams::addSources(unsigned operand, const Matrix &matrix) {
  std::optional<ComputedRows> &rows = computed[operand];
  rows = ComputedRows::of(task, operand);
  if (!rows)
    return streamed.push_back({operand, matrix.width * bytesOf(matrix)});
  for (const ComputedRows::Source &table : rows->listSources())
    if (table.bytes.asConstant().value_or(lineBytes) >= lineBytes / 2)
      streamed.push_back({operand, table.bytes, table});
    else
      scattered.push_back({operand, table.bytes, table});
}

Expr KeyStreams::addressOf(const Source &source, Expr key, Expr keyRow,
                           Expr valueRow) const {
  if (source.table)
    return computed[source.operand]->addressOf(*source.table, key);
  bool isKey = source.operand == kKey;
  const Matrix &matrix = isKey ? task.key : task.value;
  Expr base(task.b, memref::ExtractAlignedPointerAsIndexOp::create(
                        task.b, matrix.flat.memref.value()));
  return (base + (isKey ? keyRow : valueRow) * bytesOf(matrix)).toI64();
}

// With addresses in place of offsets, a round takes half the instructions.
void KeyStreams::aimAt(const Keys &next) const {
  forEachKeyRow(task, next, slots, [&](Expr slot, Expr keyRow, Expr valueRow) {
    Expr key = next.at(slot);
    for (auto [i, source] : llvm::enumerate(streamed))
      addresses.store(addressOf(source, key, keyRow, valueRow), {slot, i});
    for (const Source &source : scattered)
      if (source.table->isIndirect)
        prefetchAddress(addressOf(source, key));
  });
  for (const Source &source : scattered)
    if (!source.table->isIndirect)
      forLoop(task.b, 0, next.count, lineBytes / max(source.bytes, 1), {},
              [&](Expr slot) {
                prefetchAddress(addressOf(source, next.at(slot)));
              });
}

void KeyStreams::touch(const Keys &keys) const {
  constexpr int64_t touches = 4;
  for (const Source &source : streamed) {
    if (!(source.table ? source.table->isIndirect : !!task.op.getPageTable()))
      continue;
    for (int64_t part : llvm::seq(touches)) {
      Expr key = keys.at(
          indexConstant(task.b, part * task.schedule.getKeyTile() / touches));
      prefetchAddress(addressOf(source, key, task.operands.keyOffset(key),
                                task.operands.valueOffset(key)));
    }
  }
}

Expr KeyStreams::lineStep() const {
  Expr bytes = indexConstant(task.b, lineBytes);
  for (const Source &source : streamed)
    bytes = max(bytes, source.bytes);
  return oneSlot * lineBytes / bytes;
}

void KeyStreams::prefetch(Expr position, int64_t stream) const {
  int64_t source = stream % std::ssize(streamed);
  int64_t part = stream / std::ssize(streamed) * (slots / parts);
  Expr row = addresses.load({(position >> 32) + part, source});
  Expr byte = (position & (oneSlot - 1)) * streamed[source].bytes >> 32;
  prefetchAddress(row + byte.toI64());
}

void KeyStreams::prefetchBetween(Expr from, Expr to) const {
  // LLVM would unroll a counted loop, which mostly has one or two rounds.
  whileLoop(
      task.b, from, [&] { return from < to; },
      [&] {
        for (int64_t stream : llvm::seq(count()))
          prefetch(from, stream);
        from = from + lineStep();
      });
}

} // namespace attn::cpu
