// NumPy's .npy format, versions 1 to 3.
#include "lib/Runner/TensorFiles.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/EndianStream.h"
#include "llvm/Support/Regex.h"

#include <fmt/ranges.h>

using namespace llvm;

namespace attn {

static constexpr StringLiteral magic = "\x93NUMPY";

/// Removes all that precedes the elements, and returns the header's text.
static Expected<StringRef> consumeHeader(StringRef &contents) {
  if (contents.starts_with("PK"))
    return runError("this is a zip archive (.npz or .pt), not a .npy file; "
                    "save each array with np.save");
  if (!contents.starts_with(magic) && !magic.starts_with(contents))
    return runError("this is not a .npy file; save the array with np.save");
  if (contents.size() < magic.size() + 6)
    return runError("truncated: the file has only {} bytes", contents.size());

  unsigned version = static_cast<uint8_t>(contents[magic.size()]);
  if (version < 1 || version > 3)
    return runError("version {} of the .npy format is not supported", version);
  contents = contents.drop_front(magic.size() + 2);
  size_t length = version == 1 ? support::endian::read16le(contents.data())
                               : support::endian::read32le(contents.data());
  contents = contents.drop_front(version == 1 ? 2 : 4);
  if (contents.size() < length)
    return runError("truncated: the file ends inside its header");
  StringRef header = contents.take_front(length);
  contents = contents.drop_front(length);
  return header;
}

/// The header is a Python dictionary. Returns the one group of `value`.
static std::optional<StringRef> findField(StringRef header, StringRef key,
                                          StringRef value) {
  SmallVector<StringRef, 2> groups;
  if (!Regex(("['\"]" + key + "['\"] *: *" + value).str())
           .match(header, &groups))
    return std::nullopt;
  return groups[1];
}

static Expected<SmallVector<int64_t>> parseShape(StringRef text) {
  SmallVector<StringRef> fields;
  SplitString(text, fields, ", ");
  SmallVector<int64_t> sizes;
  for (StringRef field : fields)
    if (field.rtrim('L').getAsInteger(10, sizes.emplace_back()))
      return runError("the header's shape ({}) is malformed", text.str());
  return sizes;
}

static void swapBytes(HostTensor &tensor) {
  size_t width = tensor.type().bytes;
  MutableArrayRef<char> bytes = tensor.bytes();
  for (char *element = bytes.begin(); element != bytes.end(); element += width)
    std::reverse(element, element + width);
}

Expected<HostTensor> readNpy(StringRef contents) {
  Expected<StringRef> header = consumeHeader(contents);
  if (!header)
    return header.takeError();
  if (findField(*header, "descr", "(\\[)"))
    return runError("structured arrays are not supported");
  auto descr = findField(*header, "descr", "['\"]([[:graph:]]+)['\"] *[,}]");
  auto fortran = findField(*header, "fortran_order", "(True|False)");
  auto shape = findField(*header, "shape", "\\(([-0-9L, ]*)\\)");
  if (!descr || !fortran || !shape)
    return runError("the header lacks a valid descr, fortran_order or shape");

  const ElementType *type = find_if(ElementType::all(), [&](const auto &known) {
    return descr->ltrim("<>|=") == StringRef(known.npy);
  });
  if (type == ElementType::all().end())
    return runError("element type '{}' is not supported; use astype to make "
                    "it a float, a signed integer, uint8 or bool",
                    descr->str());
  Expected<SmallVector<int64_t>> sizes = parseShape(*shape);
  if (!sizes)
    return sizes.takeError();

  using enum HostTensor::Order;
  Expected<HostTensor> tensor = HostTensor::copy(
      contents, *type, *sizes, *fortran == "True" ? Fortran : C);
  if (tensor && descr->starts_with(">"))
    swapBytes(*tensor);
  return tensor;
}

void writeNpy(const HostTensor &tensor, raw_ostream &os) {
  std::string header = fmt::format(
      "{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}{}), }}",
      tensor.type().bytes == 1 ? '|' : '<', tensor.type().npy,
      fmt::join(tensor.sizes(), ", "), tensor.sizes().size() == 1 ? "," : "");
  // The header ends in a newline, and the elements start on a multiple of 64.
  size_t preamble = magic.size() + 4;
  header.resize(alignTo(preamble + header.size() + 1, 64) - preamble, ' ');
  header.back() = '\n';

  os << magic << '\1' << '\0';
  support::endian::write<uint16_t>(os, header.size(), endianness::little);
  os << header << tensor.bytes();
}

} // namespace attn
