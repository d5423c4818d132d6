// Writes graphs as MLIR text. This is the only part that runs after compiling.

#ifndef ATTN_DSL_PRINT_H
#define ATTN_DSL_PRINT_H

#include "attn/DSL/Graph.h"

#include "attn/DSL/Spelling.h"

#include <cstdio>
#include <map>
#include <vector>

namespace attn::dsl {
namespace detail {

/// Prints each node once, when its first user needs it.
class Printer {
public:
  explicit Printer(const Graph &graph) : graph(graph) {
    for (Position at = 1; at <= graph.nodes.size(); ++at) {
      const Node &node = nodes.emplace_back(graph.nodes[at]);
      types.push_back(node.kind == Kind::Rule ? spread(node) : node.type());
      coordinates.push_back(findCoordinates(node));
    }
  }

  /// Asks for the gradient by an attribute, which lists positions.
  explicit Printer(const Gradient &gradient) : Printer(gradient.graph) {
    std::string lists;
    auto addList = [&](const std::string &name, const bool *isChosen,
                       int count) {
      std::string items;
      for (int i = 0; i < count; ++i)
        if (isChosen[i])
          addToList(items, std::to_string(i));
      if (!items.empty())
        addToList(lists, name + " = [" + items + "]");
    };
    addList("wrt", gradient.isChosen + 1, graph.inputCount);
    addList("of", gradient.hasCotangent, graph.resultCount);
    attributes = " attributes {attn.gradient = {" + lists + "}}";
  }

  std::string print() {
    std::string arguments, results, values, resultTypes;
    for (Position at = 1; at <= graph.inputCount; ++at) {
      const Node &input = nodes[at];
      std::string name = input.pattern;
      if (input.number >= 0)
        name += "." + std::to_string(input.number);
      function.names[at] = "%arg" + std::to_string(at - 1);
      addToList(arguments, "\n    " + function.names[at] + ": " +
                               spellPort(at, name) +
                               spell(input.origin, types[at]));
      for (int axis = 0; axis < types[at].rank; ++axis)
        if (types[at][axis].isNamed())
          checkSize({at, axis, mention(name)}, input.origin);
    }
    for (int i = 0; i < graph.resultCount; ++i) {
      auto [name, at] = graph.results[i];
      addToList(values, nameOf(at, function, graph.where));
      addToList(resultTypes, spell(types[at]));
      addToList(results, spellPort(at, name));
    }
    return "func.func @" + quoted(graph.name) + "(" + arguments +
           ")\n    -> (" + results + ")" + attributes + " {\n" + function.text +
           "  return " + values + " : " + resultTypes + spell(graph.where) +
           "\n}" + spell(graph.where) + "\n";
  }

private:
  /// The function's body, or that of a map which makes the tensor `result`.
  struct Block {
    Position result = 0;
    std::string text;
    std::map<Position, std::string> names;
    /// The tensors whose elements are the block's arguments.
    std::vector<Position> inputs;
  };

  struct Extent {
    Position tensor;
    int axis;
    /// What a message calls the tensor.
    std::string owner;
  };

  /// A rule takes the scores' size wherever it depends on the coordinate.
  Type spread(const Node &node) const {
    Position rule = node.operand(0), scores = node.operand(1);
    Type span = {types[rule].dtype, true};
    for (int n =
             std::max<int>(std::bit_width(coordinates[rule]), types[rule].rank);
         n > 0; --n)
      span = span.followedBy(
          types[coordinates[rule] >> (n - 1) & 1 ? scores : rule][-n]);
    return span;
  }

  unsigned findCoordinates(const Node &node) const {
    unsigned axes = 0;
    switch (node.kind) {
    case Kind::Coordinate:
      return node.type().varies;
    case Kind::Read:
    case Kind::Twins:
      return coordinates[node.operand(1)];
    case Kind::Elementwise:
    case Kind::Element:
    case Kind::List:
    case Kind::Map:
      for (int i = 0; i < Node::kMaxOperands; ++i)
        axes |= coordinates[node.operand(i)];
      return node.type().isTensor ? axes & node.type().units() : axes;
    default:
      return 0;
    }
  }

  std::string spellPort(Position at, const std::string &name) const {
    return spell(types[at]) +
           (name.empty() ? "" : " {attn.name = " + quoted(name) + "}");
  }

  std::string write(Block &block, const std::string &op, const Origin &origin,
                    const Type &type = {}, const std::string &results = "") {
    std::string name = "%" + std::to_string(definitions++);
    block.text += (block.result ? "    " : "  ") + name + results + " = " + op +
                  spell(origin, type) + "\n";
    return name;
  }

  std::string sizeOf(Position tensor, int axis, const Origin &origin) {
    std::string name = nameOf(tensor, function, origin);
    std::string &size = sizes[{tensor, axis}];
    if (size.empty()) {
      std::string index =
          write(function, "arith.constant " + std::to_string(axis) + " : index",
                origin);
      size = write(function,
                   "tensor.dim " + name + ", " + index + " : " +
                       spell(types[tensor]),
                   origin);
    }
    return size;
  }

  /// Requires a named size to be that of the first input with the name.
  void checkSize(const Extent &extent, const Origin &origin) {
    std::string name = types[extent.tensor][extent.axis].name;
    auto [known, isFirst] = namedSizes.try_emplace(name, extent);
    if (isFirst)
      return;
    const Extent &first = known->second;
    std::string values = sizeOf(first.tensor, first.axis, origin) + ", ";
    values += sizeOf(extent.tensor, extent.axis, origin);
    std::string same =
        write(function, "arith.cmpi eq, " + values + " : index", origin);
    auto place = [](const Extent &each) {
      return "{} in dimension " + std::to_string(each.axis) + " of " +
             each.owner;
    };
    function.text += "  attn.require " + same + ", " +
                     quoted("the size " + mention(name) + " is " +
                            place(first) + ", but " + place(extent)) +
                     "(" + values + ")" + spell(origin) + "\n";
  }

  /// An input may be named like a size that an op computes, as in "past+new".
  void checkComputedSizes(Position at, const Origin &origin) {
    for (int axis = 0; axis < types[at].rank; ++axis) {
      std::string name = types[at][axis].name;
      if (name.find_first_of("+*/") != std::string::npos &&
          namedSizes.contains(name))
        checkSize({at, axis, "a computed tensor"}, origin);
    }
  }

  /// How a user in `block` that comes from `origin` refers to a node.
  std::string nameOf(Position at, Block &block, Origin origin) {
    const Node &node = nodes[at];
    if (node.origin.line != 0)
      origin = node.origin;
    auto operand = [&](int i) {
      return nameOf(node.operand(i), block, origin);
    };
    switch (node.kind) {
    case Kind::Text:
      return expand(at, block, origin);
    case Kind::List: {
      std::string items = operand(0);
      addToList(items, operand(1));
      return items;
    }
    case Kind::Result:
      return operand(0) + "#" + std::to_string(node.number);
    case Kind::Size:
      return sizeOf(node.operand(0), static_cast<int>(node.number), origin);
    case Kind::Element:
      return elementOf(node.operand(0), block, origin);
    case Kind::Twins:
      return operand(0);
    default:
      if (node.kind == Kind::Rule && types[at] == types[node.operand(0)])
        return operand(0);
      return define(at, types[at].varies ? block : function, origin);
    }
  }

  /// A tensor that is broadcast along a coordinate which it depends on has no
  /// element to read there, so the map's body computes it again.
  std::string elementOf(Position at, Block &body, const Origin &origin) {
    if (!types[at].isTensor)
      return nameOf(at, body, origin);
    if (coordinates[at] & ~types[body.result].units())
      return compute(at, body, origin);
    auto input = std::find(body.inputs.begin(), body.inputs.end(), at);
    if (input == body.inputs.end())
      input = body.inputs.insert(input, at);
    return "%element" + std::to_string(input - body.inputs.begin());
  }

  /// One element of an elementwise tensor.
  std::string compute(Position at, Block &body, const Origin &origin) {
    const Node &node = nodes[at];
    if (node.kind == Kind::Elementwise)
      return define(at, body, origin);
    if (node.kind == Kind::Twins)
      return compute(node.operand(1), body, origin);
    // Even a tensor that the formula ignores gives the map its sizes.
    for (int i = 1; node.kind == Kind::Map && i < Node::kMaxOperands; ++i)
      if (types[node.operand(i)].isTensor)
        elementOf(node.operand(i), body, origin);
    return elementOf(node.operand(0), body, origin);
  }

  /// MLIR's elementwise ops take operands of one shape.
  bool needsMap(Position at) const {
    const Node &node = nodes[at];
    for (int i = 0; node.kind == Kind::Elementwise && i < 3; ++i)
      if (node.operand(i) &&
          types[node.operand(i)].of(types[at].dtype) != types[at])
        return types[at].isTensor;
    return node.kind == Kind::Map || node.kind == Kind::Rule;
  }

  std::string define(Position at, Block &block, const Origin &origin) {
    if (block.names.contains(at))
      return block.names[at];
    const Node &node = nodes[at];
    std::string op =
        node.kind == Kind::Coordinate
            ? "linalg.index " +
                  std::to_string(types[block.result].rank + node.number) +
                  " : index"
        : node.kind == Kind::Transpose  ? expandTranspose(at, origin)
        : node.kind == Kind::Slice      ? expandSlice(at, origin)
        : !block.result && needsMap(at) ? expandMap(at, origin)
                                        : expand(at, block, origin);
    block.names[at] = write(
        block, op, origin, block.result ? Type{} : types[at],
        node.kind == Kind::Pair ? ":" + std::to_string(2 + node.number) : "");
    if (node.kind == Kind::Op)
      checkComputedSizes(at, origin);
    return block.names[at];
  }

  std::string expand(Position at, Block &block, const Origin &origin) {
    const Node &node = nodes[at];
    bool onElements = block.result && node.kind == Kind::Elementwise;
    auto operand = [&](char c) {
      return c == 'r' ? at : node.operand(c - '0');
    };
    std::string text;
    std::size_t partBegin = 0;
    bool isPartAbsent = false;
    for (const char *c = node.pattern; *c; ++c) {
      if ((*c == '$' || *c == '@') && !operand(c[1])) {
        isPartAbsent = true;
      } else if (*c == '$') {
        text += onElements ? elementOf(operand(*++c), block, origin)
                           : nameOf(operand(*++c), block, origin);
      } else if (*c == '@') {
        const Type &type = types[operand(*++c)];
        text += onElements ? spell(type.dtype) : spell(type);
      } else if (*c == '~') {
        if (std::exchange(isPartAbsent, false))
          text.resize(partBegin);
        partBegin = text.size();
      } else {
        text += *c == '#' ? spellNumber(node) : std::string(1, *c);
      }
    }
    return text;
  }

  std::string expandTranspose(Position at, const Origin &origin) {
    Position input = nodes[at].operand(0);
    std::string value = nameOf(input, function, origin), order, dynamic;
    auto a = static_cast<int>(nodes[at].number / kMaxRank);
    auto b = static_cast<int>(nodes[at].number % kMaxRank);
    for (int axis = 0; axis < types[at].rank; ++axis) {
      int source = axis == a ? b : axis == b ? a : axis;
      addToList(order, std::to_string(source));
      if (types[at][axis].isNamed())
        addToList(dynamic, sizeOf(input, source, origin));
    }
    return "linalg.transpose ins(" + value + " : " + spell(types[input]) +
           ") " + destination(at, dynamic, origin) + " permutation = [" +
           order + "]";
  }

  std::string expandSlice(Position at, const Origin &origin) {
    Position input = nodes[at].operand(0);
    std::string value = nameOf(input, function, origin);
    std::string offsets, counts, strides;
    for (int axis = 0; axis < types[at].rank; ++axis) {
      int64_t number = nodes[at].number;
      addToList(
          offsets,
          std::to_string(axis == number % kMaxRank ? number / kMaxRank : 0));
      addToList(counts, types[at][axis].isNamed()
                            ? sizeOf(input, axis, origin)
                            : std::to_string(types[at][axis].size));
      addToList(strides, "1");
    }
    return "tensor.extract_slice " + value + "[" + offsets + "] [" + counts +
           "] [" + strides + "] : " + spell(types[input]) + " to " +
           spell(types[at]);
  }

  std::string destination(Position at, const std::string &dynamicSizes,
                          const Origin &origin) {
    std::string type = spell(types[at]);
    return "outs(" +
           write(function, "tensor.empty(" + dynamicSizes + ") : " + type,
                 origin, types[at]) +
           " : " + type + ")";
  }

  std::string expandMap(Position at, const Origin &origin) {
    const Type &result = types[at];
    Block body = {at, {}, {}, {}};
    std::string yielded = compute(at, body, origin);

    std::string maps, loops, values, valueTypes, arguments, dynamic;
    for (int index = 0; Position input : body.inputs) {
      addToList(maps, spellMap(types[input], result));
      addToList(values, nameOf(input, function, origin));
      addToList(valueTypes, spell(types[input]));
      addToList(arguments, "%element" + std::to_string(index++) + ": " +
                               spell(types[input].dtype));
    }
    addToList(maps, spellMap(result, result));
    addToList(arguments, "%unused: " + spell(result.dtype));

    std::vector<Position> models = body.inputs;
    if (nodes[at].kind == Kind::Rule)
      models.push_back(nodes[at].operand(1));
    for (int axis = -result.rank; axis < 0; ++axis) {
      addToList(loops, "\"parallel\"");
      auto model = std::find_if(models.begin(), models.end(), [&](Position m) {
        return types[m][axis].isNamed();
      });
      if (result[axis].isNamed())
        addToList(dynamic,
                  sizeOf(*model, types[*model].positionOf(axis), origin));
    }
    return "linalg.generic {indexing_maps = [" + maps +
           "], iterator_types = [" + loops + "]}\n      " +
           (values.empty() ? "" : "ins(" + values + " : " + valueTypes + ") ") +
           destination(at, dynamic, origin) + " {\n  ^bb0(" + arguments +
           "):\n" + body.text + "    linalg.yield " + yielded + " : " +
           spell(result.dtype) + spell(origin) + "\n  } -> " + spell(result);
  }

  const Graph &graph;
  std::string attributes;
  /// These three are indexed by position.
  std::vector<Node> nodes = {{}};
  std::vector<Type> types = {{}};
  /// As in `Type::varies`, the coordinates that a scalar depends on, or that a
  /// tensor depends on along its static 1s.
  std::vector<unsigned> coordinates = {0};
  std::map<std::string, Extent> namedSizes;
  std::map<std::pair<Position, int>, std::string> sizes;
  Block function;
  int definitions = 0;
};

} // namespace detail

/// The graph as MLIR text, whose locations are the C++ lines that made it.
inline std::string toMlir(const Graph &graph) {
  return detail::Printer(graph).print();
}

inline std::string toMlir(const Gradient &gradient) {
  return detail::Printer(gradient).print();
}

/// Writes graphs to standard output, and gives the status for `main` to return.
template <typename... Graphs>
  requires((std::same_as<Graphs, Graph> || std::same_as<Graphs, Gradient>) &&
           ...)
int emit(const Graphs &...graphs) {
  std::string text = (toMlir(graphs) + ...);
  return std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0;
}

} // namespace attn::dsl

#endif // ATTN_DSL_PRINT_H
