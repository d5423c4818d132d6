#include "lib/Driver/Compiler.h"

#include "attn/Pipelines.h"
#include "lib/Driver/Dispatch.h"
#include "lib/Driver/GraphFile.h"
#include "lib/Driver/Header.h"
#include "lib/Driver/HostCodegen.h"
#include "lib/Driver/Jit.h"
#include "lib/Driver/KernelCache.h"
#include "lib/Driver/OutputFiles.h"
#include "lib/Driver/ScheduleFile.h"
#include "lib/Driver/WeightFile.h"
#include "lib/Emit/WeightStore.h"
#include "lib/Inspect/Inspect.h"
#include "lib/Memory/TieWeights.h"
#include "lib/Target/CudaToolkit.h"
#include "lib/Target/KernelABI.h"
#include "lib/Target/Target.h"
#include "mlir/IR/Verifier.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/ScopedPrinter.h"
#include "llvm/TargetParser/Host.h"

#include <fmt/format.h>

using namespace mlir;
using namespace attn;
using llvm::Error;
using llvm::Expected;
using Objects = std::vector<std::string>;

struct Graph::State {
  State(const DialectRegistry &registry, const CompileOptions &options);

  void compileFor(const Target &level) {
    if (levels.size() > 1)
      options.mcpu = level.features.empty() ? level.cpu : "native";
  }
  Error runStages(Stage first, Stage last);
  Error describeEntries();
  Expected<std::string> print(Stage stage);
  llvm::StringSet<> getExports() const;
  Expected<std::unique_ptr<llvm::Module>>
  translate(const Target &level, llvm::LLVMContext &llvmContext);
  Expected<std::string> compile(Format format);
  Expected<Objects> compileObjects(bool forJit);
  Expected<std::string> compileKernels(Format format);
  Expected<Objects> compileForJit();
  Expected<Kernel> load(ArrayRef<std::string> objects) const;
  Expected<Kernel> jit();
  Error requireOneLevel() const;
  /// What one of lib/Inspect's reports says about the graph.
  template <typename T, typename... Arguments>
  Expected<T> inspect(auto report, const Arguments &...arguments) {
    if (Error error = requireOneLevel())
      return error;
    FailureOr<T> result = report(*module, options, arguments...);
    return failed(result) ? Expected<T>(file.takeError()) : *result;
  }

  PipelineOptions options;
  const CompileOptions request;
  /// The CPUs of `mcpu`, best first. `target` is the last of them.
  std::vector<Target> levels;
  Target target;
  MLIRContext context;
  GraphFile file;
  OwningOpRef<ModuleOp> module;
  std::vector<Signature> entries;
  /// Unless they are linked in.
  std::optional<WeightFile> weights;
};

Graph::State::State(const DialectRegistry &registry,
                    const CompileOptions &options)
    : options{.target = options.target,
              .mcpu = options.mcpu,
              .mtriple = options.mtriple,
              .entry = options.entry,
              .schedule = options.schedule,
              .requireFusion = options.requireFusion,
              .reference = options.reference,
              .fuse = options.fuse,
              .gradient = options.gradient,
              .wrt = options.wrt,
              .of = options.of},
      request(options), context(registry, MLIRContext::Threading::DISABLED),
      file(context, options.remarks, *options.notes) {}

Error Graph::State::runStages(Stage first, Stage last) {
  for (Stage stage : llvm::enum_seq_inclusive(
           first, last, llvm::force_iteration_on_noniterable_enum)) {
    auto pm = PassManager::on<ModuleOp>(&context);
    buildPipeline(pm, options, stage, stage);
    // Later IR is large: to verify it after each pass would add a tenth.
    pm.enableVerifier(stage <= Stage::Tiled);
    if (failed(pm.run(*module)) || failed(verify(*module)))
      return file.takeError();
  }
  return Error::success();
}

static TensorSpec describe(std::string name, Type type,
                           DictionaryAttr attributes, bool isInput) {
  TensorSpec spec{.name = std::move(name),
                  .dtype = getDtype(type, attributes),
                  .isScalar = isInput && !isa<TensorType>(type),
                  .type = llvm::to_string(type),
                  .isSaved = attributes && attributes.contains(kSavedAttr),
                  .isQuantized = attributes && attributes.contains(kFormatAttr),
                  .takesEitherSign = takesEitherSign(attributes)};
  if (spec.dtype == ATTN_U8)
    spec.type.insert(spec.type.rfind("i8"), "u");
  if (auto tensor = dyn_cast<TensorType>(type))
    for (int64_t size : tensor.getShape())
      spec.shape.push_back(ShapedType::isDynamic(size) ? TensorSpec::kDynamic
                                                       : size);
  return spec;
}

static StringRef getPass(func::FuncOp function) {
  auto pass = function->getAttrOfType<StringAttr>(kPassAttr);
  return pass ? pass.getValue() : "";
}

static Signature describe(func::FuncOp function,
                          const CompileOptions &request) {
  std::string name = function.getName().str();
  std::string pass = getPass(function).str();
  if (!request.name.empty())
    name = request.name + (pass.empty() ? "" : "_" + pass);
  Signature signature{.name = name,
                      .identifier = getCSymbol(name),
                      .symbol = getCSymbol(request.prefix + name),
                      .pass = pass,
                      .weightFile =
                          llvm::sys::path::filename(request.weightFile).str()};
  for (auto [index, type] : llvm::enumerate(function.getArgumentTypes()))
    signature.inputs.push_back(describe(getInputName(function, index), type,
                                        function.getArgAttrDict(index),
                                        /*isInput=*/true));
  for (auto [index, type] : llvm::enumerate(function.getResultTypes()))
    signature.outputs.push_back(describe(getOutputName(function, index), type,
                                         function.getResultAttrDict(index),
                                         /*isInput=*/false));
  return signature;
}

static SmallVector<std::string> symbolsOf(const Signature &entry) {
  return llvm::map_to_vector(getEntrySuffixes(entry), [&](StringRef suffix) {
    return entry.symbol + suffix.str();
  });
}

/// Records each function's signature, and renames it to its C symbol.
Error Graph::State::describeEntries() {
  auto functions = llvm::to_vector(module->getOps<func::FuncOp>());
  bool isOnePair = functions.size() == 2 &&
                   getPass(functions[0]) == "forward" &&
                   getPass(functions[1]) == "backward";
  if (!request.name.empty() && functions.size() > 1 && !isOnePair)
    return llvm::createStringError(
        "--name is for one function; choose it with --entry");
  llvm::StringMap<std::string> owners;
  for (func::FuncOp function : functions) {
    const Signature &entry = entries.emplace_back(describe(function, request));
    for (const std::string &symbol : symbolsOf(entry)) {
      auto [owner, isNew] = owners.try_emplace(symbol, entry.name);
      if (isNew)
        continue;
      emitError(function.getLoc()) << fmt::format(
          "@{} and @{} both need the C symbol '{}'; rename one, or choose one "
          "with --entry",
          owner->second, entry.name, symbol);
      return file.takeError();
    }
    function.setName(entry.symbol);
  }
  return Error::success();
}

Error Graph::State::requireOneLevel() const {
  if (levels.size() == 1)
    return Error::success();
  return llvm::createStringError("a list of CPUs is for an object or a shared "
                                 "library; name one CPU here");
}

Expected<std::string> Graph::State::print(Stage stage) {
  if (Error error = requireOneLevel())
    return error;
  if (Error error = runStages(Stage::Fused, stage))
    return error;
  std::string text;
  llvm::raw_string_ostream stream(text);
  module->print(stream);
  return text;
}

llvm::StringSet<> Graph::State::getExports() const {
  llvm::StringSet<> exports;
  for (const Signature &entry : entries)
    exports.insert_range(symbolsOf(entry));
  return exports;
}

Expected<std::unique_ptr<llvm::Module>>
Graph::State::translate(const Target &level, llvm::LLVMContext &llvmContext) {
  if (Error error = createHostMachine(level).takeError())
    return error;
  if (Error error = runStages(Stage::Fused, Stage::Fused))
    return error;
  if (weights)
    tieWeights(*module);
  if (Error error = runStages(Stage::Tiled, Stage::LLVM))
    return error;
  if (weights)
    weights->takeWeights(*module);
  std::unique_ptr<llvm::Module> code = translateHostCode(*module, llvmContext);
  if (!code)
    return file.takeError();
  compileForBaseline(*code, level, getExports());
  return code;
}

Expected<std::string> Graph::State::compile(Format format) {
  llvm::LLVMContext llvmContext;
  llvmContext.setDiscardValueNames(format != Format::LLVM);
  std::vector<std::unique_ptr<llvm::Module>> modules;
  OwningOpRef<ModuleOp> graph = std::move(module);
  for (const Target &level : levels) {
    module = &level == &levels.back() ? graph.release() : graph->clone();
    compileFor(level);
    if (Error error =
            translate(level, llvmContext).moveInto(modules.emplace_back()))
      return error;
    if (Error error = linkAndOptimize(*modules.back(), level, getExports()))
      return error;
  }
  std::unique_ptr<llvm::Module> code;
  if (levels.size() == 1)
    code = std::move(modules.front());
  else if (Error error = joinLevels(levels, std::move(modules), getExports())
                             .moveInto(code))
    return error;
  if (weights)
    weights->describeTo(*code, request.weightFile);
  if (format == Format::LLVM)
    return llvm::to_string(*code);
  return emitMachineCode(*code, *cantFail(createHostMachine(target)),
                         format == Format::Assembly
                             ? llvm::CodeGenFileType::AssemblyFile
                             : llvm::CodeGenFileType::ObjectFile);
}

/// For one CPU.
Expected<Objects> Graph::State::compileObjects(bool forJit) {
  llvm::LLVMContext llvmContext;
  llvmContext.setDiscardValueNames(true);
  std::unique_ptr<llvm::Module> code;
  if (Error error = translate(target, llvmContext).moveInto(code))
    return error;
  if (weights)
    weights->describeTo(*code, request.weightFile);
  llvm::StringSet<> exports =
      forJit ? addPackedEntries(*code, entries.front()) : getExports();
  compileForBaseline(*code, target, exports);
  return compileToObjects(*code, target, exports);
}

Expected<std::string> Graph::State::compileKernels(Format format) {
  if (!target.gpu)
    return llvm::createStringError(
        "PTX and cubins are for GPUs; add a target such as --target=sm_80");
  if (Error error = runStages(Stage::Fused, Stage::LLVM))
    return error;
  StringRef ptx = getEmbeddedPtx(*module);
  if (format == Format::Cubin)
    return assemble(ptx, *target.gpu);
  return ptx.str();
}

Expected<Objects> Graph::State::compileForJit() {
  Expected<Objects> objects = compileObjects(/*forJit=*/true);
  if (objects && weights)
    if (Error error = writeAllOrNone(
            {{.path = request.weightFile,
              .produce = [&](raw_ostream &file) { weights->write(file); }}}))
      return error;
  return objects;
}

Expected<Kernel> Graph::State::load(ArrayRef<std::string> objects) const {
  return loadKernel(objects, entries.front(), /*needsOpenMP=*/!target.gpu,
                    request.weightFile);
}

Expected<Kernel> Graph::State::jit() {
  if (Error error = requireOneLevel())
    return error;
  if (weights)
    if (Error error =
            checkWeightPath(request.weightFile, "path for the weights"))
      return error;
  // Only compiling gives remarks.
  if (request.cache.empty() || request.remarks) {
    Expected<Objects> objects = compileForJit();
    return objects ? load(*objects) : objects.takeError();
  }
  Expected<uint64_t> limit = getCacheLimit();
  if (!limit)
    return limit.takeError();
  CacheEntry entry(request, target, *module, entries.front());
  if (std::optional<Objects> objects = entry.read()) {
    Expected<Kernel> kernel = load(*objects);
    if (kernel || !weights)
      return kernel;
    // Its weights have gone, or another compile's have replaced them.
    consumeError(kernel.takeError());
  }
  Expected<Objects> objects = compileForJit();
  if (!objects)
    return objects.takeError();
  if (Error error = entry.write(*objects, *limit))
    *request.notes << "warning: the kernel is not cached: "
                   << toString(std::move(error)) << "\n";
  return load(*objects);
}

Graph::Graph(std::unique_ptr<State> state) : state(std::move(state)) {}
Graph::Graph(Graph &&) noexcept = default;
Graph &Graph::operator=(Graph &&) noexcept = default;
Graph::~Graph() = default;

Expected<std::unique_ptr<llvm::MemoryBuffer>> attn::readSource(StringRef path) {
  auto file = llvm::MemoryBuffer::getFileOrSTDIN(path);
  if (!file)
    return llvm::createStringError(fmt::format(
        "cannot read '{}': {}", path.str(), file.getError().message()));
  return std::move(*file);
}

Expected<Graph> Graph::load(StringRef path, const CompileOptions &options) {
  Expected<std::unique_ptr<llvm::MemoryBuffer>> source = readSource(path);
  if (!source)
    return source.takeError();
  return parse(std::move(*source), options);
}

Expected<Graph> Graph::parse(std::unique_ptr<llvm::MemoryBuffer> source,
                             CompileOptions options) {
  if (Error error = readSchedule(options.schedule).moveInto(options.schedule))
    return error;

  DialectRegistry registry;
  registerDialects(registry);
  auto state = std::make_unique<State>(registry, options);
  if (Error error = getLevels(options.target, options.mcpu, options.mtriple)
                        .moveInto(state->levels))
    return error;
  if (Error error = checkTable(options.schedule, options.target))
    return error;
  state->target = state->levels.back();
  state->compileFor(state->target);
  if (!options.weightFile.empty()) {
    state->weights.emplace();
    WeightStore::addTo(state->context, state->levels.size() > 1);
  }
  if (Error error = state->file.read(std::move(source), options.feeds)
                        .moveInto(state->module))
    return error;
  if (options.gradient == "marked" &&
      llvm::none_of(*state->module->getBody(),
                    [](Operation &op) { return op.hasAttr(kGradientAttr); }))
    state->options.gradient.clear();
  if (state->options.gradient.empty() &&
      !(options.wrt.empty() && options.of.empty()))
    return llvm::createStringError(
        "wrt and of need a gradient to be asked for");
  if (Error error = state->runStages(Stage::Graph, Stage::Graph))
    return error;
  if (Error error = state->describeEntries())
    return error;
  return Graph(std::move(state));
}

ArrayRef<Signature> Graph::entries() const { return state->entries; }

Expected<std::string> Graph::emit(Format format) && {
  switch (format) {
  case Format::Graph:
    return state->print(Stage::Graph);
  case Format::Fused:
    return state->print(Stage::Fused);
  case Format::Tiled:
    return state->print(Stage::Tiled);
  case Format::Vector:
    return state->print(Stage::Vector);
  case Format::LLVM:
  case Format::Assembly:
  case Format::Object:
    return state->compile(format);
  case Format::Ptx:
  case Format::Cubin:
    return state->compileKernels(format);
  case Format::Dot:
    return state->inspect<std::string>(drawGraph);
  case Format::Wrapper:
    return createWrapper(state->entries, state->options.target,
                         state->request.prefix);
  }
  llvm_unreachable("unknown format");
}

Expected<Objects> Graph::emitObjects() && {
  if (state->levels.size() == 1)
    return state->compileObjects(/*forJit=*/false);
  Objects objects(1);
  if (Error error = state->compile(Format::Object).moveInto(objects.front()))
    return error;
  return objects;
}

std::function<void(raw_ostream &)> Graph::getWeightWriter() const {
  return [state = state](raw_ostream &stream) {
    if (state->weights)
      state->weights->write(stream);
  };
}

Expected<std::string> Graph::explain(const Question &question) {
  return state->inspect<std::string>(explainGraph, question);
}

Expected<Survey> Graph::survey(const Question &question) {
  return state->inspect<Survey>(surveyGraph, question);
}

Expected<Kernel> Graph::jit() && {
  if (state->entries.size() > 1)
    return llvm::createStringError(
        "the graph has several functions; choose one with --entry: " +
        llvm::join(llvm::map_range(state->entries,
                                   [](const Signature &s) { return s.name; }),
                   ", "));
  if (llvm::Triple(state->target.triple).getArch() !=
      llvm::Triple(llvm::sys::getProcessTriple()).getArch())
    return llvm::createStringError("this machine cannot run code for " +
                                   state->target.triple);
  return state->jit();
}

void attn::printError(StringRef tool, Error error) {
  if (!error.isA<LocatedError>())
    llvm::errs() << tool << ": error: ";
  llvm::errs() << toString(std::move(error)) << "\n";
}
