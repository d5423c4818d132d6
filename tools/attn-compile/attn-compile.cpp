// Compiles a graph ahead of time, or prints it at one of the stages on the way.
#include "lib/Driver/Compiler.h"
#include "lib/Driver/Header.h"
#include "lib/Driver/Linker.h"
#include "lib/Driver/OutputFiles.h"
#include "lib/Driver/ScheduleFile.h"
#include "lib/Runner/Tuner.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/CrashRecoveryContext.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/Path.h"

#include <fmt/format.h>

using namespace llvm;
using namespace attn;

namespace {

/// One value of --emit.
struct Product {
  StringRef name;
  /// The extension that selects it when --emit is absent.
  StringRef extension;
  Format format;

  bool hasHeader() const { return format == Format::Object; }
  bool isHostCode() const {
    return is_contained({Format::LLVM, Format::Assembly, Format::Object},
                        format);
  }
};

constexpr Product kProducts[] = {
    {"graph", "", Format::Graph},       {"fused", "", Format::Fused},
    {"tiled", "", Format::Tiled},       {"vector", "", Format::Vector},
    {"llvm", ".ll", Format::LLVM},      {"asm", ".s", Format::Assembly},
    {"obj", ".o", Format::Object},      {"so", ".so", Format::Object},
    {"nvvm", "", Format::Vector},       {"ptx", ".ptx", Format::Ptx},
    {"cubin", ".cubin", Format::Cubin}, {"hpp", ".hpp", Format::Wrapper},
    {"dot", ".dot", Format::Dot},
};

struct Request {
  std::string input, output, emit, weights;
  CompileOptions options;
  bool explain, tune;
  Question question;
  /// For --tune.
  std::vector<std::string> tensors;
  int threads;
};

} // namespace

static std::string listProducts() {
  return join(map_range(kProducts, [](const Product &p) { return p.name; }),
              "|");
}

static Expected<Product> chooseProduct(StringRef emit, StringRef output) {
  StringRef extension = sys::path::extension(output);
  for (const Product &product : kProducts)
    if (emit.empty() ? !extension.empty() && extension == product.extension
                     : emit == product.name)
      return product;
  if (emit.empty())
    return createStringError(
        fmt::format("cannot tell what to write to '{}'; add --emit={}",
                    output.str(), listProducts()));
  return createStringError(fmt::format("unknown --emit '{}'; choose from {}",
                                       emit.str(), listProducts()));
}

static std::string beside(StringRef output, StringRef extension) {
  SmallString<128> path(output);
  sys::path::replace_extension(path, extension);
  return std::string(path);
}

static void warnOfRenamedKernels(ArrayRef<Signature> kernels) {
  for (const Signature &kernel : kernels)
    if (kernel.identifier != kernel.name)
      fmt::print(stderr,
                 "attn-compile: warning: '{}' cannot name a C function, so the "
                 "kernel is named '{}'\n",
                 kernel.name, kernel.identifier);
}

static Error checkFlags(const Request &request) {
  const Question &question = request.question;
  if (!request.explain && !request.tune &&
      !(question.lengths + question.inputs).empty())
    return createStringError("--lengths and --inputs go with --explain or "
                             "--tune; a kernel serves every size");
  if (!request.tune && (!request.tensors.empty() || request.threads))
    return createStringError("-i and --threads go with --tune");
  if (request.threads < 0)
    return createStringError("--threads is negative");
  if (request.tune && !request.options.gradient.empty())
    return createStringError("tune without --gradient, and give the schedule "
                             "that is saved to --schedule");
  if (request.tune && request.options.reference)
    return createStringError("the reference has no schedule to tune");
  bool onlyExplains = request.explain && !request.tune && request.emit.empty();
  if (request.input.empty() || (request.output.empty() && !onlyExplains))
    return createStringError("expected a graph and an output, as in "
                             "'attn-compile graph.mlir -o kernel.so'");
  return Error::success();
}

/// What to write besides a tuned schedule, if anything.
static Expected<std::optional<Product>> chooseProduct(const Request &request) {
  StringRef output = request.output;
  if (output.empty())
    return std::nullopt;
  Expected<Product> product = chooseProduct(request.emit, output);
  if (product || !request.tune || !request.emit.empty())
    return product;
  consumeError(product.takeError());
  return std::nullopt;
}

static Error checkFilesBeside(const Request &request, const Product &product) {
  if (isStream(request.output))
    return Error::success();
  if (request.tune)
    if (Error error =
            checkIsOurs(beside(request.output, ".schedule"), kTunedMark))
      return error;
  return product.hasHeader()
             ? checkIsOurs(beside(request.output, ".h"), kHeaderMark)
             : Error::success();
}

static Error checkWeightFile(StringRef path,
                             const std::optional<Product> &product) {
  if (!product ||
      !(product->isHostCode() || product->format == Format::Wrapper))
    return createStringError(
        "--weights goes with --emit=obj, so, llvm, asm or hpp");
  return checkWeightPath(path, "--weights");
}

static Expected<std::string> emit(Graph graph, const Product &product) {
  if (product.name != "so")
    return std::move(graph).emit(product.format);
  Expected<std::vector<std::string>> objects = std::move(graph).emitObjects();
  if (!objects)
    return objects.takeError();
  return linkSharedLibrary(*objects);
}

static Error addProduct(std::vector<OutputFile> &files, Graph graph,
                        const Product &product, const Request &request) {
  std::vector<Signature> kernels = graph.entries();
  if (!request.weights.empty() && product.isHostCode())
    files.push_back(
        {.path = request.weights, .produce = graph.getWeightWriter()});
  Expected<std::string> bytes = emit(std::move(graph), product);
  if (!bytes)
    return bytes.takeError();
  files.push_back({request.output, std::move(*bytes)});
  if (product.hasHeader() && !isStream(request.output)) {
    warnOfRenamedKernels(kernels);
    files.push_back({beside(request.output, ".h"),
                     createHeader(kernels, request.options.target)});
  }
  return Error::success();
}

static Error compile(const Request &request) {
  if (Error error = checkFlags(request))
    return error;
  Expected<std::optional<Product>> product = chooseProduct(request);
  if (!product)
    return product.takeError();
  if (*product)
    if (Error error = checkFilesBeside(request, **product))
      return error;
  if (!request.weights.empty())
    if (Error error = checkWeightFile(request.weights, *product))
      return error;
  Expected<std::unique_ptr<MemoryBuffer>> source = readSource(request.input);
  if (!source)
    return source.takeError();

  std::vector<OutputFile> files;
  CompileOptions options = request.options;
  if (request.tune) {
    Expected<Tuned> tuned = tune(
        **source, {options, request.question, request.tensors, request.threads},
        errs());
    if (!tuned)
      return tuned.takeError();
    options.schedule = tuned->schedule;
    std::string text = formatSchedule(tuned->summary, tuned->schedule);
    if (!*product)
      files.push_back({request.output, text});
    else if (!isStream(request.output))
      files.push_back({beside(request.output, ".schedule"), text});
  }

  options.weightFile = request.weights;
  Expected<Graph> graph = Graph::parse(std::move(*source), options);
  if (!graph)
    return graph.takeError();
  for (const std::string &name : options.feeds)
    if (none_of(graph->entries().front().inputs,
                [&](const TensorSpec &input) { return input.name == name; }))
      return createStringError(
          fmt::format("--feed: no input is named '{}'", name));
  if (request.explain) {
    Expected<std::string> text = graph->explain(request.question);
    if (!text)
      return text.takeError();
    (request.output == "-" ? errs() : outs()) << *text;
  }
  if (*product)
    if (Error error = addProduct(files, std::move(*graph), **product, request))
      return error;
  for (const OutputFile &file : files)
    if (sys::fs::equivalent(file.path, request.input))
      return createStringError(
          fmt::format("'{}' would overwrite the graph", file.path));
  return writeAllOrNone(files);
}

static Request parseFlags(int argc, char **argv) {
  // Forget the flags that LLVM's libraries register, and afterwards our own,
  // since the linker registers some of the same names.
  cl::ResetCommandLineParser();
  cl::OptionCategory category("Compiler options");
  cl::cat ours(category);
  std::string emitHelp =
      "What to write: " + listProducts() + " (default: from the extension)";

  using Text = cl::opt<std::string>;
  using Switch = cl::opt<bool>;
  Text input(cl::Positional, ours, cl::desc("GRAPH"));
  Text output("o", ours, cl::value_desc("file"),
              cl::desc("Where to write; - is standard output"));
  Text emit("emit", ours, cl::value_desc("form"), cl::desc(emitHelp));
  Text weights("weights", ours, cl::value_desc("file"),
               cl::desc("Write the weights to this safetensors file, which "
                        "the kernel maps (default: link them in)"));
  Text target("target", ours, cl::init("cpu"), cl::value_desc("name"),
              cl::desc("cpu (the default), or an NVIDIA chip such as sm_80"));
  Text mcpu("mcpu", ours, cl::value_desc("name"),
            cl::desc("The CPU to compile for (default: this one), or a list to "
                     "choose from at run time"));
  Text mtriple("mtriple", ours, cl::value_desc("triple"),
               cl::desc("x86_64-linux-gnu or aarch64-linux-gnu"));
  Text entry("entry", ours, cl::value_desc("name"),
             cl::desc("The function to compile (default: every public one)"));
  Text name("name", ours, cl::value_desc("name"),
            cl::desc("The function's name in C (default: the graph's own)"));
  Text prefix("prefix", ours, cl::value_desc("text"),
              cl::desc("Put this before the name of every symbol"));
  Text schedule("schedule", ours, cl::value_desc("fields or file"),
                cl::desc("Override the schedule of fused kernels"));
  cl::list<std::string> feeds(
      "feed", ours, cl::value_desc("name"),
      cl::desc("An ONNX input whose default value calls replace; may repeat"));
  Text gradient("gradient", ours, cl::ValueOptional, cl::value_desc("part"),
                cl::desc("Compile a forward and a backward function, or with "
                         "=forward, =backward or =joint one function"));
  cl::list<std::string> wrt(
      "wrt", ours, cl::CommaSeparated, cl::value_desc("names"),
      cl::desc("The arguments that get gradients (default: all floats)"));
  cl::list<std::string> of(
      "of", ours, cl::CommaSeparated, cl::value_desc("names"),
      cl::desc("The results that have cotangents (default: all floats)"));
  Switch tune("tune", ours,
              cl::desc("Time schedules for one call, and save the fastest"));
  cl::list<std::string> tensors(
      "i", ours, cl::value_desc("name=file"),
      cl::desc("For --tune: an input that is not to be made up; may repeat"));
  cl::opt<int> threads("threads", ours,
                       cl::desc("For --tune: CPU threads (default: all)"));
  Switch requireFusion(
      "require-fusion", ours,
      cl::desc("Fail rather than store a score matrix that the "
               "graph does not return"));
  Switch reference("reference", ours,
                   cl::desc("Compile the naive f64 reference instead"));
  Switch remarks("remarks", ours,
                 cl::desc("Say what was fused and skipped, or why not"));
  Switch explain("explain", ours,
                 cl::desc("Say what fuses, and what one call costs"));
  Text lengths("lengths", ours, cl::value_desc("queries[,keys]"),
               cl::desc("For --explain and --tune: the lengths"));
  Text inputs(
      "inputs", ours, cl::value_desc("name=2x8x512x64,name=128"),
      cl::desc("For --explain and --tune: inputs' shapes and integer scalars"));
  cl::ParseCommandLineOptions(argc, argv, "Compiles an attention graph.\n");

  if (gradient.empty() && (gradient.getNumOccurrences() > 0 || !tune))
    gradient = gradient.getNumOccurrences() > 0 ? "both" : "marked";

  scope_exit forget(cl::ResetCommandLineParser);
  return {.input = input,
          .output = output,
          .emit = emit,
          .weights = weights,
          .options = {.target = target,
                      .mcpu = mcpu,
                      .mtriple = mtriple,
                      .entry = entry,
                      .name = name,
                      .prefix = prefix,
                      .schedule = schedule,
                      .feeds = feeds,
                      .requireFusion = requireFusion,
                      .reference = reference,
                      .gradient = gradient,
                      .wrt = wrt,
                      .of = of,
                      .remarks = remarks},
          .explain = explain,
          .tune = tune,
          .question = {.lengths = lengths, .inputs = inputs},
          .tensors = tensors,
          .threads = threads};
}

int main(int argc, char **argv) {
  InitLLVM init(argc, argv);
  CrashRecoveryContext::Enable();
  if (Error error = compile(parseFlags(argc, argv))) {
    printError("attn-compile", std::move(error));
    return 1;
  }
  return 0;
}
