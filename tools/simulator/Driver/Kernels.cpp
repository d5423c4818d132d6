//===- Kernels.cpp - Driver calls that load and launch kernels ------------===//

#include "Driver/Device.h"
#include "Machine/Launch.h"
#include "PTX/Parser.h"

#include <cstring>

using namespace sim;

DRIVER_API cuModuleLoadData(Module **loaded, const char *image) {
  return withContext(Result::InvalidPtx, [&](Device &device) {
    if (std::string_view(image).starts_with("\177ELF"))
      fail("only PTX is simulated, and this is a cubin");
    Module module = parseModule(image, device.memory);
    Target target = module.target;
    if (target.specific ? target.version != device.chip.version
                        : target.version > device.chip.version)
      fail("PTX for sm_{}{} does not run on sm_{}", target.version,
           target.specific ? "a" : "", device.chip.version);
    *loaded = &device.modules.emplace_back(std::move(module));
  });
}

DRIVER_API cuModuleUnload(Module *module) {
  return withContext(Result::InvalidValue, [&](Device &device) {
    if (!device.modules.remove_if([&](Module &m) { return &m == module; }))
      fail("cuModuleUnload: not a module");
  });
}

DRIVER_API cuModuleGetFunction(Kernel **kernel, Module *module,
                               const char *name) {
  return withContext(Result::NotFound, [&](Device &) {
    auto found = module->kernels.find(name);
    if (found == module->kernels.end())
      fail("the module has no kernel '{}'", name);
    *kernel = &found->second;
  });
}

DRIVER_API cuFuncSetAttribute(Kernel *kernel, int attribute, int value) {
  constexpr int maxDynamicSharedSize = 8, preferredSharedCarveout = 9;
  return withContext(Result::InvalidValue, [&](Device &device) {
    if (attribute == preferredSharedCarveout)
      return;
    if (attribute != maxDynamicSharedSize)
      fail("function attribute {} is not simulated", attribute);
    int64_t total = int64_t{value} + kernel->staticSharedBytes;
    if (value < 0 || total > device.chip.sharedLimit)
      fail("kernel '{}' asks for {} bytes of shared memory; sm_{} has {}",
           kernel->name, total, device.chip.version, device.chip.sharedLimit);
    kernel->dynamicSharedLimit = value;
  });
}

static bool isWithin(Dim3 dim, Dim3 limit) {
  return dim.count() != 0 && dim.x <= limit.x && dim.y <= limit.y &&
         dim.z <= limit.z;
}

static void checkLimits(const Kernel &kernel, Dim3 grid, Dim3 threads,
                        uint32_t sharedBytes) {
  constexpr uint32_t maxParameterBytes = 4096;
  auto refuse = [&](const char *what, Dim3 dim) {
    fail("kernel '{}' cannot have a {} of ({}, {}, {})", kernel.name, what,
         dim.x, dim.y, dim.z);
  };
  if (!isWithin(grid, {INT32_MAX, UINT16_MAX, UINT16_MAX}))
    refuse("grid", grid);
  if (!isWithin(threads, {maxThreadsPerBlock, maxThreadsPerBlock, 64}) ||
      threads.count() > maxThreadsPerBlock ||
      threads.count() > kernel.maxThreads.value_or(threads).count() ||
      threads != kernel.requiredThreads.value_or(threads))
    refuse("block", threads);
  int64_t limit = int64_t{defaultSharedLimit} - kernel.staticSharedBytes;
  if (kernel.dynamicSharedLimit)
    limit = *kernel.dynamicSharedLimit;
  if (sharedBytes > limit)
    fail("kernel '{}' may have {} bytes of dynamic shared memory, not {}",
         kernel.name, limit, sharedBytes);
  if (kernel.parameterBytes > maxParameterBytes)
    fail("kernel '{}' has {} bytes of parameters; the limit is {}", kernel.name,
         kernel.parameterBytes, maxParameterBytes);
}

static std::vector<std::byte> packParameters(const Kernel &kernel,
                                             void **values) {
  std::vector<std::byte> bytes(kernel.parameterBytes);
  for (auto [offset, size] : kernel.parameters)
    std::memcpy(bytes.data() + offset, *values++, size);
  return bytes;
}

DRIVER_API cuLaunchKernel(Kernel *kernel, unsigned gridX, unsigned gridY,
                          unsigned gridZ, unsigned blockX, unsigned blockY,
                          unsigned blockZ, unsigned sharedBytes, Stream *stream,
                          void **parameters, void **extra) {
  Dim3 grid{gridX, gridY, gridZ}, threads{blockX, blockY, blockZ};
  Result result = withContext(Result::InvalidValue, [&](Device &) {
    if (extra != nullptr || (!parameters && !kernel->parameters.empty()))
      fail("cuLaunchKernel: parameters must be passed in kernelParams");
    checkLimits(*kernel, grid, threads, sharedBytes);
  });
  if (result != Result::Success)
    return result;

  std::vector<std::byte> packed = packParameters(*kernel, parameters);
  return enqueue(stream, Result::LaunchFailed, [=](Device &device) {
    Traffic traffic;
    bool reports = !device.reportPath.empty();
    Launch launch{.kernel = *kernel,
                  .memory = device.memory,
                  .grid = grid,
                  .threads = threads,
                  .dynamicSharedBytes = sharedBytes,
                  .parameters = packed,
                  .traffic = reports ? &traffic : nullptr};
    // Each launch has its own order, so a repeated run is a different test.
    launch.run(device.seed++);
    if (reports)
      traffic.append(device.reportPath, *kernel);
  });
}
