#include "lib/Frontend/Onnx/Weights.h"

#include "lib/Emit/WeightStore.h"
#include "lib/Frontend/Onnx/InlineData.h"
#include "lib/Frontend/Onnx/Refuse.h"

#include <onnx/onnx_pb.h>

#include <filesystem>

using namespace mlir;
using onnx::TensorProto;
namespace fs = std::filesystem;

namespace attn::import {

/// Floats and quantised numbers with more elements become resources, which
/// print apart from the code.
static constexpr int64_t kMaxInlineElements = 1024;

Type getElementType(mlir::Builder &b, int64_t dataType) {
  const std::pair<int64_t, Type> types[] = {
      {TensorProto::FLOAT, b.getF32Type()},
      {TensorProto::FLOAT16, b.getF16Type()},
      {TensorProto::BFLOAT16, b.getBF16Type()},
      {TensorProto::DOUBLE, b.getF64Type()},
      {TensorProto::BOOL, b.getI1Type()},
      {TensorProto::INT8, b.getI8Type()},
      {TensorProto::UINT8, b.getI16Type()},
      {TensorProto::INT16, b.getI16Type()},
      {TensorProto::INT32, b.getI32Type()},
      {TensorProto::INT64, b.getI64Type()}};
  for (auto [code, type] : types)
    if (code == dataType)
      return type;
  if (const Format *format = Format::find(dataType))
    refuse("the data type {} is not supported here, only for weights, inputs "
           "and the results of QuantizeLinear",
           format->name.str());
  auto code = static_cast<int>(std::clamp<int64_t>(dataType, -1, INT_MAX));
  refuse("the data type {} is not supported",
         TensorProto::DataType_IsValid(code) ? TensorProto::DataType_Name(code)
                                             : std::to_string(dataType));
}

bool isUnsigned(int64_t dataType) { return dataType == TensorProto::UINT8; }

static bool isInside(const fs::path &file, const fs::path &folder) {
  fs::path relative = file.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

/// Where the first link from `file` leads, or `file` if it is none.
static fs::path followOnce(const fs::path &file) {
  std::error_code error;
  fs::path folder = fs::canonical(file.parent_path(), error);
  fs::path target = folder / fs::read_symlink(file, error);
  if (error)
    return folder / file.filename();
  return fs::canonical(target.parent_path(), error) / target.filename();
}

/// A download cache keeps the files of a model in a store of its own, and links
/// to them. Whether `weights` links into the same store as `model`.
static bool sharesStore(const fs::path &weights, const fs::path &model) {
  std::error_code error;
  fs::path folder = fs::canonical(model.parent_path(), error);
  fs::path store = followOnce(model).parent_path();
  if (isInside(store, folder))
    return false;
  // The store may have folders in it. It ends short of one that holds the link.
  while (!isInside(folder, store) && !isInside(folder, store.parent_path()))
    store = store.parent_path();
  fs::path target = followOnce(weights);
  return isInside(target, store) && !isInside(target, folder);
}

Weights::Weights(Emitter &emitter, llvm::MemoryBufferRef model)
    : emitter(emitter), modelPath(model.getBufferIdentifier()) {
  files[kOwnFile] =
      llvm::MemoryBuffer::getMemBuffer(model, /*RequiresNullTerminator=*/false);
}

StringRef Weights::open(const std::string &location) {
  std::unique_ptr<llvm::MemoryBuffer> &file = files[location];
  if (file)
    return file->getBuffer();
  std::error_code error;
  fs::path model = fs::absolute(modelPath, error), folder = model.parent_path();
  fs::path named = folder / location;
  if (fs::path(location).is_absolute() || StringRef(location).contains('\0') ||
      !isInside(named.lexically_normal(), folder.lexically_normal()))
    refuse("the weight file '{}' is outside the model's folder", location);
  fs::path real = fs::canonical(named, error);
  if (error)
    refuse("cannot read the weight file '{}': {}", named.string(),
           error.message());
  if (!isInside(real, fs::canonical(folder, error)) &&
      !isInside(real, fs::canonical(model, error).parent_path()) &&
      !sharesStore(named, model))
    refuse("the weight file '{}' is a link that leaves the model's folder",
           location);
  if (!fs::is_regular_file(real, error))
    refuse("the weight file '{}' is not a regular file", location);
  auto opened = llvm::MemoryBuffer::getFile(real.string(), /*IsText=*/false,
                                            /*RequiresNullTerminator=*/false);
  if (!opened)
    refuse("cannot read the weight file '{}': {}", named.string(),
           opened.getError().message());
  file = keepFile(emitter.b.getContext(), std::move(*opened));
  return file->getBuffer();
}

StringRef Weights::readExternal(const TensorProto &tensor, size_t size) {
  std::string location;
  size_t offset = 0, length = size;
  for (const onnx::StringStringEntryProto &entry : tensor.external_data()) {
    if (entry.key() == "location")
      location = entry.value();
    else if ((entry.key() == "offset" || entry.key() == "length") &&
             !llvm::to_integer(entry.value(),
                               entry.key() == "offset" ? offset : length, 10))
      refuse("the {} of the tensor '{}' is not a number of bytes: '{}'",
             entry.key(), tensor.name(), entry.value());
  }
  StringRef file = open(location);
  if (offset > file.size() || length > file.size() - offset)
    refuse("the weight file '{}' is truncated: it has {} bytes, but the tensor "
           "'{}' needs {} from {} on",
           location, file.size(), tensor.name(), length, offset);
  return file.substr(offset, length);
}

/// The low `width` bytes of each number, on a little-endian machine.
template <typename Numbers>
static std::string pack(const Numbers &numbers, size_t width) {
  std::string bytes;
  for (const auto &number : numbers)
    bytes.append(reinterpret_cast<const char *>(&number), width);
  return bytes;
}

static std::string packTypedData(const TensorProto &tensor, size_t width) {
  switch (tensor.data_type()) {
  case TensorProto::FLOAT:
    return pack(tensor.float_data(), width);
  case TensorProto::DOUBLE:
    return pack(tensor.double_data(), width);
  case TensorProto::INT64:
    return pack(tensor.int64_data(), width);
  default:
    return pack(tensor.int32_data(), width);
  }
}

/// The words of a tensor of `type` are flat, unless each row has its own.
static RankedTensorType shapeWords(RankedTensorType type, int64_t perWord) {
  SmallVector<int64_t> sizes(type.getShape());
  if (sizes.empty() || sizes.back() % perWord != 0)
    sizes = {type.getNumElements()};
  sizes.back() = llvm::divideCeilSigned(sizes.back(), perWord);
  return type.clone(sizes);
}

Tensor Weights::load(const TensorProto &tensor) {
  Builder &b = emitter.b;
  const Format *format = Format::find(tensor.data_type());
  Type element =
      format ? format->wordType(b) : getElementType(b, tensor.data_type());
  Shape shape(tensor.dims().begin(), tensor.dims().end());
  RankedTensorType type = emitter.typeOf(shape, element);
  if (format && format->perWord() > 1)
    type = shapeWords(type, format->perWord());
  size_t width = llvm::divideCeil(element.getIntOrFloatBitWidth(), 8);
  size_t size = type.getNumElements() * width;

  std::string packed;
  StringRef bytes = tensor.raw_data();
  if (tensor.data_location() == TensorProto::EXTERNAL)
    bytes = readExternal(tensor, size);
  else if (!tensor.has_raw_data())
    bytes = packed = packTypedData(tensor, width);
  if (bytes.size() != size)
    refuse("the tensor '{}' has {} bytes of data, but its shape needs {}",
           tensor.name(), bytes.size(), size);

  ArrayRef<char> data(bytes.data(), bytes.size());
  ElementsAttr elements;
  if (element.isInteger(1))
    elements = DenseElementsAttr::get(
        type, ArrayRef<bool>(SmallVector<bool>(bytes.begin(), bytes.end())));
  else if ((element.isInteger() && !format) ||
           type.getNumElements() <= kMaxInlineElements)
    elements = DenseElementsAttr::getFromRawBuffer(type, data);
  else
    elements = createWeight(type, fmt::format("weights{}", resources++), data);
  Tensor result = emitter.constant(elements);
  bool isPlain = !format || (format->isOrdinary() && format->lowest < 0);
  return isPlain ? result : emitter.unpack(result, *format, shape);
}

} // namespace attn::import
