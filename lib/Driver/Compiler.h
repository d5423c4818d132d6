// From a graph file to a callable kernel. This header pulls in no MLIR.
//
//   Graph graph = check(Graph::load("sdpa.mlir", options));
//   Kernel kernel = check(std::move(graph).jit());
//   attn_status status = kernel.callShapes(inputs, outputs);
//   ... allocate each output's data ...
//   status = kernel.call(/*context=*/nullptr, inputs, outputs);
#ifndef ATTN_DRIVER_COMPILER_H
#define ATTN_DRIVER_COMPILER_H

#include "lib/Driver/Signature.h"
#include "lib/Inspect/Question.h"

#include "llvm/ADT/ArrayRef.h"
#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/MemoryBuffer.h"

#include <functional>
#include <memory>

namespace llvm::orc {
class LLJIT;
} // namespace llvm::orc

namespace attn {

struct CompileOptions {
  /// `cpu`, or an NVIDIA chip such as `sm_80`.
  std::string target = "cpu";
  /// The CPU that runs the kernel or its launcher. Empty means this machine's.
  /// Host code that is compiled ahead of time may be for a list: `a,b`.
  std::string mcpu;
  std::string mtriple;
  /// The one function to compile. Empty means every public function.
  std::string entry;
  /// A new name for the only function.
  std::string name;
  /// Goes before each function's name to make its symbol.
  std::string prefix;
  /// Overrides the schedule that `attn-tile` would choose: fields, or the path
  /// of a file of them.
  std::string schedule;
  /// Of an ONNX model's inputs that have a default value, those that calls
  /// give. Other names are ignored.
  std::vector<std::string> feeds;
  /// The file that holds the weights, which `Graph::jit` writes and maps. Empty
  /// means that they are linked in.
  std::string weightFile;
  bool requireFusion = false;
  /// Compiles the naive f64 oracle in place of the fused kernel.
  bool reference = false;
  /// When false, every op of the graph runs by itself, in its own types.
  bool fuse = true;
  /// Empty, or the functions to make of each: `forward`, `backward`, `both`, or
  /// `joint` for one that gives results and gradients. `marked` makes both of
  /// those functions that have the attribute `attn.gradient`.
  std::string gradient;
  /// The arguments that get gradients, and the results that have cotangents,
  /// by name or position. Empty means all floats.
  std::vector<std::string> wrt, of;
  /// Prints optimisation remarks.
  bool remarks = false;
  /// Takes warnings and remarks. It must outlive the graph.
  llvm::raw_ostream *notes = &llvm::errs();
  /// The folder where `Graph::jit` keeps kernels. Empty means none.
  /// $ATTNC_CACHE_SIZE limits its size.
  std::string cache;
};

/// The forms in which a graph can be written out, from first stage to last.
enum class Format {
  Graph,
  Fused,
  Tiled,
  Vector,
  LLVM,
  Assembly,
  Object,
  /// For GPU targets.
  Ptx,
  Cubin,
  /// A picture for Graphviz.
  Dot,
  /// A C++ header with typed functions.
  Wrapper,
};

/// A graph function compiled into this process. Calls may be concurrent.
class Kernel {
public:
  /// `jit` has linked the entry points.
  Kernel(Signature signature, std::shared_ptr<llvm::orc::LLJIT> jit);

  const Signature &signature() const { return entry; }

  /// Checks `inputs` and describes dense `outputs`, all but their data.
  attn_status callShapes(llvm::ArrayRef<attn_tensor> inputs,
                         llvm::MutableArrayRef<attn_tensor> outputs) const;
  attn_status call(const attn_context *context,
                   llvm::ArrayRef<attn_tensor> inputs,
                   llvm::ArrayRef<attn_tensor> outputs) const;
  /// Waits for a GPU's checks of data, if any were started, and reports them.
  attn_status callStatus(const attn_context *context) const;

private:
  Signature entry;
  std::shared_ptr<llvm::orc::LLJIT> jit;
  void *packedRun, *packedShapes, *packedStatus;
};

/// A parsed and verified graph. Compiling consumes it.
class Graph {
public:
  /// Reads MLIR text or bytecode; `-` is standard input.
  static llvm::Expected<Graph> load(llvm::StringRef path,
                                    const CompileOptions &options);
  /// The same from memory. Diagnostics name the buffer's identifier.
  static llvm::Expected<Graph> parse(std::unique_ptr<llvm::MemoryBuffer> source,
                                     CompileOptions options);
  Graph(Graph &&) noexcept;
  Graph &operator=(Graph &&) noexcept;
  ~Graph();

  /// The functions that will be compiled, in the file's order. Never empty.
  llvm::ArrayRef<Signature> entries() const;

  /// The bytes of the graph in `format`.
  llvm::Expected<std::string> emit(Format format) &&;

  /// The code of `Format::Object` in several files, for a linker. Threads
  /// compile these side by side.
  llvm::Expected<std::vector<std::string>> emitObjects() &&;

  /// What writes `weightFile`. Call the result after emitting the host code; it
  /// may outlive the graph.
  std::function<void(llvm::raw_ostream &)> getWeightWriter() const;

  /// What fuses and what does not, and what one call costs, for people.
  llvm::Expected<std::string> explain(const Question &question);

  /// What tuning the first entry needs to know.
  llvm::Expected<Survey> survey(const Question &question);

  /// Compiles the only entry. With several, the error lists their names.
  llvm::Expected<Kernel> jit() &&;

private:
  struct State;
  explicit Graph(std::unique_ptr<State> state);

  std::shared_ptr<State> state;
};

/// The bytes of a graph file; `-` is standard input.
llvm::Expected<std::unique_ptr<llvm::MemoryBuffer>>
readSource(llvm::StringRef path);

/// Prints `error` to standard error: a located diagnostic as it is, anything
/// else after `tool: error: `.
void printError(llvm::StringRef tool, llvm::Error error);

} // namespace attn

#endif // ATTN_DRIVER_COMPILER_H
