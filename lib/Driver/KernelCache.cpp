#include "lib/Driver/KernelCache.h"

#include "lib/Driver/OutputFiles.h"
#include "lib/Emit/WeightStore.h"
#include "llvm-c/Core.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/CheckedArithmetic.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"

#include <fmt/format.h>
#include <link.h>
#include <utime.h>

using namespace llvm;
using namespace attn;

static constexpr StringLiteral kExtension = ".kernel";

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

Expected<uint64_t> attn::getCacheLimit() {
  std::string setting = sys::Process::GetEnv("ATTNC_CACHE_SIZE").value_or("");
  StringRef text = setting.empty() ? StringRef("1G") : setting;
  size_t unit = StringRef("KMGT").find(toUpper(text.back()));
  unsigned power = unit == StringRef::npos ? 0 : unit + 1;
  uint64_t count = 0;
  if (!text.drop_back(power > 0).getAsInteger(10, count))
    if (auto bytes = checkedMulUnsigned(count, uint64_t{1} << 10 * power))
      return *bytes;
  return createStringError(
      fmt::format("ATTNC_CACHE_SIZE is '{}'; expected a whole number of bytes, "
                  "or of K, M, G or T, such as 500M",
                  setting));
}

/// Hashes the notes of `binary`, if it is the one that holds this code.
static int addOwnNotes(dl_phdr_info *binary, size_t, void *hash) {
  ArrayRef segments(binary->dlpi_phdr, binary->dlpi_phnum);
  uintptr_t here = reinterpret_cast<uintptr_t>(addOwnNotes) - binary->dlpi_addr;
  if (none_of(segments, [&](const Elf64_Phdr &segment) {
        return here - segment.p_vaddr < segment.p_memsz;
      }))
    return 0;
  for (const Elf64_Phdr &segment : segments)
    if (segment.p_type == PT_NOTE)
      static_cast<Hash *>(hash)->add(
          // NOLINTNEXTLINE(performance-no-int-to-ptr)
          {reinterpret_cast<const char *>(binary->dlpi_addr + segment.p_vaddr),
           segment.p_filesz});
  return 1;
}

/// The notes hold the build ID, which changes with every edit of the compiler,
/// as a version number does not. They are read from memory, because an upgrade
/// may have replaced the file.
static void addCompiler(Hash &hash) {
  dl_iterate_phdr(addOwnNotes, &hash);
  unsigned major = 0, minor = 0, patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  hash.add(fmt::format("{}.{}.{}", major, minor, patch));
}

/// The parsed graph, without locations: neither a comment nor the file's name
/// changes a kernel, and weights in other files do.
static void addGraph(Hash &hash, mlir::ModuleOp graph) {
  std::string text;
  raw_string_ostream stream(text);
  // A local scope leaves out the resources, whose text would fill the memory.
  graph->print(stream,
               mlir::OpPrintingFlags().printGenericOpForm().useLocalScope());
  hash.add(text);
  graph->walk([&](mlir::Operation *op) {
    op->getAttrDictionary().walk([&](mlir::DenseResourceElementsAttr weight) {
      for (ArrayRef<char> rest = weight.getData(); !rest.empty();) {
        ArrayRef<char> piece = rest.take_front(kPieceBytes);
        hash.add({piece.data(), piece.size()});
        dropPages(op->getContext(), piece);
        rest = rest.drop_front(piece.size());
      }
    });
  });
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
        fmt::format("{} {} {} {}", options.requireFusion, options.reference,
                    options.fuse, options.weightFile.empty())})
    hash.add(field);
  key = hash.hex();
  path = folder + "/" + key + kExtension.str();
}

/// Covers the key too, so that a file under another's name counts as damaged.
std::string CacheEntry::checksum(StringRef contents) const {
  Hash hash;
  hash.add(key);
  hash.add(contents);
  return hash.hex();
}

std::optional<std::vector<std::string>> CacheEntry::read() const {
  // A volatile file is copied and not mapped, so what is checked is what runs.
  auto file = MemoryBuffer::getFile(path, /*IsText=*/false,
                                    /*RequiresNullTerminator=*/true,
                                    /*IsVolatile=*/true);
  if (!file)
    return std::nullopt;
  auto [expected, contents] = (*file)->getBuffer().split('\n');
  if (expected != checksum(contents))
    return std::nullopt;
  std::vector<std::string> objects;
  for (size_t size = 0;
       !contents.consumeInteger(10, size) && contents.consume_front(":");
       contents = contents.substr(size))
    objects.emplace_back(contents.take_front(size));
  // A cache that we may only read is still of use.
  std::ignore = utime(path.c_str(), nullptr);
  return objects;
}

/// LLVM's own pruning goes by access times, which few file systems keep, and
/// may take a file that another process is still writing. Here the worst that
/// another process can do is to delete a file first.
void CacheEntry::evictOthers(uint64_t room) const {
  std::vector<std::tuple<sys::TimePoint<>, std::string, uint64_t>> entries;
  std::error_code code;
  for (sys::fs::directory_iterator file(folder, code), end;
       file != end && !code; file.increment(code)) {
    StringRef name = sys::path::filename(file->path());
    if (!name.consume_back(kExtension) || name == key ||
        name.size() != key.size() || !all_of(name, isHexDigit))
      continue;
    if (ErrorOr<sys::fs::basic_file_status> status = file->status())
      entries.emplace_back(status->getLastModificationTime(), file->path(),
                           status->getSize());
  }
  sort(entries, std::greater());
  uint64_t total = 0;
  for (const auto &[used, entry, bytes] : entries) {
    total += bytes;
    if (total > room)
      std::ignore = sys::fs::remove(entry);
  }
}

Error CacheEntry::write(ArrayRef<std::string> objects, uint64_t limit) const {
  std::string contents;
  for (const std::string &object : objects)
    contents.append(fmt::format("{}:", object.size())).append(object);
  contents.insert(0, checksum(contents) + "\n");
  uint64_t bytes = contents.size();
  if (bytes > limit) {
    evictOthers(limit);
    return Error::success();
  }
  // Whoever can write to the folder can choose the code that we run.
  if (std::error_code code = sys::fs::create_directories(
          folder, /*IgnoreExisting=*/true, sys::fs::owner_all))
    return createFileError(folder, code);
  Error error = writeAllOrNone({{path, std::move(contents)}});
  // Afterwards, so that the last of several writers sees what all wrote.
  evictOthers(limit - bytes);
  return error;
}
