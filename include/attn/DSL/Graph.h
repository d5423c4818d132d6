// A function from named inputs to results, which becomes one kernel.

#ifndef ATTN_DSL_GRAPH_H
#define ATTN_DSL_GRAPH_H

#include "attn/DSL/Expr.h"

#include <initializer_list>

// Clang's error for a constant that fails has its cause in a note. Where the
// arguments are constants, this one comes before it.
#ifdef __clang__
#define ATTN_DSL_ERROR_IF(condition, message)                                  \
  __attribute__((diagnose_if(condition, message, "error")))
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wgcc-compat"
#else
#define ATTN_DSL_ERROR_IF(condition, message)
#endif
#define ATTN_DSL_UNLISTED                                                      \
  "a result depends on an input that the graph does not list"

namespace attn::dsl {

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

namespace detail {

class Printer;
using Ports = std::initializer_list<Port>;

/// The name of an input that a result needs and `inputs` lacks, or null.
constexpr const char *findUnlisted(Ports inputs, Ports results) {
  Dag all;
  for (const Port &input : inputs)
    all.include(input.value);
  Position listed = all.size();
  for (const Port &result : results)
    all.include(result.value);
  for (Position at = all.size(); at > listed; --at)
    if (all[at].kind == Kind::Input)
      return all[at].pattern;
  return nullptr;
}

/// Clang quotes this call, and so the name.
constexpr void requireListed(const char *input) {
  ATTN_DSL_REQUIRE(!input, ATTN_DSL_UNLISTED);
}

} // namespace detail

class Graph {
public:
  /// The kernel takes `inputs`, in this order.
  constexpr Graph(const char *name, detail::Ports inputs, detail::Ports results,
                  detail::Where where = detail::Where::current())
      ATTN_DSL_ERROR_IF(detail::findUnlisted(inputs, results),
                        ATTN_DSL_UNLISTED)
      : name(name), where(where) {
    using namespace detail;
    ATTN_DSL_REQUIRE(results.size() > 0, "a graph needs a result");
    ATTN_DSL_REQUIRE(results.size() <= kMaxResults,
                     "a graph has at most 1024 results");
    Dag inputNames, resultNames;
    for (const Port &input : inputs) {
      Node node = input.value.root();
      ATTN_DSL_REQUIRE(node.kind == Kind::Input && !*input.name,
                       "a graph's inputs must come from input() or scalar()");
      addName(inputNames, node.pattern, node.number);
      nodes.include(input.value);
    }
    inputCount = nodes.size();
    for (const Port &result : results) {
      if (*result.name)
        addName(resultNames, result.name, 0);
      this->results[resultCount++] = {result.name, nodes.include(result.value)};
    }
    for (Position at = nodes.size(); at > inputCount; --at)
      if (nodes[at].kind == Kind::Input)
        requireListed(nodes[at].pattern);
  }

  template <Type T>
  constexpr Graph(const char *name, detail::Ports inputs, const Expr<T> &result,
                  detail::Where where = detail::Where::current())
      ATTN_DSL_ERROR_IF(detail::findUnlisted(inputs, {result}),
                        ATTN_DSL_UNLISTED)
      : Graph(name, inputs, detail::Ports{result}, where) {}

private:
  friend class detail::Printer;
  friend class Gradient;
  static constexpr std::size_t kMaxResults = 1024;

  struct Result {
    const char *name;
    detail::Position position;
  };

  static constexpr void addName(detail::Dag &names, const char *name,
                                int64_t number) {
    using namespace detail;
    Position before = names.size();
    names.add({Kind::Text, &kTyping<Type{}>, name, {}, number});
    ATTN_DSL_REQUIRE(names.size() > before,
                     "two inputs, or two results, have the same name");
  }

  const char *name;
  detail::Where where;
  /// The inputs come first.
  detail::Dag nodes;
  detail::Position inputCount = 0, resultCount = 0;
  Result results[kMaxResults] = {};
};

/// A graph that is compiled as `name_forward` and `name_backward`.
class Gradient {
public:
  /// The inputs `wrt` get gradients, and the results `of` have cotangents. An
  /// empty list stands for all floats.
  constexpr explicit Gradient(const Graph &graph, detail::Ports wrt = {},
                              detail::Ports of = {})
      : graph(graph) {
    using namespace detail;
    for (const Port &input : wrt) {
      Position at = this->graph.nodes.include(input.value);
      ATTN_DSL_REQUIRE(
          at <= graph.inputCount && input.value.root().type().isFloat(),
          "a gradient is with respect to float inputs of the graph");
      isChosen[at] = true;
    }
    for (const Port &result : of) {
      Position at = this->graph.nodes.include(result.value);
      bool isListed = false;
      for (int i = 0; i < graph.resultCount; ++i)
        if (graph.results[i].position == at)
          isListed = hasCotangent[i] = true;
      ATTN_DSL_REQUIRE(isListed && result.value.root().type().isFloat(),
                       "a gradient is of float results of the graph");
    }
  }

private:
  friend class detail::Printer;

  Graph graph;
  /// By position, and by the number of the result.
  bool isChosen[detail::Dag::kCapacity] = {};
  bool hasCotangent[Graph::kMaxResults] = {};
};

} // namespace attn::dsl

#undef ATTN_DSL_UNLISTED
#undef ATTN_DSL_ERROR_IF
#ifdef __clang__
#pragma clang diagnostic pop
#endif

#endif // ATTN_DSL_GRAPH_H
