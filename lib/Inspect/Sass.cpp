#include "lib/Inspect/Sass.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/ADT/SmallVectorExtras.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/ADT/StringMap.h"

#include <map>

using namespace llvm;

namespace attn {
namespace {

struct Instruction {
  /// Without its modifiers.
  StringRef opcode;
  SmallVector<int, 2> successors;

  bool isTensor() const { return opcode.ends_with("MMA"); }
  bool isCopy() const { return opcode == "LDGSTS"; }
  bool isWait() const {
    return opcode == "BAR" || opcode == "DEPBAR" || opcode == "SYNCS";
  }
};

/// The instructions of a round, from its last to its first.
using Path = std::vector<int>;

class Code {
public:
  explicit Code(StringRef text);

  /// For each loop, by its first instruction.
  std::map<int, Path> findRounds() const;
  int count(const Path &path, bool (Instruction::*is)() const) const {
    return static_cast<int>(
        count_if(path, [&](int at) { return (instructions[at].*is)(); }));
  }

private:
  void sort();
  Path findRound(int first) const;

  std::vector<Instruction> instructions;
  /// Reverse postorder, in which only the edges that close a loop lead back.
  std::vector<int> order, rank;
};

} // namespace

/// Lines are as `/*0a30*/ @!P0 BRA `(.L_x_3) ;` or `.L_x_3:`.
Code::Code(StringRef text) {
  StringMap<int> labels;
  SmallVector<std::pair<int, StringRef>> branches;
  for (StringRef line : split(text, '\n')) {
    int here = static_cast<int>(instructions.size());
    line = line.trim();
    if (line.consume_back(":"))
      labels[line] = here;
    if (!line.starts_with("/*") || !line.contains(';'))
      continue;
    line = line.split("*/").second.trim();
    bool isGuarded = line.starts_with("@");
    if (isGuarded)
      line = line.split(' ').second.trim();
    Instruction &added = instructions.emplace_back();
    added.opcode = line.take_while(isAlnum);
    // ptxas leaves some loops by a call of a label, which never returns.
    bool isBranch = added.opcode == "BRA" ||
                    (added.opcode == "CALL" && line.contains("`(.L"));
    if (isBranch)
      branches.emplace_back(here, line.split("`(").second.split(')').first);
    // A branch may also have its condition as an operand.
    if (isGuarded ||
        (isBranch ? line.contains(',')
                  : added.opcode != "EXIT" && added.opcode != "RET"))
      added.successors.push_back(here + 1);
  }
  for (auto [from, label] : branches)
    instructions[from].successors.push_back(
        labels.contains(label) ? labels[label] : from + 1);
  // Where the last instruction and label lead.
  instructions.emplace_back();
  sort();
}

void Code::sort() {
  std::vector<bool> seen(instructions.size());
  std::vector<std::pair<int, size_t>> stack = {{0, 0}};
  seen[0] = true;
  while (!stack.empty()) {
    auto &[at, done] = stack.back();
    if (done == instructions[at].successors.size()) {
      order.push_back(at);
      stack.pop_back();
    } else if (int next = instructions[at].successors[done++]; !seen[next]) {
      seen[next] = true;
      stack.emplace_back(next, 0);
    }
  }
  std::ranges::reverse(order);
  rank.resize(instructions.size());
  for (auto [i, at] : enumerate(order))
    rank[at] = static_cast<int>(i);
}

Path Code::findRound(int first) const {
  // The products and copies so far, negated, and then all instructions.
  using Cost = std::pair<int, int>;
  struct Way {
    Cost cost = {1, 0};
    int previous = -1;
  };
  std::vector<Way> ways(instructions.size());
  Way round;
  ways[first].cost = {0, 0};
  for (int at : drop_begin(order, rank[first])) {
    if (at != first && ways[at].previous < 0)
      continue;
    const Instruction &own = instructions[at];
    Cost cost = {ways[at].cost.first - (own.isTensor() || own.isCopy()),
                 ways[at].cost.second + 1};
    for (int next : own.successors) {
      Way &way = next == first ? round : ways[next];
      if ((next == first || rank[next] > rank[at]) && cost < way.cost)
        way = {cost, at};
    }
  }
  Path path;
  for (int at = round.previous; at >= 0; at = ways[at].previous)
    path.push_back(at);
  return path;
}

std::map<int, Path> Code::findRounds() const {
  std::map<int, Path> rounds;
  for (int at : order)
    for (int next : instructions[at].successors)
      if (rank[next] <= rank[at] && !rounds.contains(next))
        rounds[next] = findRound(next);
  return rounds;
}

std::optional<Round> findMainLoop(StringRef sass, StringRef kernel) {
  Code code(sass.split(("\n.text." + kernel + ":").str())
                .second.split("\n\t.section")
                .first);
  std::map<int, Path> rounds = code.findRounds();
  std::erase_if(rounds, [&](const auto &loop) {
    return code.count(loop.second, &Instruction::isTensor) == 0;
  });
  auto waits = [&](int first) {
    return code.count(rounds[first], &Instruction::isWait) > 0;
  };
  std::optional<Round> best;
  for (const auto &[first, path] : rounds) {
    SmallVector<int> inner = filter_to_vector(
        drop_end(path), [&](int at) { return rounds.contains(at); });
    Round round = {static_cast<int>(path.size()),
                   code.count(path, &Instruction::isTensor), !inner.empty()};
    if (waits(first) && none_of(inner, waits) &&
        (!best || round.tensorInstructions > best->tensorInstructions))
      best = round;
  }
  return best;
}

} // namespace attn
