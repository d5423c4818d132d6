// What tuning has to know about a graph.

#include "dialect/GradientOps.h"
#include "lib/Emit/MoveToBuffers.h"
#include "lib/Inspect/Inspect.h"
#include "lib/Inspect/Scenario.h"
#include "lib/Inspect/Trace.h"
#include "lib/Tiling/Tiler.h"

using namespace mlir;

namespace attn {

static Survey::Input describe(BlockArgument input, const Evaluator &numbers) {
  unsigned index = input.getArgNumber();
  Survey::Input described = {.number = numbers.get({index, kScalar})};
  if (auto tensor = dyn_cast<RankedTensorType>(input.getType()))
    for (auto [axis, size] : llvm::enumerate(tensor.getShape()))
      described.sizes.push_back(
          ShapedType::isDynamic(size) ? *numbers.get({index, axis}) : size);
  return described;
}

static std::string withPrefix(StringRef prefix, StringRef fields) {
  return llvm::join(
      llvm::map_range(llvm::split(fields, ','),
                      [&](StringRef field) { return (prefix + field).str(); }),
      ",");
}

static Choices withPrefix(StringRef prefix, Choices choices) {
  for (std::vector<std::string> &choice : choices)
    for (std::string &fields : choice)
      fields = withPrefix(prefix, fields);
  return choices;
}

/// The choices for the key loop that this call takes.
static FailureOr<Choices> listChoices(AttentionOp op, const Backend &backend,
                                      StringRef overrides, Evaluator &numbers) {
  FailureOr<Schedules> schedules = chooseSchedules(op, backend, overrides);
  if (failed(schedules))
    return failure();
  Builder b(op.getLoc(), op);
  Buffers buffers(
      b, cast<AttentionOp>(moveToBuffers(cast<AttentionOp>(b.clone(*op)))));
  Expr areFew = hasFewQueries(buffers, backend, *schedules);
  bool decodes = numbers.valueOf(areFew.value()).value_or(0) != 0;
  Choices choices = backend.listChoices(
      decodes ? schedules->decode : schedules->prefill, decodes);
  return decodes ? withPrefix("decode.", choices) : choices;
}

static FailureOr<Choices> listChoices(AttentionBackwardOp op,
                                      const Backend &backend,
                                      StringRef overrides) {
  ScheduleAttr schedule =
      chooseBackwardSchedule(*op.createForward(), backend, overrides);
  if (!schedule)
    return failure();
  return withPrefix("backward.",
                    backend.listChoices(schedule, /*decode=*/false));
}

FailureOr<Survey> surveyGraph(ModuleOp graph, const PipelineOptions &options,
                              const Question &question) {
  FailureOr<Trace> trace = Trace::run(graph, options, Stage::Fused);
  if (failed(trace))
    return failure();
  func::FuncOp source = *graph.getOps<func::FuncOp>().begin();
  func::FuncOp function = trace->at(Stage::Fused, source);
  FailureOr<Evaluator> numbers = chooseSizes(function, question);
  if (failed(numbers))
    return failure();
  std::unique_ptr<Backend> backend = Backend::of(function);

  Survey survey = {.machine = backend->getTarget().name().str()};
  for (BlockArgument input : function.getArguments())
    survey.inputs.push_back(describe(input, *numbers));
  for (Operation *op : getGraphOps(function)) {
    if (!isa<AttentionOp, AttentionBackwardOp>(op))
      continue;
    FailureOr<Choices> choices =
        isa<AttentionOp>(op) ? listChoices(cast<AttentionOp>(op), *backend,
                                           options.schedule, *numbers)
                             : listChoices(cast<AttentionBackwardOp>(op),
                                           *backend, options.schedule);
    if (failed(choices))
      return failure();
    if (!llvm::is_contained(survey.attentions, *choices))
      survey.attentions.push_back(*choices);
  }
  if (survey.attentions.empty())
    return emitError(source.getLoc())
           << "--tune: @" << source.getName()
           << " has no fused attention, and nothing else has a schedule";
  return survey;
}

} // namespace attn
