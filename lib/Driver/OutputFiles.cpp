#include "lib/Driver/OutputFiles.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"

#include <fmt/format.h>

using namespace llvm;
using attn::OutputFile;

bool attn::isStream(StringRef path) {
  bool isOther = false;
  return path == "-" || (!sys::fs::is_other(path, isOther) && isOther);
}

static std::error_code write(const std::string &path, StringRef bytes) {
  std::error_code code;
  raw_fd_ostream stream(path, code);
  if (code)
    return code;
  stream << bytes;
  stream.flush();
  code = stream.error();
  stream.clear_error();
  return code;
}

static Error cannotWrite(const OutputFile &file, StringRef reason) {
  return createStringError(
      fmt::format("cannot write '{}': {}", file.path, reason.str()));
}

Error attn::writeAllOrNone(ArrayRef<OutputFile> files) {
  StringSet<> paths;
  std::vector<std::pair<std::string, const OutputFile *>> staged;
  scope_exit cleanUp([&] {
    for (const auto &[temporary, file] : staged)
      std::ignore = sys::fs::remove(temporary);
  });

  for (const OutputFile &file : files) {
    if (!paths.insert(file.path).second)
      return cannotWrite(file, "two outputs have that name");
    if (sys::fs::is_directory(file.path))
      return cannotWrite(file, "it is a folder");
    std::string path = file.path;
    if (!isStream(path)) {
      SmallString<32> suffix;
      sys::fs::createUniquePath(".%%%%%%%%.tmp", suffix,
                                /*MakeAbsolute=*/false);
      path += suffix.str();
      staged.emplace_back(path, &file);
    }
    if (std::error_code code = write(path, file.bytes))
      return cannotWrite(file, code.message());
  }
  for (const auto &[temporary, file] : staged)
    if (std::error_code code = sys::fs::rename(temporary, file->path))
      return cannotWrite(*file, code.message());
  return Error::success();
}
