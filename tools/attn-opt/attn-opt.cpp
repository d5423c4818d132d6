// mlir-opt with the attn dialect, its passes and its pipelines.

#include "attn/Passes.h"
#include "attn/Pipelines.h"
#include "lib/Analysis/MatchLog.h"
#include "lib/Driver/GuardedParser.h"
#include "mlir/InitAllPasses.h"
#include "mlir/Support/FileUtilities.h"
#include "mlir/Support/ToolUtilities.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/ToolOutputFile.h"

using namespace mlir;

/// Upstream's driver offers no hook around its parser, so each piece of the
/// input has a trial first. Only a crash is reported from here.
static LogicalResult tryParsing(const llvm::MemoryBuffer &input,
                                const DialectRegistry &registry,
                                const MlirOptMainConfig &config) {
  auto tryPiece = [&](std::unique_ptr<llvm::MemoryBuffer> piece,
                      raw_ostream &) {
    MLIRContext context(registry, MLIRContext::Threading::DISABLED);
    context.allowUnregisteredDialects(config.shouldAllowUnregisteredDialects());
    llvm::SourceMgr sources;
    sources.AddNewSourceBuffer(
        llvm::MemoryBuffer::getMemBufferCopy(piece->getBuffer(),
                                             piece->getBufferIdentifier()),
        SMLoc());
    std::string messages;
    llvm::raw_string_ostream stream(messages);
    SourceMgrDiagnosticHandler printer(sources, &context, stream);
    Block block;
    AsmParserState definitions;
    if (attn::parseGuarded(sources, context, block, definitions) !=
        attn::ParseOutcome::Crashed)
      return success();
    llvm::errs() << messages;
    return failure();
  };
  return splitAndProcessBuffer(llvm::MemoryBuffer::getMemBuffer(input),
                               tryPiece, llvm::nulls(),
                               config.inputSplitMarker());
}

static LogicalResult run(StringRef inputPath, StringRef outputPath,
                         DialectRegistry &registry,
                         const MlirOptMainConfig &config) {
  std::string problem;
  std::unique_ptr<llvm::MemoryBuffer> input =
      openInputFile(inputPath, &problem);
  if (input && failed(tryParsing(*input, registry, config)))
    return failure();
  std::unique_ptr<llvm::ToolOutputFile> output =
      input ? openOutputFile(outputPath, &problem) : nullptr;
  if (!output) {
    llvm::errs() << problem << "\n";
    return failure();
  }
  if (failed(MlirOptMain(output->os(), std::move(input), registry, config)))
    return failure();
  output->keep();
  return success();
}

int main(int argc, char **argv) {
  DialectRegistry registry;
  attn::registerDialects(registry);
  registerAllPasses();
  attn::registerAttnPasses();
  attn::registerPipelines();
  attn::registerDebugOnly();
  auto [input, output] = registerAndParseCLIOptions(
      argc, argv, "attnc's optimizer driver\n", registry);
  MlirOptMainConfig config = MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return asMainReturnCode(MlirOptMain(argc, argv, input, output, registry));
  llvm::InitLLVM init(argc, argv);
  return asMainReturnCode(run(input, output, registry, config));
}
