#include "lib/Runner/Inputs.h"

#include "lib/Runner/TensorFiles.h"

#include "llvm/ADT/Sequence.h"
#include "llvm/Support/FileSystem.h"

#include <fmt/ranges.h>

using namespace llvm;

namespace attn {

static Error within(StringRef place, Error error) {
  return runError("{}: {}", place.str(), toString(std::move(error)));
}

static bool isSafetensors(StringRef path) {
  return path.ends_with_insensitive(".safetensors");
}

static Expected<std::unique_ptr<MemoryBuffer>> openFile(StringRef path) {
  return errorOrToExpected(MemoryBuffer::getFile(
      path, /*IsText=*/false, /*RequiresNullTerminator=*/false));
}

/// The bits of a number, if `type` can hold it.
static std::optional<uint64_t> parseLiteral(StringRef text,
                                            const ElementType &type) {
  if (type.dtype == ATTN_BOOL) {
    if (text == "true" || text == "1")
      return 1;
    return text == "false" || text == "0" ? std::optional(0) : std::nullopt;
  }
  if (type.epsilon == 0) {
    int64_t value = 0;
    if (text.getAsInteger(10, value) ||
        !(type.dtype == ATTN_U8 ? isUInt<8>(value)
                                : isIntN(8 * type.bytes, value)))
      return std::nullopt;
    return value;
  }
  APFloat value(type.semantics());
  auto status = expectedToOptional(
      value.convertFromString(text, APFloat::rmNearestTiesToEven));
  if (!status || (*status & APFloat::opOverflow))
    return std::nullopt;
  return value.bitcastToAPInt().getZExtValue();
}

/// Rounds floats to the nearest of `input`'s type, and copies integers. Fails
/// for a number beyond that type's range, and for one of another kind.
static Expected<HostTensor> convertFor(const TensorSpec &input,
                                       HostTensor tensor) {
  const ElementType &from = tensor.type(), &to = ElementType::of(input.dtype);
  if (from.dtype == to.dtype)
    return tensor;
  if (input.takesEitherSign && (from.dtype == ATTN_I8 || from.dtype == ATTN_U8))
    return HostTensor::copy(std::as_const(tensor).bytes(), to, tensor.sizes(),
                            tensor.order());
  if ((from.epsilon == 0) != (to.epsilon == 0) || from.dtype == ATTN_BOOL ||
      to.dtype == ATTN_BOOL)
    return runError("holds {}, but input '{}' is {}; save array.astype(np.{})",
                    from.numpy, input.name, input.type,
                    to.isInNumPy() ? to.numpy : "float32");

  Expected<HostTensor> result =
      HostTensor::allocate(to, tensor.sizes(), tensor.order());
  if (!result)
    return result;
  for (size_t position : seq(tensor.numElements())) {
    std::optional<uint64_t> bits = to.encode(tensor[position]);
    if (!bits)
      return runError("holds {}, which is out of range for input '{}', of {}",
                      tensor[position], input.name, input.type);
    std::memcpy(&result->bytes()[position * to.bytes], &*bits, to.bytes);
  }
  return result;
}

namespace {

class Binder {
public:
  explicit Binder(const Signature &signature)
      : signature(signature), bound(signature.inputs.size()) {}

  /// Binds a source that says where it goes. Keeps any other for `finish`.
  Error add(StringRef source);
  Expected<std::vector<std::optional<HostTensor>>> finish();
  std::string describeInputs() const;

private:
  struct Binding {
    HostTensor tensor;
    std::string origin;
  };

  std::optional<size_t> find(StringRef name) const;
  Error bind(size_t index, Expected<HostTensor> tensor, StringRef origin);
  Error bindSource(size_t index, StringRef source);
  Error bindSafetensors(StringRef path, std::optional<size_t> only);

  const Signature &signature;
  std::vector<std::optional<Binding>> bound;
  SmallVector<StringRef> unnamed;
};

} // namespace

std::optional<size_t> Binder::find(StringRef name) const {
  for (auto [index, spec] : enumerate(signature.inputs))
    if (spec.name == name)
      return index;
  return std::nullopt;
}

std::string Binder::describeInputs() const {
  auto names = map_range(signature.inputs,
                         [](const TensorSpec &spec) { return spec.name; });
  return fmt::format("@{} takes ({})", signature.name,
                     fmt::join(to_vector(names), ", "));
}

Error Binder::bind(size_t index, Expected<HostTensor> tensor,
                   StringRef origin) {
  const TensorSpec &spec = signature.inputs[index];
  if (tensor)
    tensor = convertFor(spec, std::move(*tensor));
  if (!tensor)
    return within(origin, tensor.takeError());
  if (const std::optional<Binding> &earlier = bound[index])
    return runError("input '{}' is given twice: by {} and by {}", spec.name,
                    earlier->origin, origin.str());
  bound[index] = Binding{std::move(*tensor), origin.str()};
  return Error::success();
}

Error Binder::bindSource(size_t index, StringRef source) {
  const TensorSpec &spec = signature.inputs[index];
  if (spec.shape.empty() && !sys::fs::exists(source)) {
    const ElementType &type = ElementType::of(spec.dtype);
    std::optional<uint64_t> bits = parseLiteral(source, type);
    if (!bits)
      return runError("input '{}': '{}' is neither a file nor a value of {}",
                      spec.name, source.str(), spec.type);
    StringRef bytes(reinterpret_cast<const char *>(&*bits), type.bytes);
    return bind(index, HostTensor::copy(bytes, type, {}), source);
  }
  if (isSafetensors(source))
    return bindSafetensors(source, index);
  auto file = openFile(source);
  if (!file)
    return within(source, file.takeError());
  return bind(index, readNpy((*file)->getBuffer()), source);
}

/// Binds every tensor named after an input, or else just the input `only`,
/// which a lone tensor fills whatever its name.
Error Binder::bindSafetensors(StringRef path, std::optional<size_t> only) {
  auto file = openFile(path);
  if (!file)
    return within(path, file.takeError());
  auto reader = SafetensorsReader::open((*file)->getBuffer());
  if (!reader)
    return within(path, reader.takeError());

  std::vector<std::string> names = reader->names();
  bool used = false;
  for (const std::string &name : names) {
    std::optional<size_t> index = only && names.size() == 1 ? only : find(name);
    if (!index || (only && index != only))
      continue;
    std::string origin = fmt::format("{}: tensor '{}'", path.str(), name);
    if (Error error = bind(*index, reader->read(name), origin))
      return error;
    used = true;
  }
  if (used)
    return Error::success();
  constexpr size_t shown = 8;
  return runError(
      "{}: holds ({}{}), but {}", path.str(),
      fmt::join(ArrayRef(names).take_front(shown), ", "),
      names.size() > shown ? ", ..." : "",
      only ? fmt::format("no tensor '{}'", signature.inputs[*only].name)
           : describeInputs());
}

Error Binder::add(StringRef source) {
  for (auto [index, spec] : enumerate(signature.inputs))
    if (StringRef rest = source; rest.consume_front(spec.name + "="))
      return bindSource(index, rest);
  if (source.contains('=') && !sys::fs::exists(source))
    return runError("no input is named '{}'; {}", source.split('=').first.str(),
                    describeInputs());
  if (isSafetensors(source))
    return bindSafetensors(source, std::nullopt);
  unnamed.push_back(source);
  return Error::success();
}

Expected<std::vector<std::optional<HostTensor>>> Binder::finish() {
  ArrayRef<StringRef> left = unnamed;
  std::vector<std::optional<HostTensor>> tensors(bound.size());
  for (auto [index, binding] : enumerate(bound)) {
    if (!binding && !left.empty())
      if (Error error = bindSource(index, left.consume_front()))
        return error;
    if (binding)
      tensors[index] = std::move(binding->tensor);
  }
  if (!left.empty())
    return runError("no input is left for {}; {}", left.front().str(),
                    describeInputs());
  return tensors;
}

Expected<std::vector<std::optional<HostTensor>>>
bindSomeInputs(const Signature &signature, ArrayRef<std::string> sources) {
  Binder binder(signature);
  for (StringRef source : sources)
    if (Error error = binder.add(source))
      return error;
  return binder.finish();
}

std::vector<std::string> findInputNames(ArrayRef<std::string> sources) {
  std::vector<std::string> names;
  for (StringRef source : sources) {
    for (auto [position, letter] : enumerate(source))
      if (letter == '=')
        names.push_back(source.take_front(position).str());
    // Binding reports a file that cannot be read.
    if (isSafetensors(source))
      if (auto file = expectedToOptional(openFile(source)))
        if (auto reader = expectedToOptional(
                SafetensorsReader::open((*file)->getBuffer())))
          append_range(names, reader->names());
  }
  return names;
}

Expected<std::vector<HostTensor>> bindInputs(const Signature &signature,
                                             ArrayRef<std::string> sources) {
  auto given = bindSomeInputs(signature, sources);
  if (!given)
    return given.takeError();
  std::vector<HostTensor> tensors;
  for (auto [spec, tensor] : zip_equal(signature.inputs, *given)) {
    if (!tensor)
      return runError("input '{0}' ({1}) is missing; {2}; add -i {0}={3}",
                      spec.name, spec.type, Binder(signature).describeInputs(),
                      spec.shape.empty() ? "VALUE" : "FILE");
    tensors.push_back(std::move(*tensor));
  }
  return tensors;
}

} // namespace attn
