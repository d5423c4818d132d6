// How an expression stores its graph. Nothing here is for users.
//
// Classic expression templates nest their operands, so a value that is used
// twice is stored twice, and n residual layers take 2ⁿ of everything. Here a
// node is named by a hash of what it computes, and each expression holds a flat
// set of nodes. Joining two sets keeps one copy of what they share.

#ifndef ATTN_DSL_DAG_H
#define ATTN_DSL_DAG_H

#include "attn/DSL/Types.h"

#include <bit>
#include <source_location>

namespace attn::dsl::detail {

using Where = std::source_location;
using Id = uint64_t;

enum class Kind {
  /// An argument of the graph. Its pattern is its name.
  Input,
  /// An op with one result, two or none. In its pattern `$n` stands for operand
  /// n, `@n` for that one's type, `@r` for the result's and `#` for the number.
  Op,
  Pair,
  Check,
  /// Result number `integer` of a pair.
  Result,
  /// Its first operand, once the check that is its second has been made.
  After,
  /// A pattern that is no op, but part of its users' text.
  Text,
  /// Its operands, with commas between them.
  List,
  /// A `linalg.generic` of a scalar body, a destination and the tensors read.
  Map,
  /// In such a body: the position along the axis `integer`, and the element of
  /// tensor number `integer`.
  Coordinate,
  Element,
};

constexpr Id mix(Id state, uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15;
  state = (state ^ state >> 32) * 0xd6e8feb86659fd93;
  return state ^ state >> 29;
}

constexpr Id mix(Id state, const char *text) {
  for (; *text; ++text)
    state = (state ^ static_cast<unsigned char>(*text)) * 0x100000001b3;
  return mix(state, uint64_t{1});
}

/// A type with a hash, and an address that nodes can keep.
struct Typing {
  constexpr explicit Typing(const Type &type) : type(type) {
    id = mix(id, type.dtype + 16 * type.isTensor + 32 * type.varies);
    for (int axis = 0; axis < type.rank; ++axis)
      id = mix(mix(id, type.dims[axis].name), type.dims[axis].size);
  }

  Type type;
  Id id = 1;
};

template <Type T>
inline constexpr Typing kTyping{T};

struct Node {
  static constexpr int kMaxOperands = 5;

  Kind kind = Kind::Input;
  const Typing *typing = nullptr;
  const char *pattern = nullptr;
  /// Line 0 means the place of the node's user.
  Where where = {};
  /// The number is `real` if the type is a float.
  int64_t integer = 0;
  double real = 0;
  /// 0 stands for none.
  Id operands[kMaxOperands] = {};
  Id id = 0;

  constexpr const Type &type() const { return typing->type; }
};

/// A node, and all those that it depends on.
class Dag {
public:
  constexpr Dag() = default;

  /// Each operand is a Dag, or the Id of a node in another operand.
  template <typename... Operands>
  constexpr explicit Dag(Node node, const Operands &...operands) {
    static_assert(sizeof...(Operands) <= Node::kMaxOperands);
    node.id = mix(node.typing->id, static_cast<uint64_t>(node.kind));
    node.id = mix(mix(node.id, node.pattern), node.integer);
    node.id = mix(node.id, std::bit_cast<uint64_t>(node.real));
    [[maybe_unused]] Id *slot = node.operands;
    ((*slot = include(operands), node.id = mix(node.id, *slot++)), ...);
    add(node);
    rootId = node.id;
  }

  constexpr const Node &root() const { return (*this)[rootId]; }
  constexpr const Node &operator[](Id id) const {
    return nodes[slots[slotOf(id)] - 1];
  }
  constexpr const Node *begin() const { return nodes; }
  constexpr const Node *end() const { return nodes + count; }

  /// Adds the nodes of `other`, and returns the Id of its root.
  constexpr Id include(const Dag &other) {
    if (count == 0)
      *this = other;
    else if (!slots[slotOf(other.rootId)])
      for (const Node &node : other)
        add(node);
    return other.rootId;
  }
  constexpr Id include(Id id) { return id; }

private:
  static constexpr int kCapacity = 512, kSlots = 2 * kCapacity;

  constexpr int slotOf(Id id) const {
    int slot = id % kSlots;
    while (slots[slot] && nodes[slots[slot] - 1].id != id)
      slot = (slot + 1) % kSlots;
    return slot;
  }

  constexpr void add(const Node &node) {
    int slot = slotOf(node.id);
    if (slots[slot])
      return;
    require(count < kCapacity, "a graph has at most 512 different nodes");
    nodes[count++] = node;
    slots[slot] = count;
  }

  Id rootId = 0;
  uint16_t count = 0;
  Node nodes[kCapacity] = {};
  /// A hash table of positions in `nodes`, counted from 1.
  uint16_t slots[kSlots] = {};
};

template <typename... Operands>
constexpr Dag text(const char *pattern, const Operands &...operands) {
  return Dag({Kind::Text, &kTyping<Type{}>, pattern}, operands...);
}

constexpr Dag integerText(int64_t number) {
  return Dag({Kind::Text, &kTyping<Type{i64}>, "#", {}, number});
}

constexpr Dag realText(double number) {
  return Dag({Kind::Text, &kTyping<Type{f64}>, "#", {}, 0, number});
}

constexpr Dag list() { return text(""); }

template <typename... Rest>
constexpr Dag list(const Dag &first, const Rest &...rest) {
  return Dag({Kind::List, &kTyping<Type{}>, ""}, first, list(rest...));
}

} // namespace attn::dsl::detail

#endif // ATTN_DSL_DAG_H
