// Compiles a graph ahead of time, or prints it at one of the stages on the way.
#include "lib/Driver/Compiler.h"
#include "lib/Driver/Header.h"
#include "lib/Driver/Linker.h"
#include "lib/Driver/OutputFiles.h"

#include "llvm/ADT/ScopeExit.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/CommandLine.h"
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
  std::string input, output, emit;
  CompileOptions options;
  bool explain;
  Question question;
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

static std::string getHeaderPath(StringRef output) {
  SmallString<128> path(output);
  sys::path::replace_extension(path, ".h");
  return std::string(path);
}

static void warnOfRenamedKernels(ArrayRef<Signature> kernels) {
  for (const Signature &kernel : kernels)
    if (kernel.symbol != kernel.name)
      fmt::print(stderr,
                 "attn-compile: warning: '{}' cannot name a C function, so the "
                 "kernel is named '{}'\n",
                 kernel.name, kernel.symbol);
}

static Error compile(const Request &request) {
  const auto &[input, output, emit, options, explain, question] = request;
  if (!explain && !(question.lengths + question.inputs).empty())
    return createStringError("--lengths and --inputs go with --explain; a "
                             "kernel serves every size");
  bool onlyExplains = explain && output.empty() && emit.empty();
  if (input.empty() || (output.empty() && !onlyExplains))
    return createStringError("expected a graph and an output, as in "
                             "'attn-compile graph.mlir -o kernel.so'");
  Expected<Product> product =
      onlyExplains ? Product() : chooseProduct(emit, output);
  if (!product)
    return product.takeError();
  Expected<Graph> graph = Graph::load(input, options);
  if (!graph)
    return graph.takeError();
  if (explain) {
    Expected<std::string> text = graph->explain(question);
    if (!text)
      return text.takeError();
    (output == "-" ? errs() : outs()) << *text;
    if (onlyExplains)
      return Error::success();
  }
  std::vector<Signature> kernels = graph->entries();

  Expected<std::string> bytes = std::move(*graph).emit(product->format);
  if (bytes && product->name == "so")
    bytes = linkSharedLibrary(*bytes);
  if (!bytes)
    return bytes.takeError();

  std::vector<OutputFile> files = {{output, std::move(*bytes)}};
  if (product->hasHeader() && !isStream(output)) {
    warnOfRenamedKernels(kernels);
    files.push_back(
        {getHeaderPath(output), createHeader(kernels, options.target)});
  }
  for (const OutputFile &file : files)
    if (sys::fs::equivalent(file.path, input))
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
  Text target("target", ours, cl::init("cpu"), cl::value_desc("name"),
              cl::desc("cpu (the default), or an NVIDIA chip such as sm_80"));
  Text mcpu("mcpu", ours, cl::value_desc("name"),
            cl::desc("The CPU to compile for (default: this one), or a list to "
                     "choose from at run time"));
  Text mtriple("mtriple", ours, cl::value_desc("triple"),
               cl::desc("x86_64-linux-gnu or aarch64-linux-gnu"));
  Text entry("entry", ours, cl::value_desc("name"),
             cl::desc("The function to compile (default: every public one)"));
  Text schedule("schedule", ours, cl::value_desc("fields"),
                cl::desc("Override the schedule of fused kernels"));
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
               cl::desc("For --explain: the lengths to draw the tiles of"));
  Text inputs("inputs", ours, cl::value_desc("name=2x8x512x64,name=128"),
              cl::desc("For --explain: inputs' shapes and integer scalars"));
  cl::ParseCommandLineOptions(argc, argv, "Compiles an attention graph.\n");

  scope_exit forget(cl::ResetCommandLineParser);
  return {.input = input,
          .output = output,
          .emit = emit,
          .options = {.target = target,
                      .mcpu = mcpu,
                      .mtriple = mtriple,
                      .entry = entry,
                      .schedule = schedule,
                      .requireFusion = requireFusion,
                      .reference = reference,
                      .remarks = remarks},
          .explain = explain,
          .question = {.lengths = lengths, .inputs = inputs}};
}

int main(int argc, char **argv) {
  InitLLVM init(argc, argv);
  if (Error error = compile(parseFlags(argc, argv))) {
    printError("attn-compile", std::move(error));
    return 1;
  }
  return 0;
}
