// Writes graphs as MLIR text. This is the only part that runs after compiling.

#ifndef ATTN_DSL_PRINT_H
#define ATTN_DSL_PRINT_H

#include "attn/DSL/Graph.h"

#include <charconv>
#include <cstdio>
#include <map>
#include <string>

namespace attn::dsl {
namespace detail {

inline std::string quoted(std::string_view text) {
  std::string result = "\"";
  for (unsigned char c : text) {
    if (c >= ' ' && c != '"' && c != '\\')
      result += static_cast<char>(c);
    else
      result += {'\\', "0123456789ABCDEF"[c / 16], "0123456789ABCDEF"[c % 16]};
  }
  return result + '"';
}

inline void addToList(std::string &list, const std::string &item) {
  list += list.empty() || item.empty() ? item : ", " + item;
}

inline std::string spell(DType dtype) {
  constexpr const char *kNames[] = {"i1",    "i8",  "i16",  "i32", "i64",
                                    "index", "f16", "bf16", "f32", "f64"};
  return kNames[dtype];
}

inline std::string spell(const Type &type) {
  if (!type.isTensor)
    return spell(type.dtype);
  std::string text = "tensor<";
  for (int axis = 0; axis < type.rank; ++axis)
    text += type[axis].isNamed() ? "?x" : std::to_string(type[axis].size) + "x";
  return text + spell(type.dtype) + ">";
}

inline std::string spellNumber(const Node &node) {
  if (!node.type().isFloat())
    return std::to_string(node.integer);
  // MLIR takes an infinity only as its bits, and any other float with a point.
  constexpr const char *kInfinities[][2] = {
      {"0x7C00", "0xFC00"},
      {"0x7F80", "0xFF80"},
      {"0x7F800000", "0xFF800000"},
      {"0x7FF0000000000000", "0xFFF0000000000000"}};
  if (node.real == infinity || node.real == -infinity)
    return kInfinities[node.type().dtype - f16][node.real < 0];
  char digits[32];
  std::string text(digits, std::to_chars(digits, digits + 32, node.real).ptr);
  if (text.find('.') == std::string::npos)
    text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

/// MLIR's types have no names for sizes, so they travel with the location, from
/// which `--emit=dot` takes them.
inline std::string spell(Where where, const Type &type = {}) {
  std::string place = quoted(where.file_name()) + ":" +
                      std::to_string(where.line()) + ":" +
                      std::to_string(where.column());
  std::string names;
  for (int axis = 0; axis < type.rank; ++axis)
    addToList(names, quoted(type[axis].name));
  return names.empty()
             ? " loc(" + place + ")"
             : " loc(fused<{attn.dims = [" + names + "]}>[" + place + "])";
}

/// The indexing map that broadcasts `operand` to `result`.
inline std::string spellMap(const Type &operand, const Type &result) {
  std::string loops, indices;
  for (int axis = -result.rank; axis < 0; ++axis) {
    std::string loop = "d" + std::to_string(result.positionOf(axis));
    addToList(loops, loop);
    if (operand.has(axis))
      addToList(indices, operand[axis] == result[axis] ? loop : "0");
  }
  return "affine_map<(" + loops + ") -> (" + indices + ")>";
}

/// Prints each node once, when its first user needs it.
class Printer {
public:
  explicit Printer(const Graph &graph) : graph(graph) {}

  std::string print() {
    std::string arguments, results, values, types;
    for (int i = 0; i < graph.inputs.count; ++i) {
      const Node &input = graph.nodes[graph.inputs.ids[i]];
      function.names[input.id] = "%arg" + std::to_string(i);
      addToList(arguments, "\n    " + function.names[input.id] + ": " +
                               spellPort(input, input.pattern) +
                               spell(input.where, input.type()));
    }
    for (int i = 0; i < graph.results.count; ++i) {
      const Node &result = graph.nodes[graph.results.ids[i]];
      addToList(values, nameOf(result.id, function, graph.where));
      addToList(types, spell(result.type()));
      addToList(results, spellPort(result, graph.results.names[i]));
    }
    return "func.func @" + quoted(graph.name) + "(" + arguments +
           ")\n    -> (" + results + ") {\n" + function.text + "  return " +
           values + " : " + types + spell(graph.where) + "\n}" +
           spell(graph.where) + "\n";
  }

private:
  /// The function's body, or a map's.
  struct Block {
    std::string indent;
    int rank = 0;
    std::string text;
    std::map<Id, std::string> names;
  };

  static std::string spellPort(const Node &node, const char *name) {
    return spell(node.type()) +
           (*name ? " {attn.name = " + quoted(name) + "}" : "");
  }

  /// How a user in `block`, written at `where`, refers to a node.
  std::string nameOf(Id id, Block &block, Where where) {
    const Node &node = graph.nodes[id];
    if (node.where.line() != 0)
      where = node.where;
    auto operand = [&](int i) {
      return nameOf(node.operands[i], block, where);
    };
    switch (node.kind) {
    case Kind::Text:
      return expand(node, block, where);
    case Kind::List: {
      std::string items = operand(0);
      addToList(items, operand(1));
      return items;
    }
    case Kind::Result:
      return operand(0) + "#" + std::to_string(node.integer);
    case Kind::After:
      operand(1);
      return operand(0);
    case Kind::Element:
      return "%element" + std::to_string(node.integer);
    default:
      return define(node, node.type().varies ? block : function, where);
    }
  }

  std::string define(const Node &node, Block &block, Where where) {
    if (block.names.contains(node.id))
      return block.names[node.id];
    std::string op = node.kind == Kind::Map ? expandMap(node, where)
                     : node.kind == Kind::Coordinate
                         ? "linalg.index " +
                               std::to_string(block.rank + node.integer) +
                               " : index"
                         : expand(node, block, where);
    std::string name = "%" + std::to_string(definitions++);
    block.text += block.indent;
    if (node.kind != Kind::Check)
      block.text += name + (node.kind == Kind::Pair ? ":2 = " : " = ");
    block.text += op + spell(where, node.type()) + "\n";
    return block.names[node.id] = name;
  }

  std::string expand(const Node &node, Block &block, Where where) {
    std::string text;
    for (const char *c = node.pattern; *c; ++c) {
      if (*c == '$')
        text += nameOf(node.operands[*++c - '0'], block, where);
      else if (*c == '@')
        text += spell(
            (*++c == 'r' ? node : graph.nodes[node.operands[*c - '0']]).type());
      else if (*c == '#')
        text += spellNumber(node);
      else
        text += *c;
    }
    return text;
  }

  std::string expandMap(const Node &node, Where where) {
    const Type &result = node.type();
    std::string maps, loops, values, types, arguments;
    for (int i = 2; i < Node::kMaxOperands && node.operands[i]; ++i) {
      const Type &type = graph.nodes[node.operands[i]].type();
      if (!type.isTensor)
        continue;
      addToList(maps, spellMap(type, result));
      addToList(values, nameOf(node.operands[i], function, where));
      addToList(types, spell(type));
      addToList(arguments,
                "%element" + std::to_string(i - 2) + ": " + spell(type.dtype));
    }
    addToList(maps, spellMap(result, result));
    addToList(arguments, "%unused: " + spell(result.dtype));
    for (int axis = 0; axis < result.rank; ++axis)
      addToList(loops, "\"parallel\"");

    std::string destination = nameOf(node.operands[1], function, where);
    Block body = {"    ", result.rank, {}, {}};
    std::string yielded = nameOf(node.operands[0], body, where);
    return "linalg.generic {indexing_maps = [" + maps +
           "], iterator_types = [" + loops + "]}\n      " +
           (values.empty() ? "" : "ins(" + values + " : " + types + ") ") +
           "outs(" + destination + " : " + spell(result) + ") {\n  ^bb0(" +
           arguments + "):\n" + body.text + "    linalg.yield " + yielded +
           " : " + spell(result.dtype) + spell(where) + "\n  } -> " +
           spell(result);
  }

  const Graph &graph;
  Block function = {"  ", 0, {}, {}};
  int definitions = 0;
};

} // namespace detail

/// The graph as MLIR text, whose locations are the C++ lines that made it.
inline std::string toMlir(const Graph &graph) {
  return detail::Printer(graph).print();
}

/// Writes graphs to standard output, and gives the status for `main` to return.
template <std::same_as<Graph>... Graphs>
int emit(const Graphs &...graphs) {
  std::string text = (toMlir(graphs) + ...);
  return std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0;
}

} // namespace attn::dsl

#endif // ATTN_DSL_PRINT_H
