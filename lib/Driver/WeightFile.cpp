#include "lib/Driver/WeightFile.h"

#include "lib/Emit/WeightStore.h"
#include "lib/Runtime/Call.h"
#include "lib/Runtime/WeightFile.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/IR/Constants.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/ScopedPrinter.h"
#include "llvm/Support/xxhash.h"

#include <fmt/ranges.h>

using namespace mlir;

namespace attn {

static std::string hashBytes(StringRef bytes) {
  llvm::XXH128_hash_t hash =
      llvm::xxh3_128bits(llvm::arrayRefFromStringRef(bytes));
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

/// What keeps the next weight on a cache line.
static int64_t countPadding(ElementsAttr value) {
  return -countBytes(value.getShapedType()) & (runtime::kAlignment - 1);
}

int64_t WeightFile::add(ElementsAttr value) {
  std::string hashes;
  readWeight(value, [&](ArrayRef<char> piece) {
    hashes += hashBytes({piece.data(), piece.size()});
  });
  auto [known, isNew] = offsets.try_emplace(hashBytes(hashes), dataBytes);
  if (isNew) {
    entries.push_back({value, dataBytes});
    dataBytes += countBytes(value.getShapedType()) + countPadding(value);
  }
  return known->second;
}

void WeightFile::takeWeights(ModuleOp module) {
  auto b =
      ImplicitLocOpBuilder::atBlockBegin(module.getLoc(), module.getBody());
  Type pointer = b.getType<LLVM::LLVMPointerType>();
  auto mapping = LLVM::GlobalOp::create(b, pointer, /*isConstant=*/false,
                                        LLVM::Linkage::Internal,
                                        "attn_rt_weights", Attribute());
  b.createBlock(&mapping.getInitializerRegion());
  LLVM::ReturnOp::create(b, LLVM::ZeroOp::create(b, pointer).getResult());

  llvm::StringMap<ElementsAttr> weights;
  for (auto global :
       llvm::make_early_inc_range(module.getOps<LLVM::GlobalOp>())) {
    Attribute value = global.getValueOrNull();
    if (!global.getConstant() || !value || !staysOutside(value))
      continue;
    weights[global.getName()] = cast<ElementsAttr>(value);
    global.erase();
  }
  DenseMap<Attribute, int64_t> places;
  module.walk([&](LLVM::AddressOfOp address) {
    ElementsAttr value = weights.lookup(address.getGlobalName());
    if (!value)
      return;
    auto [place, isNew] = places.try_emplace(value);
    if (isNew)
      place->second = add(value);
    b.setInsertionPoint(address);
    Value base =
        LLVM::LoadOp::create(b, pointer, LLVM::AddressOfOp::create(b, mapping));
    Value offset = LLVM::ConstantOp::create(b, b.getI64Type(), place->second);
    address.replaceAllUsesWith(
        LLVM::GEPOp::create(b, pointer, b.getI8Type(), base, offset)
            .getResult());
    address.erase();
  });
}

/// A type that safetensors has no name for is stored as unsigned integers.
static std::string getDtypeName(Type element) {
  if (element.isF16() || element.isBF16() || element.isF32() ||
      element.isF64() || element.isSignlessInteger())
    return StringRef(llvm::to_string(element)).upper();
  return fmt::format("U{}", element.getIntOrFloatBitWidth());
}

std::string WeightFile::createHeader() const {
  std::string tensors;
  auto list = [&](const std::string &name, const std::string &dtype,
                  ArrayRef<int64_t> shape, int64_t begin, int64_t end) {
    tensors += fmt::format(
        R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", name,
        dtype, fmt::join(shape, ","), begin, end);
  };
  for (auto [i, entry] : llvm::enumerate(entries)) {
    ShapedType type = entry.value.getShapedType();
    int64_t end = entry.offset + countBytes(type);
    list(fmt::format("weight.{}", i), getDtypeName(type.getElementType()),
         type.getShape(), entry.offset, end);
    // The format allows no gaps.
    if (int64_t padding = countPadding(entry.value))
      list(fmt::format("padding.{}", i), "U8", padding, end, end + padding);
  }
  std::string identity = tensors;
  for (const auto &[hash, offset] : offsets)
    identity += fmt::format("{}@{},", hash, offset);

  std::string header(sizeof(uint64_t), '\0');
  header += runtime::kWeightsMark + hashBytes(identity) + "\"}" + tensors + "}";
  header.resize(llvm::alignTo(header.size(), runtime::kAlignment), ' ');
  llvm::support::endian::write64le(header.data(),
                                   header.size() - sizeof(uint64_t));
  return header;
}

void WeightFile::describeTo(llvm::Module &code, StringRef path) const {
  StringRef name = llvm::sys::path::filename(path);
  std::string header = createHeader();
  runtime::ExpectedWeightFile expected;
  std::memset(&expected, 0, sizeof(expected));
  expected.bytes = header.size() + dataBytes;
  std::memcpy(&expected.start, header.data(), sizeof(expected.start));
  llvm::copy(name.take_front(sizeof(expected.name) - 1), expected.name);

  llvm::Constant *bytes = llvm::ConstantDataArray::getString(
      code.getContext(),
      {reinterpret_cast<const char *>(&expected), sizeof(expected)},
      /*AddNull=*/false);
  llvm::GlobalVariable *global =
      code.getOrInsertGlobal("attn_rt_weight_file", bytes->getType());
  global->replaceInitializer(bytes);
  global->setConstant(true);
  global->setLinkage(llvm::GlobalValue::InternalLinkage);
  global->setAlignment(llvm::Align::Of<runtime::ExpectedWeightFile>());
}

void WeightFile::write(raw_ostream &stream) const {
  stream << createHeader();
  for (const Entry &entry : entries) {
    readWeight(entry.value, [&](ArrayRef<char> piece) {
      stream.write(piece.data(), piece.size());
    });
    stream.write_zeros(countPadding(entry.value));
  }
}

} // namespace attn
