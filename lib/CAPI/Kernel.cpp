// The C API, over lib/Driver.
#include "attn/Compiler.h"
#include "lib/Driver/Compiler.h"

#include "llvm/ADT/StringSwitch.h"
#include "llvm/Support/FileSystem.h"

#include <map>
#include <mutex>
#include <optional>

using namespace llvm;
using namespace attn;

using Source = std::unique_ptr<MemoryBuffer>;

struct attn_kernel { // NOLINT(readability-identifier-naming)
  Error compile(Expected<Source> graph, const char *const *flags, bool isFile);
  Expected<Graph> parse(raw_ostream &notes) const;
  attn_status
  answer(const std::string &question, const char **text,
         function_ref<Expected<std::string>(Graph &)> workOut) const;

  CompileOptions options;
  /// Null for a file whose weights are not to be held. `path` then names it.
  Source source;
  SmallString<0> path;
  std::string error, diagnostics;
  std::optional<Kernel> code;
  std::vector<attn_parameter> inputs, outputs;
  attn_signature signature;

  mutable std::mutex answersMutex;
  mutable std::map<std::string, std::string> answers;
};

static Error setOption(CompileOptions &options, StringRef flag) {
  auto [name, value] = flag.split('=');
  std::string *text = StringSwitch<std::string *>(name)
                          .Case("entry", &options.entry)
                          .Case("target", &options.target)
                          .Case("mcpu", &options.mcpu)
                          .Case("schedule", &options.schedule)
                          .Case("cache", &options.cache)
                          .Case("weights", &options.weightFile)
                          .Case("gradient", &options.gradient)
                          .Default(nullptr);
  if (text && flag.contains('='))
    *text = value;
  else if (flag.starts_with("feed="))
    options.feeds.push_back(value.str());
  else if (flag.starts_with("wrt="))
    options.wrt.push_back(value.str());
  else if (flag.starts_with("of="))
    options.of.push_back(value.str());
  else if (flag == "require-fusion")
    options.requireFusion = true;
  else if (flag == "remarks")
    options.remarks = true;
  else
    return createStringError(
        "unknown option '" + flag +
        "'; the options are entry=, target=, mcpu=, schedule=, cache=, "
        "weights=, feed=, gradient=, wrt=, of=, require-fusion and remarks");
  return Error::success();
}

static std::vector<attn_parameter> describe(ArrayRef<TensorSpec> specs) {
  static_assert(ATTN_DYNAMIC == TensorSpec::kDynamic);
  std::vector<attn_parameter> parameters;
  for (const TensorSpec &spec : specs) {
    parameters.push_back({.name = spec.name.c_str(),
                          .type = spec.type.c_str(),
                          .dtype = spec.dtype,
                          .rank = static_cast<int32_t>(spec.shape.size()),
                          .is_scalar = spec.isScalar,
                          .is_saved = spec.isSaved});
    copy(spec.shape, parameters.back().sizes);
  }
  return parameters;
}

/// Compiling consumes a graph, so each stage starts again from the source.
Expected<Graph> attn_kernel::parse(raw_ostream &notes) const {
  CompileOptions request = options;
  request.notes = &notes;
  return source ? Graph::parse(MemoryBuffer::getMemBuffer(*source), request)
                : Graph::load(path, request);
}

Error attn_kernel::compile(Expected<Source> graph, const char *const *flags,
                           bool isFile) {
  if (!graph)
    return graph.takeError();
  for (; flags && *flags; ++flags)
    if (Error problem = setOption(options, *flags))
      return problem;
  path = (*graph)->getBufferIdentifier();
  // The caller may free its text, or change the file that this one maps.
  if (!isFile || options.weightFile.empty() ||
      !sys::fs::is_regular_file(path) || sys::fs::make_absolute(path))
    source = MemoryBuffer::getMemBufferCopy((*graph)->getBuffer(),
                                            (*graph)->getBufferIdentifier());
  if (options.gradient == "both" || options.gradient == "marked")
    return createStringError("a kernel is one function; compile "
                             "gradient=forward and gradient=backward in turn");

  raw_string_ostream notes(diagnostics);
  Expected<Graph> parsed = parse(notes);
  if (!parsed)
    return parsed.takeError();
  if (Error problem = std::move(*parsed).jit().moveInto(code))
    return problem;
  inputs = describe(code->signature().inputs);
  outputs = describe(code->signature().outputs);
  signature = {code->signature().name.c_str(), inputs.size(), inputs.data(),
               outputs.size(), outputs.data()};
  return Error::success();
}

static attn_kernel *create(Expected<Source> graph, const char *const *options,
                           bool isFile = false) {
  auto *kernel = new attn_kernel();
  kernel->error = toString(kernel->compile(std::move(graph), options, isFile));
  return kernel;
}

static attn_status reject(const Twine &message) {
  attn_status status = {.code = ATTN_INVALID_ARGUMENT};
  message.str().copy(status.message, sizeof(status.message) - 1);
  return status;
}

static attn_status rejectKernel() {
  return reject("the kernel did not compile; see attn_kernel_error");
}

/// Keeps each answer, since the caller holds on to its text.
attn_status attn_kernel::answer(
    const std::string &question, const char **text,
    function_ref<Expected<std::string>(Graph &)> workOut) const {
  if (!code)
    return rejectKernel();
  std::scoped_lock lock(answersMutex);
  std::string &known = answers[question];
  if (known.empty()) {
    raw_null_ostream repeatedNotes;
    Expected<Graph> graph = parse(repeatedNotes);
    if (Error problem =
            graph ? workOut(*graph).moveInto(known) : graph.takeError())
      return reject(toString(std::move(problem)));
  }
  *text = known.c_str();
  return {};
}

attn_kernel *attn_kernel_compile(const char *graph, size_t size,
                                 const char *const *options) {
  if (!graph)
    return create(createStringError("the graph is null"), options);
  return create(MemoryBuffer::getMemBuffer({graph, size}, "<graph>",
                                           /*RequiresNullTerminator=*/false),
                options);
}

attn_kernel *attn_kernel_compile_file(const char *path,
                                      const char *const *options) {
  if (!path)
    return create(createStringError("the path is null"), options);
  // A library has no claim to standard input.
  return create(readSource(StringRef(path) == "-" ? "./-" : path), options,
                /*isFile=*/true);
}

const char *attn_kernel_error(const attn_kernel *kernel) {
  return kernel->code ? nullptr : kernel->error.c_str();
}

const char *attn_kernel_diagnostics(const attn_kernel *kernel) {
  return kernel->diagnostics.c_str();
}

const attn_signature *attn_kernel_signature(const attn_kernel *kernel) {
  return kernel->code ? &kernel->signature : nullptr;
}

attn_status attn_kernel_ir(const attn_kernel *kernel, const char *stage,
                           const char **text) {
  *text = nullptr;
  auto format = StringSwitch<std::optional<Format>>(stage)
                    .Case("graph", Format::Graph)
                    .Case("fused", Format::Fused)
                    .Case("tiled", Format::Tiled)
                    .Case("vector", Format::Vector)
                    .Case("llvm", Format::LLVM)
                    .Case("asm", Format::Assembly)
                    .Case("ptx", Format::Ptx)
                    .Case("dot", Format::Dot)
                    .Default(std::nullopt);
  if (!format)
    return reject("unknown stage '" + StringRef(stage) +
                  "'; the stages are graph, fused, tiled, vector, llvm, asm, "
                  "ptx and dot");
  return kernel->answer(stage, text, [&](Graph &graph) {
    return std::move(graph).emit(*format);
  });
}

attn_status attn_kernel_explain(const attn_kernel *kernel, const char *inputs,
                                const char **text) {
  *text = nullptr;
  Question question = {.inputs = inputs ? inputs : ""};
  return kernel->answer("explain " + question.inputs, text,
                        [&](Graph &graph) { return graph.explain(question); });
}

attn_status attn_kernel_shapes(const attn_kernel *kernel,
                               const attn_tensor *inputs, size_t inputCount,
                               attn_tensor *outputs, size_t outputCount) {
  if (!kernel->code)
    return rejectKernel();
  return kernel->code->callShapes({inputs, inputCount}, {outputs, outputCount});
}

attn_status attn_kernel_run(const attn_kernel *kernel,
                            const attn_context *context,
                            const attn_tensor *inputs, size_t inputCount,
                            const attn_tensor *outputs, size_t outputCount) {
  if (!kernel->code)
    return rejectKernel();
  attn_status status =
      kernel->code->call(context, {inputs, inputCount}, {outputs, outputCount});
  return status.code != ATTN_OK ? status : attn_kernel_status(kernel, context);
}

attn_status attn_kernel_status(const attn_kernel *kernel,
                               const attn_context *context) {
  return kernel->code ? kernel->code->callStatus(context) : rejectKernel();
}

void attn_kernel_free(attn_kernel *kernel) { delete kernel; }
