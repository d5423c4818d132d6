// A function from named inputs to results, which becomes one kernel.

#ifndef ATTN_DSL_GRAPH_H
#define ATTN_DSL_GRAPH_H

#include "attn/DSL/Expr.h"

#include <initializer_list>
#include <string_view>

namespace attn::dsl {

namespace detail {
class Printer;
} // namespace detail

/// An input or a result in a graph's lists: `x`, or for a result `{"name", x}`.
struct Port {
  template <Type T>
  constexpr Port(const char *name, const Expr<T> &value)
      : name(name), value(value) {
    ATTN_DSL_CHECK(T.varies == 0,
                   "an expression of coordinates has no shape of "
                   "its own; combine it with a tensor");
  }
  template <Type T>
  constexpr Port(const Expr<T> &value) : Port("", value) {}

  const char *name;
  const detail::Dag &value;
};

class Graph {
public:
  /// The kernel takes `inputs`, in this order.
  constexpr Graph(const char *name, std::initializer_list<Port> inputs,
                  std::initializer_list<Port> results,
                  detail::Where where = detail::Where::current())
      : name(name), where(where) {
    using detail::require;
    require(results.size() > 0, "a graph needs a result");
    require(inputs.size() <= kMaxPorts && results.size() <= kMaxPorts,
            "a graph has at most 128 inputs and 128 results");
    for (const Port &input : inputs) {
      require(input.value.root().kind == detail::Kind::Input && !*input.name,
              "a graph's inputs must come from input() or scalar()");
      this->inputs.add(input.value.root().pattern, nodes.include(input.value));
    }
    for (const Port &result : results)
      this->results.add(result.name, nodes.include(result.value));
    int used = 0;
    for (const detail::Node &node : nodes)
      used += node.kind == detail::Kind::Input;
    require(used == this->inputs.count,
            "a result depends on an input that the graph does not list");
  }

  template <Type T>
  constexpr Graph(const char *name, std::initializer_list<Port> inputs,
                  const Expr<T> &result,
                  detail::Where where = detail::Where::current())
      : Graph(name, inputs, std::initializer_list<Port>{result}, where) {}

private:
  friend class detail::Printer;
  static constexpr std::size_t kMaxPorts = 128;

  struct Ports {
    constexpr void add(const char *name, detail::Id id) {
      for (int i = 0; i < count; ++i)
        detail::require(!*name || std::string_view(name) != names[i],
                        "two inputs, or two results, have the same name");
      names[count] = name;
      ids[count++] = id;
    }

    int count = 0;
    const char *names[kMaxPorts] = {};
    detail::Id ids[kMaxPorts] = {};
  };

  const char *name;
  detail::Where where;
  detail::Dag nodes;
  Ports inputs, results;
};

} // namespace attn::dsl

#endif // ATTN_DSL_GRAPH_H
