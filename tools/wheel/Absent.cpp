// What LLVM's archives refer to, and the wheel does without. None is exported.
#include "llvm/Plugins/PassPlugin.h"

#include <condition_variable>
#include <cstdint>
#include <random>

/// Only link-time optimisation asks for Polly.
llvm::PassPluginLibraryInfo getPollyPluginInfo() {
  return {LLVM_PLUGIN_API_VERSION, "Polly", "", [](llvm::PassBuilder &) {}};
}

// These two alone would ask for more than manylinux_2_34, which is RHEL 9.

/// LLVM names its temporary files by this.
extern "C" uint32_t arc4random() noexcept {
  return std::random_device("/dev/urandom")();
}

void std::condition_variable::wait(std::unique_lock<std::mutex> &lock) {
  pthread_cond_wait(native_handle(), lock.mutex()->native_handle());
}
