// The search changes one choice at a time and keeps what wins. A machine's
// speed drifts, so a candidate is only ever compared with a kernel that it took
// turns with.

#include "lib/Runner/Tuner.h"

#include "lib/Driver/ScheduleFile.h"
#include "lib/Runner/Inputs.h"
#include "lib/Runner/Invocation.h"

#include "llvm/ADT/StringExtras.h"

#include <fmt/ranges.h>

#include <map>
#include <set>

using namespace llvm;

namespace attn {
namespace {

using Tensors = std::vector<HostTensor>;

/// A smaller gain is as likely to be noise.
constexpr double kLeastGain = 1.015;
constexpr int kPasses = 2, kLeastTurns = 5;
constexpr Milliseconds kTurn(5), kTrial(400);

struct Candidate {
  std::string schedule;
  Kernel kernel;
};

struct Outcome {
  /// The holder's time over the challenger's.
  double speedup;
  Milliseconds challenger;
};

/// `fields` on top of `base`, each name once and in a fixed order.
std::string merge(StringRef base, StringRef fields) {
  std::map<StringRef, StringRef> byName;
  for (StringRef list : {base, fields})
    for (StringRef field : split(list, ','))
      if (!field.trim().empty())
        byName[field.split('=').first.trim()] = field.trim();
  return join(make_second_range(byName), ",");
}

Expected<Graph> parse(MemoryBufferRef source, const CompileOptions &options) {
  return Graph::parse(MemoryBuffer::getMemBuffer(source), options);
}

/// The least time of the calls that fit a turn.
Expected<Milliseconds> takeTurn(Invocation &call, const Kernel &kernel) {
  Milliseconds least = Milliseconds::max();
  for (auto end = std::chrono::steady_clock::now() + kTurn;;) {
    Expected<Milliseconds> time = call.run(kernel);
    if (!time)
      return time;
    least = std::min(least, *time);
    if (std::chrono::steady_clock::now() > end)
      return least;
  }
}

Expected<Outcome> race(Invocation &call, const Kernel &holder,
                       const Kernel &challenger, Milliseconds duration) {
  std::vector<double> ratios;
  Milliseconds least = Milliseconds::max();
  for (auto end = std::chrono::steady_clock::now() + duration;
       ratios.size() < kLeastTurns || std::chrono::steady_clock::now() < end;) {
    Milliseconds held, challenged;
    if (Error error = takeTurn(call, holder).moveInto(held))
      return error;
    if (Error error = takeTurn(call, challenger).moveInto(challenged))
      return error;
    ratios.push_back(held / challenged);
    least = std::min(least, challenged);
  }
  llvm::sort(ratios);
  return Outcome{ratios[ratios.size() / 2], least};
}

class Tuner {
public:
  Tuner(MemoryBufferRef source, const TuneOptions &options,
        raw_ostream &progress)
      : source(source), options(options), progress(progress) {}

  Error prepare();
  Expected<Tuned> search();

private:
  Expected<Candidate> compile(const std::string &schedule) const;
  Error tryChoices(Invocation &call, Candidate &best);
  Error tryOne(Invocation &call, Candidate &best, const std::string &schedule);
  std::string describeCall() const;

  MemoryBufferRef source;
  const TuneOptions &options;
  raw_ostream &progress;
  Signature signature;
  Survey survey;
  Tensors inputs;
  std::set<std::string> tried;
};

} // namespace

/// Reads the inputs that were given, and makes up the others to fit them.
Error Tuner::prepare() {
  Expected<Graph> graph = parse(source, options.compile);
  if (!graph)
    return graph.takeError();
  if (graph->entries().size() > 1)
    return std::move(*graph).jit().takeError();
  signature = graph->entries().front();
  auto given = bindSomeInputs(signature, options.inputs);
  if (!given)
    return given.takeError();

  Question question = options.question;
  for (auto [spec, tensor] : zip_equal(signature.inputs, *given))
    if (tensor && !spec.shape.empty())
      question.inputs +=
          fmt::format("{}{}={}", question.inputs.empty() ? "" : ",", spec.name,
                      fmt::join(tensor->sizes(), "x"));
  if (Error error = graph->survey(question).moveInto(survey))
    return error;
  for (auto [spec, tensor, input] :
       zip_equal(signature.inputs, *given, survey.inputs)) {
    if (!tensor)
      if (Error error = makeSample(spec, input).moveInto(tensor))
        return error;
    inputs.push_back(std::move(*tensor));
  }
  return Error::success();
}

Expected<Candidate> Tuner::compile(const std::string &schedule) const {
  CompileOptions compile = options.compile;
  compile.schedule = schedule;
  compile.remarks = false;
  compile.notes = &nulls();
  Expected<Graph> graph = parse(source, compile);
  if (!graph)
    return graph.takeError();
  Expected<Kernel> kernel = std::move(*graph).jit();
  if (!kernel)
    return kernel.takeError();
  return Candidate{schedule, std::move(*kernel)};
}

Error Tuner::tryOne(Invocation &call, Candidate &best,
                    const std::string &schedule) {
  progress << schedule << ": ";
  progress.flush();
  std::optional<Candidate> candidate = expectedToOptional(compile(schedule));
  if (!candidate) {
    progress << "does not fit the target\n";
    return Error::success();
  }
  Expected<Outcome> outcome =
      race(call, best.kernel, candidate->kernel, kTrial);
  if (outcome && outcome->speedup > kLeastGain) // It has to win twice.
    outcome = race(call, best.kernel, candidate->kernel, kTrial);
  if (!outcome)
    return outcome.takeError();
  bool wins = outcome->speedup > kLeastGain;
  progress << fmt::format("{:.4g} ms, {:.2f} times the best speed so far{}\n",
                          outcome->challenger.count(), outcome->speedup,
                          wins ? "; kept" : "");
  if (wins)
    best = std::move(*candidate);
  return Error::success();
}

Error Tuner::tryChoices(Invocation &call, Candidate &best) {
  std::vector<std::string> changes;
  for (const Choices &choices : survey.attentions)
    for (const std::vector<std::string> &choice : choices)
      append_range(changes, choice);
  for (auto [index, change] : enumerate(changes)) {
    std::string schedule = merge(best.schedule, change);
    if (!tried.insert(schedule).second)
      continue;
    progress << fmt::format("  [{:2}/{}] ", index + 1, changes.size());
    if (Error error = tryOne(call, best, schedule))
      return error;
  }
  return Error::success();
}

std::string Tuner::describeCall() const {
  std::vector<std::string> parts;
  for (auto [spec, tensor] : zip_equal(signature.inputs, inputs))
    parts.push_back(
        spec.shape.empty()
            ? fmt::format("{}={:g}", spec.name, tensor[0])
            : fmt::format("{}={}", spec.name, fmt::join(tensor.sizes(), "x")));
  return fmt::format("@{} on {}, with {}", signature.name, survey.machine,
                     fmt::join(parts, ", "));
}

Expected<Tuned> Tuner::search() {
  auto device = Device::open(options.compile.target);
  if (!device)
    return device.takeError();
  // One list of fields serves all of a graph's attentions, so it can spell out
  // their defaults only if they agree.
  std::string fields;
  if (Error error = readSchedule(options.compile.schedule).moveInto(fields))
    return error;
  fields = merge(fields, "");
  if (survey.attentions.size() == 1)
    for (const std::vector<std::string> &choice : survey.attentions.front())
      fields = merge(fields, choice.front());
  Expected<Candidate> start = compile(fields);
  if (!start)
    return start.takeError();
  auto call =
      Invocation::prepare(start->kernel, **device, inputs, options.threads);
  if (!call)
    return call.takeError();

  progress << "Tuning " << describeCall() << "\n";
  Candidate best = *start;
  tried = {fields};
  for (int pass = 0; pass < kPasses; ++pass) {
    if (pass > 0 && best.schedule != fields)
      progress << "Again, from " << best.schedule << "\n";
    if (Error error = tryChoices(*call, best))
      return error;
  }

  Expected<Outcome> last = race(*call, start->kernel, best.kernel, 3 * kTrial);
  if (!last)
    return last.takeError();
  bool improves = best.schedule != fields && last->speedup > 1;
  std::string verdict =
      improves ? fmt::format("{:.4g} ms, {:.2f} times the speed of the first",
                             last->challenger.count(), last->speedup)
               : "None is faster than the first";
  verdict += fmt::format(" of {} schedules.", tried.size());
  progress << verdict << "\n";
  return Tuned{improves ? best.schedule : fields,
               "Tuned for " + describeCall() + "\n" + verdict};
}

Expected<Tuned> tune(MemoryBufferRef graph, const TuneOptions &options,
                     raw_ostream &progress) {
  Tuner tuner(graph, options, progress);
  if (Error error = tuner.prepare())
    return error;
  return tuner.search();
}

} // namespace attn
