#include "lib/Driver/OutputFiles.h"

#include "lib/Runtime/WeightFile.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Signals.h"

#include <fmt/format.h>

using namespace llvm;
using attn::OutputFile;

attn::SignalsHeld::SignalsHeld() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
}

attn::SignalsHeld::~SignalsHeld() {
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

bool attn::isStream(StringRef path) {
  bool isOther = false;
  return path == "-" || (!sys::fs::is_other(path, isOther) && isOther);
}

static std::error_code write(const std::string &path, const OutputFile &file) {
  std::error_code code;
  raw_fd_ostream stream(path, code);
  if (code)
    return code;
  stream << file.bytes;
  if (file.produce)
    file.produce(stream);
  stream.flush();
  code = stream.error();
  stream.clear_error();
  return code;
}

static Error cannotWrite(const OutputFile &file, StringRef reason) {
  return createStringError(
      fmt::format("cannot write '{}': {}", file.path, reason.str()));
}

Error attn::checkIsOurs(StringRef path, StringRef mark, size_t offset,
                        StringRef flag) {
  if (!sys::fs::is_regular_file(path))
    return Error::success();
  auto file = MemoryBuffer::getFile(path, /*IsText=*/false,
                                    /*RequiresNullTerminator=*/false);
  if (file && ((*file)->getBuffer().empty() ||
               (*file)->getBuffer().substr(offset).starts_with(mark)))
    return Error::success();
  return cannotWrite({path.str()},
                     "attn-compile did not write the file that is there; move "
                     "it, or choose another " +
                         flag.str());
}

Error attn::checkWeightPath(StringRef path, StringRef flag) {
  if (isStream(path))
    return createStringError(flag + " must name a file that can be mapped");
  // A model's folder often holds a file of the same name.
  return checkIsOurs(path, runtime::kWeightsMark,
                     offsetof(runtime::WeightFileStart, mark), flag);
}

/// One spelling for all the paths of a file that need not exist.
static std::string normalize(StringRef path) {
  SmallString<128> absolute(path), real;
  std::ignore = sys::fs::make_absolute(absolute);
  if (sys::fs::real_path(sys::path::parent_path(absolute), real))
    return path.str();
  sys::path::append(real, sys::path::filename(path));
  return std::string(real);
}

Error attn::writeAllOrNone(ArrayRef<OutputFile> files) {
  StringSet<> paths;
  for (const OutputFile &file : files) {
    if (!paths.insert(normalize(file.path)).second)
      return cannotWrite(file, "two outputs have that name");
    if (sys::fs::is_directory(file.path))
      return cannotWrite(file, "it is a folder");
  }
  // Streams come first, because their readers may keep us waiting.
  std::vector<std::pair<std::string, const OutputFile *>> staged;
  for (const OutputFile &file : files) {
    if (!isStream(file.path)) {
      SmallString<32> suffix;
      sys::fs::createUniquePath(".%%%%%%%%.tmp", suffix,
                                /*MakeAbsolute=*/false);
      // An interrupt must not wait for a large file, so those come next.
      staged.emplace(file.produce ? staged.begin() : staged.end(),
                     file.path + suffix.c_str(), &file);
    } else if (std::error_code code = write(file.path, file)) {
      return cannotWrite(file, code.message());
    }
  }

  std::optional<SignalsHeld> held;
  scope_exit cleanUp([&] {
    for (const auto &[temporary, file] : staged) {
      std::ignore = sys::fs::remove(temporary);
      sys::DontRemoveFileOnSignal(temporary);
    }
  });
  for (const auto &[temporary, file] : staged) {
    if (file->produce)
      sys::RemoveFileOnSignal(temporary);
    else if (!held)
      held.emplace();
    if (std::error_code code = write(temporary, *file))
      return cannotWrite(*file, code.message());
  }
  for (const auto &[temporary, file] : staged)
    if (std::error_code code = sys::fs::rename(temporary, file->path))
      return cannotWrite(*file, code.message());
  return Error::success();
}
