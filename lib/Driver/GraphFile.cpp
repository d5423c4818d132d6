#include "lib/Driver/GraphFile.h"
#include "lib/Driver/GuardedParser.h"
#include "lib/Emit/WeightStore.h"
#include "lib/Frontend/Onnx/ImportOnnx.h"
#include "lib/Target/KernelABI.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Parser/Parser.h"
#include "llvm/Support/ConvertUTF.h"

#include <fmt/format.h>

using namespace mlir;
using namespace attn;

char LocatedError::ID;

GraphFile::GraphFile(MLIRContext &context, bool printRemarks,
                     raw_ostream &notes)
    : context(context), printer(sources, &context, stream),
      handler(&context, [this](Diagnostic &diagnostic) { report(diagnostic); }),
      printRemarks(printRemarks), notes(notes) {
  context.printOpOnDiagnostic(false);
}

void GraphFile::print(Diagnostic &diagnostic) {
  // The file as a whole is on line 0, and so are the named nodes of a model.
  Location location = diagnostic.getLocation();
  auto place = location->findInstanceOf<FileLineColLoc>();
  if (!place || place.getLine() != 0)
    return printer.emitDiagnostic(location, diagnostic.str(),
                                  diagnostic.getSeverity());
  constexpr StringLiteral kSeverities[] = {"note", "warning", "error",
                                           "remark"};
  stream << place.getFilename().getValue() << ": "
         << kSeverities[llvm::to_underlying(diagnostic.getSeverity())] << ": ";
  if (auto node = location->findInstanceOf<NameLoc>())
    stream << node.getName().getValue() << ": ";
  stream << diagnostic << "\n";
}

void GraphFile::report(Diagnostic &diagnostic) {
  DiagnosticSeverity severity = diagnostic.getSeverity();
  if (severity == DiagnosticSeverity::Remark && !printRemarks)
    return;
  print(diagnostic);
  for (Diagnostic &note : diagnostic.getNotes())
    print(note);

  if (severity == DiagnosticSeverity::Error)
    errors += text;
  else
    notes << text;
  text.clear();
}

llvm::Error GraphFile::takeError() {
  if (errors.empty())
    return llvm::createStringError("compilation failed without a diagnostic");
  return llvm::make_error<LocatedError>(
      StringRef(std::exchange(errors, {})).rtrim());
}

std::unique_ptr<llvm::MemoryBuffer>
attn::decodeText(std::unique_ptr<llvm::MemoryBuffer> file) {
  StringRef bytes = file->getBuffer();
  ArrayRef<char> array(bytes.data(), bytes.size());
  std::string converted;
  if (llvm::hasUTF16ByteOrderMark(array) &&
      llvm::convertUTF16ToUTF8String(array, converted))
    bytes = converted;
  else if (!bytes.consume_front("\xEF\xBB\xBF"))
    return file;
  return llvm::MemoryBuffer::getMemBufferCopy(bytes,
                                              file->getBufferIdentifier());
}

/// Refuses what the parser would answer with binary noise, or would overflow
/// its stack on.
static llvm::Error checkText(const llvm::MemoryBuffer &file) {
  constexpr int kMaxDepth = 500;
  std::string name = file.getBufferIdentifier().str();
  if (file.getBuffer().contains('\0'))
    return llvm::createStringError(
        fmt::format("'{}' is neither MLIR text nor MLIR bytecode", name));
  int depth = 0;
  for (char c : file.getBuffer()) {
    depth +=
        (c == '(' || c == '[' || c == '{') - (c == ')' || c == ']' || c == '}');
    if (depth > kMaxDepth)
      return llvm::createStringError(fmt::format(
          "'{}' nests brackets more than {} deep", name, kMaxDepth));
  }
  return llvm::Error::success();
}

static void nameArguments(func::FuncOp function, const AsmParserState &source) {
  const AsmParserState::BlockDefinition *block =
      function.isExternal() ? nullptr : source.getBlockDef(&function.front());
  if (!block)
    return;
  for (auto [index, argument] : llvm::enumerate(block->arguments)) {
    const char *start = argument.loc.Start.getPointer();
    StringRef name =
        StringRef(start, argument.loc.End.getPointer() - start).drop_front();
    if (!name.empty() && !llvm::isDigit(name.front()) &&
        !function.getArgAttr(index, kNameAttr))
      function.setArgAttr(index, kNameAttr,
                          StringAttr::get(function.getContext(), name));
  }
}

OwningOpRef<ModuleOp> GraphFile::parse() {
  const llvm::MemoryBuffer &file =
      *sources.getMemoryBuffer(sources.getMainFileID());
  Block block;
  AsmParserState source;
  if (parseGuarded(sources, context, block, source) != ParseOutcome::Parsed)
    return nullptr;
  block.walk([&](func::FuncOp function) { nameArguments(function, source); });
  return mlir::detail::constructContainerOpForParserIfNecessary<ModuleOp>(
      &block, &context,
      FileLineColLoc::get(&context, file.getBufferIdentifier(), 0, 0));
}

llvm::Expected<OwningOpRef<ModuleOp>>
GraphFile::read(std::unique_ptr<llvm::MemoryBuffer> file,
                ArrayRef<std::string> feeds) {
  if (isOnnx(*file)) {
    file = keepFile(&context, std::move(file));
    if (OwningOpRef<ModuleOp> module = importOnnx(*file, context, feeds))
      return module;
    return takeError();
  }
  std::unique_ptr<llvm::MemoryBuffer> source = decodeText(std::move(file));
  if (!isBytecode(*source))
    if (llvm::Error error = checkText(*source))
      return error;
  sources.AddNewSourceBuffer(std::move(source), SMLoc());
  if (OwningOpRef<ModuleOp> module = parse())
    return module;
  return takeError();
}
