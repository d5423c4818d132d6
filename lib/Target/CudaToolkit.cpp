#include "lib/Target/CudaToolkit.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Program.h"

using namespace llvm;

namespace attn {

StringRef getEmbeddedPtx(mlir::ModuleOp module) {
  auto global = module.lookupSymbol<mlir::LLVM::GlobalOp>(kPtxName);
  return cast<mlir::StringAttr>(global.getValueAttr()).getValue().drop_back();
}

namespace {

/// A temporary file.
class Scratch {
public:
  Error create(StringRef contents = "") {
    if (auto error = sys::fs::createTemporaryFile("attn", "", path))
      return createFileError(path, error);
    remover.setFile(path);
    return writeToOutput(path, [&](raw_ostream &stream) {
      stream << contents;
      return Error::success();
    });
  }
  Expected<std::string> read() const {
    ErrorOr<std::unique_ptr<MemoryBuffer>> bytes = MemoryBuffer::getFile(path);
    if (!bytes)
      return createFileError(path, bytes.getError());
    return (*bytes)->getBuffer().str();
  }

  SmallString<128> path;

private:
  FileRemover remover;
};

} // namespace

Expected<std::string> assemble(StringRef ptx, const Chip &chip,
                               std::string *log) {
  ErrorOr<std::string> ptxas = sys::findProgramByName("ptxas");
  if (!ptxas)
    return createStringError("a cubin needs the CUDA Toolkit's ptxas on the "
                             "PATH; --emit=ptx, obj and so do not");
  Scratch source, cubin, notes;
  if (Error error = joinErrors(source.create(ptx),
                               joinErrors(cubin.create(), notes.create())))
    return error;
  SmallVector<StringRef> command = {*ptxas,      "-arch", chip.name,
                                    source.path, "-o",    cubin.path};
  SmallVector<std::optional<StringRef>> streams;
  if (log) {
    command.push_back("-v");
    streams = {"", notes.path.str(), notes.path.str()};
  }
  if (sys::ExecuteAndWait(*ptxas, command, std::nullopt, streams) != 0)
    return createStringError(*ptxas + " could not assemble for " + chip.name);
  if (log)
    if (Error error = notes.read().moveInto(*log))
      return error;
  return cubin.read();
}

Expected<std::string> disassemble(StringRef cubin) {
  ErrorOr<std::string> nvdisasm = sys::findProgramByName("nvdisasm");
  if (!nvdisasm)
    return createStringError("the CUDA Toolkit's nvdisasm is not on the PATH");
  Scratch source, text;
  if (Error error = joinErrors(source.create(cubin), text.create()))
    return error;
  if (sys::ExecuteAndWait(*nvdisasm, {*nvdisasm, "-c", "-ndf", source.path},
                          std::nullopt, {"", text.path.str(), ""}) != 0)
    return createStringError(*nvdisasm + " could not read what ptxas wrote");
  return text.read();
}

} // namespace attn
