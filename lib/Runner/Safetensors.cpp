// The .safetensors format.
//
// A 64-bit length, a JSON header of that length, then every tensor's bytes.
#include "lib/Runner/TensorFiles.h"

#include "llvm/Support/EndianStream.h"

using namespace llvm;

namespace attn {

/// LLVM's JSON parser recurses without a limit; a real header is three deep.
static bool nestsTooDeeply(StringRef text) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size() && depth < 64; ++i) {
    if (text[i] == '\\')
      ++i;
    else if (text[i] == '"')
      quoted = !quoted;
    else if (!quoted)
      depth +=
          StringRef("[{").contains(text[i]) - StringRef("]}").contains(text[i]);
  }
  return depth >= 64;
}

Expected<SafetensorsReader> SafetensorsReader::open(StringRef contents) {
  if (contents.size() <= sizeof(uint64_t))
    return runError("truncated: the file has only {} bytes", contents.size());
  uint64_t length = support::endian::read64le(contents.data());
  contents = contents.drop_front(sizeof(uint64_t));
  if (!contents.starts_with("{"))
    return runError("this is not a .safetensors file");
  if (contents.size() < length)
    return runError("truncated: the file ends inside its header");

  StringRef text = contents.take_front(length);
  if (nestsTooDeeply(text))
    return runError("the header is nested too deeply");
  Expected<json::Value> header = json::parse(text);
  if (!header)
    return runError("the header is not JSON: {}", toString(header.takeError()));

  SafetensorsReader reader;
  reader.header = std::move(*header->getAsObject());
  reader.header.erase("__metadata__");
  reader.data = contents.drop_front(length);
  return reader;
}

std::vector<std::string> SafetensorsReader::names() const {
  std::vector<std::string> names;
  for (const auto &entry : header)
    names.push_back(entry.first.str());
  llvm::sort(names);
  return names;
}

Expected<HostTensor> SafetensorsReader::read(StringRef name) const {
  std::string dtype;
  std::vector<int64_t> shape, offsets;
  json::Path::Root root;
  json::ObjectMapper entry(*header.get(name), root);
  if (!entry || !entry.map("dtype", dtype) || !entry.map("shape", shape) ||
      !entry.map("data_offsets", offsets))
    return runError("its header is malformed: {}", toString(root.getError()));
  if (offsets.size() != 2 || offsets[0] < 0 || offsets[0] > offsets[1])
    return runError("its data_offsets are not a range");

  const ElementType *type = find_if(ElementType::all(), [&](const auto &known) {
    return dtype == known.safetensors;
  });
  if (type == ElementType::all().end())
    return runError("element type '{}' is not supported; convert it to a "
                    "float such as F32, a signed integer, U8 or bool",
                    dtype);
  return HostTensor::copy(data.slice(offsets[0], offsets[1]), *type, shape);
}

void writeSafetensors(const HostTensor &tensor, StringRef name,
                      raw_ostream &os) {
  json::Object entry{{"dtype", StringRef(tensor.type().safetensors)},
                     {"shape", json::Array(tensor.sizes())},
                     {"data_offsets", {0, tensor.bytes().size()}}};
  std::string header;
  raw_string_ostream(header)
      << json::Value(json::Object{{name, std::move(entry)}});
  header.resize(alignTo(header.size(), 8), ' ');
  support::endian::write<uint64_t>(os, header.size(), endianness::little);
  os << header << tensor.bytes();
}

} // namespace attn
