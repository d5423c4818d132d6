// Gives stock mlir-opt the attn dialect, its passes and its pipelines.

#include "attn/Passes.h"
#include "attn/Pipelines.h"
#include "mlir/Tools/Plugins/DialectPlugin.h"
#include "mlir/Tools/Plugins/PassPlugin.h"

#include <mutex>

static void registerPasses() {
  attn::registerAttnPasses();
  attn::registerPipelines();
}

/// Loading the dialect also registers the passes, so one flag is enough.
extern "C" mlir::DialectPluginLibraryInfo mlirGetDialectPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "Attn", ATTN_VERSION,
          [](mlir::DialectRegistry *registry) {
            attn::registerDialects(*registry);
            mlirGetPassPluginInfo().registerPassRegistryCallbacks();
          }};
}

extern "C" mlir::PassPluginLibraryInfo mlirGetPassPluginInfo() {
  return {MLIR_PLUGIN_API_VERSION, "Attn", ATTN_VERSION, [] {
            // A pipeline must not be registered twice.
            static std::once_flag once;
            std::call_once(once, registerPasses);
          }};
}
