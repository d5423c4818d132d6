#include "lib/Driver/Header.h"
#include "lib/Driver/Embedded.h"
#include "lib/Emit/WeightStore.h"
#include "lib/Target/KernelABI.h"

#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringSet.h"
#include "llvm/Analysis/TargetLibraryInfo.h"
#include "llvm/Support/Regex.h"
#include "llvm/TargetParser/Triple.h"

#include <dlfcn.h>
#include <fmt/format.h>

using namespace attn;
using llvm::StringRef;

/// Keywords of C and C++, macros and types of compilers and of the system's
/// headers, and the names that our headers use.
static bool isReservedWord(StringRef name) {
  static const llvm::Regex reserved(
      "^(alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|"
      "catch|char|class|co_await|co_return|co_yield|compl|concept|const|"
      "const_cast|consteval|constexpr|constinit|continue|decltype|default|"
      "delete|do|double|dynamic_cast|else|enum|explicit|export|extern|false|"
      "float|for|friend|goto|if|inline|int|long|mutable|namespace|new|noexcept|"
      "not|not_eq|nullptr|operator|or|or_eq|private|protected|public|register|"
      "reinterpret_cast|requires|restrict|return|short|signed|sizeof|static|"
      "static_assert|static_cast|struct|switch|template|this|thread_local|"
      "throw|true|try|typedef|typeid|typename|typeof|typeof_unqual|union|"
      "unsigned|using|virtual|void|volatile|while|xor|xor_eq|"
      "main|std|linux|unix|errno|NULL|offsetof|.*_t|[A-Z0-9_]+_(MIN|MAX|WIDTH)|"
      "ATTN_[A-Z0-9_]+|attn_(dtype|tensor|worker|context|code|status)|"
      "FILE|DIR|va_list|fd_set|(sig)?jmp_buf|u_?(char|short|int|long))$");
  return reserved.match(name) ||
         getSystemMacros().contains(("#define " + name + " ").str());
}

/// Whether a kernel of this name would take the place of something that its
/// host, or the runtime, gets from a library.
static bool isLibrarySymbol(StringRef name) {
  // The first are in libc's static part. Then come CUDA and our C API.
  static const llvm::Regex others(
      "^(atexit|at_quick_exit|pthread_atfork|cu(da)?[A-Z].*|attn_kernel_("
      "compile|compile_file|error|diagnostics|signature|ir|explain|shapes|run|"
      "status|free)|"
      "attn_(parameter|signature))$");
  // A search of libm goes on to libc and the loader.
  static void *const system = dlopen("libm.so.6", RTLD_LAZY);
  llvm::LibFunc function{};
  return others.match(name) || dlsym(system, name.str().c_str()) ||
         getSystemMacros().contains(("#define " + name + "(").str()) ||
         llvm::TargetLibraryInfoImpl(llvm::Triple("x86_64-linux-gnu"))
             .getLibFunc(name, function);
}

/// Makes `name` an identifier outside the prefixes that others own.
static std::string toIdentifier(StringRef name, StringRef prefix) {
  static const llvm::Regex owned("^($|[0-9_]|attn_rt_|omp_|GOMP_)");
  std::string identifier = name.str();
  std::ranges::replace_if(
      identifier, [](char c) { return !llvm::isAlnum(c); }, '_');
  return owned.match(identifier) ? prefix.str() + identifier : identifier;
}

std::string attn::getCSymbol(StringRef name) {
  std::string symbol = toIdentifier(name, "kernel_");
  if (isReservedWord(symbol) || isLibrarySymbol(symbol))
    symbol += "_kernel";
  return symbol;
}

std::string attn::getEntryName(StringRef kernel, StringRef suffix) {
  std::string name = (kernel + suffix).str();
  return isReservedWord(name) ? name + "_kernel" : name;
}

std::vector<StringRef> attn::getEntrySuffixes(const Signature &kernel) {
  std::vector<StringRef> suffixes = {"", kShapesSuffix, kStatusSuffix};
  if (!kernel.weightFile.empty())
    suffixes.push_back(kLoadWeightsSuffix);
  return suffixes;
}

std::vector<std::string> attn::getParameterNames(const Signature &kernel) {
  llvm::StringSet<> taken = {"context"};
  std::vector<std::string> names;
  for (const TensorSpec &tensor :
       llvm::concat<const TensorSpec>(kernel.inputs, kernel.outputs)) {
    std::string &name = names.emplace_back(toIdentifier(tensor.name, "arg"));
    // The program's own macros, such as N, are in capitals.
    while (isReservedWord(name) || name == StringRef(name).upper() ||
           !taken.insert(name).second)
      name += "_arg";
  }
  return names;
}

static std::string declareParameters(const Signature &kernel,
                                     StringRef outputQualifier) {
  std::vector<std::string> names = getParameterNames(kernel);
  std::string text;
  size_t remaining = names.size();
  auto declare = [&](const TensorSpec &tensor, StringRef qualifier) {
    const std::string &name = names[names.size() - remaining];
    text += fmt::format("\n    {}attn_tensor *{} /* {}{} */{}", qualifier.str(),
                        name, tensor.type, tensor.isSaved ? ", saved" : "",
                        --remaining ? "," : "");
  };
  for (const TensorSpec &input : kernel.inputs)
    declare(input, "const ");
  for (const TensorSpec &output : kernel.outputs)
    declare(output, outputQualifier);
  return text;
}

static const char *describePurpose(const Signature &kernel) {
  if (kernel.pass == "forward")
    return "Runs the graph. The backward pass needs the outputs marked saved.";
  if (kernel.pass == "backward")
    return "Gives the gradients, from the forward pass's inputs, what it "
           "saved, "
           "and the\n * cotangents of its results.";
  return "Runs the graph.";
}

static std::string declareLoader(const Signature &kernel) {
  if (kernel.weightFile.empty())
    return "";
  return fmt::format(R"(
/* Checks and maps the file of weights. A null path means the file beside this
 * library or program, which the first call otherwise maps by itself. */
attn_status {}_load_weights(const char *path);
)",
                     kernel.symbol);
}

static std::string declareKernel(const Signature &kernel) {
  std::string status = getEntryName(kernel.symbol, "_status");
  return fmt::format(
      R"(
/* {5}
 * An output that overlaps any other tensor is an error, except that the result
 * of attn.append may be its cache. */
attn_status {0}(
    const attn_context *context /* may be null */,{1});

/* Checks the inputs and describes dense outputs, all but their data. */
attn_status {0}_shapes({2});

/* On a GPU, waits for the context's stream, and reports and clears the first
 * failed check of data. On a CPU, the call itself has reported that. */
attn_status {3}(const attn_context *context /* may be null */){4};
{6})",
      kernel.symbol, declareParameters(kernel, "const "),
      declareParameters(kernel, ""), status,
      status == kernel.symbol + "_status"
          ? ""
          : fmt::format(" __asm__(\"{}_status\")", kernel.symbol),
      describePurpose(kernel), declareLoader(kernel));
}

std::string attn::declareKernels(llvm::ArrayRef<Signature> kernels) {
  return llvm::join(llvm::map_range(kernels, declareKernel), "");
}

/// Gives a kernel with a prefix its plain name too. Once two headers have
/// offered that name, to use it is an error.
static std::string declarePlainName(const Signature &kernel) {
  if (kernel.identifier == kernel.symbol)
    return "";
  std::string aliases, refusals;
  for (StringRef suffix : getEntrySuffixes(kernel)) {
    std::string name = getEntryName(kernel.identifier, suffix);
    aliases += fmt::format("extern __typeof__({}) {} __asm__(\"{}{}\");\n",
                           getEntryName(kernel.symbol, suffix), name,
                           kernel.symbol, suffix.str());
    refusals += fmt::format("#define {0} {0}_needs_its_prefix\n", name);
  }
  return fmt::format(R"(
/* The same without the prefix, unless another header has that name too. */
#ifndef ATTN_NAME_{0}
#define ATTN_NAME_{0}
#define ATTN_SYMBOL_{1}
{2}#elif !defined(ATTN_SYMBOL_{1})
{3}#endif
)",
                     kernel.identifier, kernel.symbol, aliases, refusals);
}

std::string attn::createHeader(llvm::ArrayRef<Signature> kernels,
                               StringRef target) {
  // Declarations may be repeated, so only the types need an include guard.
  return fmt::format(
      R"({} for the target {}. */

{}
#ifdef __cplusplus
extern "C" {{
#endif
{}{}
#ifdef __cplusplus
}}
#endif
)",
      kHeaderMark.str(), target.str(), getRuntimeHeader().str(),
      declareKernels(kernels),
      llvm::join(llvm::map_range(kernels, declarePlainName), ""));
}
