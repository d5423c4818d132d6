#include "lib/Driver/KernelCache.h"

#include "lib/Driver/OutputFiles.h"
#include "llvm-c/Core.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/FileSystem.h"

#include <elf.h>
#include <fmt/format.h>

using namespace llvm;
using namespace attn;

/// The linker's name for the start of the binary that holds this code.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("hidden")]] const Elf64_Ehdr __ehdr_start;

namespace {

/// Hashes a list of fields so that no two lists give the same bytes.
class Hash {
public:
  void add(StringRef field) {
    state.update(fmt::format("{}:", field.size()));
    state.update(field);
  }
  std::string hex() { return toHex(state.final(), /*LowerCase=*/true); }

private:
  BLAKE3 state;
};

} // namespace

/// The notes of this binary hold its build ID, which changes with every edit of
/// the compiler, as a version number does not. They are read from memory,
/// because an upgrade may have replaced the file.
static void addCompiler(Hash &hash) {
  const char *base = reinterpret_cast<const char *>(&__ehdr_start);
  for (const Elf64_Phdr &segment : ArrayRef(
           reinterpret_cast<const Elf64_Phdr *>(base + __ehdr_start.e_phoff),
           __ehdr_start.e_phnum))
    if (segment.p_type == PT_NOTE)
      hash.add({base + segment.p_offset, segment.p_filesz});
  unsigned major = 0, minor = 0, patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  hash.add(fmt::format("{}.{}.{}", major, minor, patch));
}

/// The parsed graph, without locations: neither a comment nor the file's name
/// changes a kernel, and weights in other files do.
static void addGraph(Hash &hash, mlir::ModuleOp graph) {
  std::string text;
  raw_string_ostream stream(text);
  graph->print(stream, mlir::OpPrintingFlags().printGenericOpForm());
  hash.add(text);
}

CacheEntry::CacheEntry(const CompileOptions &options, const Target &target,
                       mlir::ModuleOp graph, const Signature &signature)
    : folder(options.cache) {
  Hash hash;
  addCompiler(hash);
  addGraph(hash, graph);
  for (const std::string &field :
       {signature.name, options.target, target.triple, target.cpu,
        target.features, options.schedule,
        fmt::format("{} {} {}", options.requireFusion, options.reference,
                    options.fuse)})
    hash.add(field);
  key = hash.hex();
  path = fmt::format("{}/{}.kernel", folder, key);
}

/// Covers the key too, so that a file under another's name counts as damaged.
std::string CacheEntry::checksum(StringRef object) const {
  Hash hash;
  hash.add(key);
  hash.add(object);
  return hash.hex();
}

std::optional<std::string> CacheEntry::read() const {
  // A volatile file is copied and not mapped, so what is checked is what runs.
  auto file = MemoryBuffer::getFile(path, /*IsText=*/false,
                                    /*RequiresNullTerminator=*/true,
                                    /*IsVolatile=*/true);
  if (!file)
    return std::nullopt;
  auto [expected, object] = (*file)->getBuffer().split('\n');
  if (expected != checksum(object))
    return std::nullopt;
  return object.str();
}

Error CacheEntry::write(StringRef object) const {
  // Whoever can write to the folder can choose the code that we run.
  if (std::error_code code = sys::fs::create_directories(
          folder, /*IgnoreExisting=*/true, sys::fs::owner_all))
    return createFileError(folder, code);
  return writeAllOrNone({{path, checksum(object) + "\n" + object.str()}});
}
