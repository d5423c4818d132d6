// Prints an ONNX model as MLIR, before any pass has run.
#include "lib/Driver/Compiler.h"
#include "lib/Driver/GraphFile.h"
#include "lib/Driver/OutputFiles.h"
#include "lib/Frontend/Onnx/ImportOnnx.h"

#include "mlir/IR/AsmState.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"

using namespace llvm;
using namespace attn;

static Error translate(StringRef input, StringRef output) {
  if (sys::fs::equivalent(input, output))
    return createStringError("'" + output + "' would overwrite the model");
  Expected<std::unique_ptr<MemoryBuffer>> source = readSource(input);
  if (!source)
    return source.takeError();
  mlir::MLIRContext context(mlir::MLIRContext::Threading::DISABLED);
  GraphFile diagnostics(context, /*printRemarks=*/false, errs());
  mlir::OwningOpRef<mlir::ModuleOp> module = importOnnx(**source, context);
  if (!module)
    return diagnostics.takeError();
  std::string text;
  raw_string_ostream stream(text);
  module->print(stream);
  return writeAllOrNone({{output.str(), std::move(text)}});
}

int main(int argc, char **argv) {
  InitLLVM init(argc, argv);
  // Forget the flags that LLVM's libraries register.
  cl::ResetCommandLineParser();
  mlir::registerAsmPrinterCLOptions();
  cl::opt<bool> importOnnx("import-onnx", cl::Required,
                           cl::desc("Translate from ONNX to MLIR"));
  cl::opt<std::string> input(cl::Positional, cl::init("-"), cl::desc("MODEL"));
  cl::opt<std::string> output(
      "o", cl::init("-"), cl::value_desc("file"),
      cl::desc("Where to write; - (the default) is standard output"));
  cl::ParseCommandLineOptions(argc, argv, "Translates a model to MLIR.\n");
  if (Error error = translate(input, output)) {
    printError("attn-translate", std::move(error));
    return 1;
  }
  return 0;
}
