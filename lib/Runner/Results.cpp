#include "lib/Runner/Results.h"

#include "lib/Driver/OutputFiles.h"
#include "lib/Runner/TensorFiles.h"

#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"

using namespace llvm;

namespace attn {

static std::string pathOf(StringRef directory, const TensorSpec &spec) {
  SmallString<128> path(directory);
  sys::path::append(
      path, spec.name + (spec.dtype == ATTN_BF16 ? ".safetensors" : ".npy"));
  return path.str().str();
}

static bool isFileName(StringRef name) {
  return !name.empty() && !name.contains('/') && !name.contains('\0') &&
         json::isUTF8(name);
}

Error checkResultPaths(StringRef directory, ArrayRef<TensorSpec> specs) {
  if (sys::fs::exists(directory) && !sys::fs::is_directory(directory))
    return runError("{}: -o takes a directory, and this is a file",
                    directory.str());
  StringSet<> seen;
  for (const TensorSpec &spec : specs) {
    if (!isFileName(spec.name)) {
      std::string escaped;
      raw_string_ostream(escaped).write_escaped(spec.name);
      return runError("result name '{}' cannot be a file name; change its "
                      "attn.name",
                      escaped);
    }
    if (!seen.insert(pathOf(directory, spec)).second)
      return runError("two results are named '{}'", spec.name);
  }
  return Error::success();
}

Error writeResults(StringRef directory, ArrayRef<TensorSpec> specs,
                   ArrayRef<HostTensor> results) {
  if (std::error_code error = sys::fs::create_directories(directory))
    return createFileError(directory, error);
  std::vector<OutputFile> files;
  for (auto [spec, tensor] : zip_equal(specs, results)) {
    files.push_back({.path = pathOf(directory, spec)});
    raw_string_ostream os(files.back().bytes);
    if (spec.dtype == ATTN_BF16)
      writeSafetensors(tensor, spec.name, os);
    else
      writeNpy(tensor, os);
  }
  return writeAllOrNone(files);
}

} // namespace attn
