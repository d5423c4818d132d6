#include "lib/Runner/Runner.h"

#include "lib/Runner/Accuracy.h"
#include "lib/Runner/Inputs.h"
#include "lib/Runner/Invocation.h"
#include "lib/Runner/Results.h"

#include "llvm/Support/FileSystem.h"

using namespace llvm;

namespace attn {

using Clock = std::chrono::steady_clock;
using Tensors = std::vector<HostTensor>;

enum class Baseline : uint8_t { Reference, Unfused };

/// Baselines run on this CPU, whatever the target.
static CompileOptions optionsFor(Baseline baseline, const RunOptions &options) {
  CompileOptions compile;
  compile.entry = options.compile.entry;
  compile.gradient = options.compile.gradient;
  compile.wrt = options.compile.wrt;
  compile.of = options.compile.of;
  compile.feeds = findInputNames(options.inputs);
  compile.reference = baseline == Baseline::Reference;
  compile.fuse = baseline != Baseline::Unfused;
  return compile;
}

static Expected<Tensors> runBaseline(Baseline baseline,
                                     const RunOptions &options,
                                     ArrayRef<HostTensor> inputs) {
  auto graph = Graph::load(options.graph, optionsFor(baseline, options));
  if (!graph)
    return graph.takeError();
  Expected<Kernel> kernel = std::move(*graph).jit();
  if (!kernel)
    return kernel.takeError();
  Device host;
  auto call = Invocation::prepare(*kernel, host, inputs, options.threads);
  if (!call)
    return call.takeError();
  if (Error error = call->run().takeError())
    return error;
  return std::move(*call).takeResults();
}

static Error check(const RunOptions &options, const Signature &signature,
                   ArrayRef<HostTensor> inputs, ArrayRef<HostTensor> results,
                   raw_ostream &os) {
  auto references = runBaseline(Baseline::Reference, options, inputs);
  if (!references)
    return references.takeError();

  Tensors unfused; // run only if the floor alone does not cover an error
  for (auto [index, spec, result, reference] :
       enumerate(signature.outputs, results, *references)) {
    double error = maxError(result, reference);
    double allowed = roundingFloor(reference);
    if (error > allowed) {
      if (unfused.empty())
        if (Error failure = runBaseline(Baseline::Unfused, options, inputs)
                                .moveInto(unfused))
          return failure;
      allowed = allowedError(unfused[index], reference);
    }
    std::string report =
        fmt::format("'{}' differs from the f64 reference by at most {:.3g} "
                    "(allowed: {:.3g})",
                    spec.name, error, allowed);
    if (error > allowed)
      return runError("check failed: {}", report);
    os << "check passed: " << report << "\n";
  }
  return Error::success();
}

/// Repeats the call at least five times, and for about a second. Returns JSON.
static Expected<std::string> benchmark(Invocation &call,
                                       Milliseconds compileTime) {
  std::vector<double> times;
  Clock::time_point deadline = Clock::now() + std::chrono::seconds(1);
  while (times.size() < 5 || (Clock::now() < deadline && times.size() < 1000)) {
    Expected<Milliseconds> time = call.run();
    if (!time)
      return time.takeError();
    times.push_back(time->count());
  }
  llvm::sort(times);
  return fmt::format(R"({{"compile_ms": {:.1f}, "min_ms": {:.6g}, )"
                     R"("median_ms": {:.6g}, "runs": {}}})"
                     "\n",
                     compileTime.count(), times.front(),
                     times[times.size() / 2], times.size());
}

static Error execute(const RunOptions &options, const Kernel &kernel,
                     Device &device, Tensors inputs, Milliseconds compileTime,
                     raw_ostream &os) {
  auto call = Invocation::prepare(kernel, device, inputs, options.threads);
  if (!call)
    return call.takeError();
  if (Error error = call->run().takeError())
    return error;
  std::string timings;
  if (options.benchmark)
    if (Error error = benchmark(*call, compileTime).moveInto(timings))
      return error;
  Expected<Tensors> results = std::move(*call).takeResults();
  if (!results)
    return results.takeError();

  const Signature &signature = kernel.signature();
  if (options.check)
    if (Error error = check(options, signature, inputs, *results, os))
      return error;
  inputs.clear(); // writing makes a copy of the results
  if (!options.outputDirectory.empty())
    if (Error error =
            writeResults(options.outputDirectory, signature.outputs, *results))
      return error;
  os << timings;
  return Error::success();
}

static Error checkOptions(const RunOptions &options) {
  if (options.graph.empty())
    return runError("no graph; use: attn-run GRAPH -i [NAME=]FILE... -o DIR");
  if (options.outputDirectory.empty() && !options.check && !options.benchmark)
    return runError("nothing to do; give -o DIR, --check or --benchmark");
  if (options.threads < 0)
    return runError("--threads={} is negative", options.threads);
  if (options.check && options.compile.reference)
    return runError("--check with --reference would compare the reference "
                    "with itself; give one of them");
  if (options.check &&
      (options.graph == "-" ||
       sys::fs::get_file_type(options.graph) == sys::fs::file_type::fifo_file))
    return runError("--check reads the graph again; give a file, not a pipe");
  return Error::success();
}

Error runGraph(const RunOptions &options, raw_ostream &os) {
  if (Error error = checkOptions(options))
    return error;
  CompileOptions compile = options.compile.reference
                               ? optionsFor(Baseline::Reference, options)
                               : options.compile;
  compile.feeds = findInputNames(options.inputs);
  Clock::time_point begin = Clock::now();
  Expected<Graph> graph = Graph::load(options.graph, compile);
  if (!graph)
    return graph.takeError();
  Milliseconds compileTime = Clock::now() - begin;
  if (graph->entries().size() > 1)
    return std::move(*graph).jit().takeError();

  // All that can be refused without compiling comes first.
  const Signature &signature = graph->entries().front();
  if (!options.outputDirectory.empty())
    if (Error error = checkResultDirectory(options.outputDirectory))
      return error;
  Expected<Tensors> inputs = bindInputs(signature, options.inputs);
  if (!inputs)
    return inputs.takeError();
  auto device = Device::open(compile.target);
  if (!device)
    return device.takeError();

  begin = Clock::now();
  Expected<Kernel> kernel = std::move(*graph).jit();
  if (!kernel)
    return kernel.takeError();
  compileTime += Clock::now() - begin;
  return execute(options, *kernel, **device, std::move(*inputs), compileTime,
                 os);
}

} // namespace attn
