#include "lib/Runner/Results.h"

#include "lib/Driver/OutputFiles.h"
#include "lib/Runner/TensorFiles.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

using namespace llvm;

namespace attn {

static std::string toText(StringRef name) {
  return json::isUTF8(name) ? name.str() : json::fixUTF8(name);
}

/// Exporters write names such as /layer/Relu_output_0.
static std::string toFileName(StringRef name) {
  // Leaves room in a file name's 255 bytes for suffixes.
  constexpr size_t kMostBytes = 215;
  std::string text = toText(StringRef(toText(name)).take_front(kMostBytes));
  std::ranges::replace_if(text, [](char c) { return c == '/' || !c; }, '_');
  return text.empty() ? "_" : text;
}

/// A result that can keep its name does, and the others give way.
static std::vector<std::string> chooseFileNames(ArrayRef<TensorSpec> specs) {
  StringSet<> taken;
  for (const TensorSpec &spec : specs)
    taken.insert(spec.name);
  std::vector<std::string> names;
  for (auto [index, spec] : enumerate(specs)) {
    std::string &name = names.emplace_back(toFileName(spec.name));
    while (name != spec.name && !taken.insert(name).second)
      name += fmt::format(".{}", index);
  }
  return names;
}

Error checkResultDirectory(StringRef directory) {
  if (sys::fs::exists(directory) && !sys::fs::is_directory(directory))
    return runError("{}: -o takes a directory, and this is a file",
                    directory.str());
  return Error::success();
}

Error writeResults(StringRef directory, ArrayRef<TensorSpec> specs,
                   ArrayRef<HostTensor> results) {
  if (std::error_code error = sys::fs::create_directories(directory))
    return createFileError(directory, error);
  std::vector<OutputFile> files;
  std::vector<std::string> names = chooseFileNames(specs);
  for (auto [spec, tensor, name] : zip_equal(specs, results, names)) {
    SmallString<128> path(directory);
    bool isNpy = tensor.type().isInNumPy();
    sys::path::append(path, name + (isNpy ? ".npy" : ".safetensors"));
    files.push_back({.path = std::string(path)});
    raw_string_ostream os(files.back().bytes);
    if (isNpy)
      writeNpy(tensor, os);
    else
      writeSafetensors(tensor, toText(spec.name), os);
  }
  return writeAllOrNone(files);
}

} // namespace attn
