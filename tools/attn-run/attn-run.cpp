// Compile a graph and run it on tensor files.
#include "lib/Runner/Runner.h"

#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"

#include <map>

using namespace llvm;

int main(int argc, char **argv) {
  InitLLVM init(argc, argv);

  cl::ResetCommandLineParser(); // forgets the flags of LLVM's libraries
  cl::OptionCategory category("attn-run options");
  cl::cat mine(category);
  cl::opt<std::string> graph(cl::Positional, cl::desc("GRAPH"), mine);
  cl::list<std::string> moreInputs(cl::Positional,
                                   cl::desc("-i [NAME=]FILE..."), mine);
  cl::list<std::string> inputs(
      "i", cl::value_desc("[NAME=]FILE"), mine,
      cl::desc("Inputs: .npy files, in order unless named; .safetensors files, "
               "by tensor name; numbers, for scalars"));
  cl::opt<std::string> output("o", cl::value_desc("DIR"), mine,
                              cl::desc("Where to write one file per result"));
  cl::opt<std::string> entry(
      "entry", cl::value_desc("name"), mine,
      cl::desc("The function to run, if there are several"));
  cl::opt<std::string> target(
      "target", cl::init("cpu"), cl::value_desc("name"), mine,
      cl::desc("cpu (default), or an NVIDIA chip such as sm_80"));
  cl::opt<std::string> schedule(
      "schedule", cl::value_desc("fields or file"), mine,
      cl::desc("Override fields of the chosen schedule"));
  cl::opt<std::string> weights(
      "weights", cl::value_desc("file"), mine,
      cl::desc("Write the weights to this safetensors file, and map it "
               "(default: hold them in memory)"));
  cl::opt<int> threads("threads", mine,
                       cl::desc("The most CPU threads to use (default: all)"));
  cl::opt<bool> remarks("remarks", mine,
                        cl::desc("Say what was fused and what is skipped"));
  cl::opt<bool> reference("reference", mine,
                          cl::desc("Run the naive f64 reference, on the CPU"));
  cl::opt<bool> gradient(
      "gradient", mine,
      cl::desc("Also take the results' cotangents, and give the gradients"));
  cl::list<std::string> wrt(
      "wrt", cl::CommaSeparated, cl::value_desc("names"), mine,
      cl::desc("The arguments that get gradients (default: all floats)"));
  cl::list<std::string> of(
      "of", cl::CommaSeparated, cl::value_desc("names"), mine,
      cl::desc("The results that have cotangents (default: all floats)"));
  cl::opt<bool> check("check", mine,
                      cl::desc("Compare the results with the reference's"));
  cl::opt<bool> benchmark("benchmark", mine,
                          cl::desc("Time whole calls; the last line is JSON"));
  cl::ParseCommandLineOptions(
      argc, argv, "Compiles an attention graph and runs it on tensor files\n");

  // `-i a b -i c` spreads over two lists; restore the order that was typed.
  std::map<unsigned, std::string> sources;
  for (const cl::list<std::string> *list :
       {std::addressof(inputs), std::addressof(moreInputs)})
    for (auto [index, source] : enumerate(*list))
      sources[list->getPosition(index)] = source;

  attn::RunOptions options;
  options.graph = graph;
  options.compile.target = target;
  options.compile.entry = entry;
  options.compile.schedule = schedule;
  options.compile.weightFile = weights;
  options.compile.reference = reference;
  options.compile.gradient = gradient ? "joint" : "";
  options.compile.wrt = wrt;
  options.compile.of = of;
  options.compile.remarks = remarks;
  append_range(options.inputs, make_second_range(sources));
  options.outputDirectory = output;
  options.threads = threads;
  options.check = check;
  options.benchmark = benchmark;
  if (Error error = attn::runGraph(options, outs())) {
    attn::printError("attn-run", std::move(error));
    return 1;
  }
  return 0;
}
