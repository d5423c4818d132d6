// mlir-opt with the attn dialect, its passes and its pipelines.

#include "attn/Passes.h"
#include "attn/Pipelines.h"
#include "mlir/InitAllPasses.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  attn::registerDialects(registry);
  mlir::registerAllPasses();
  attn::registerAttnPasses();
  attn::registerPipelines();
  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "attnc's optimizer driver\n", registry));
}
