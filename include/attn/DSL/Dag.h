// How an expression stores its graph. Nothing here is for users.
//
// Classic expression templates nest their operands, so a value that is used
// twice is stored twice, and n residual layers take 2ⁿ of everything. Here a
// node is named by a hash of what it computes, and each expression holds a flat
// set of nodes. Joining two sets keeps one copy of what they share.

#ifndef ATTN_DSL_DAG_H
#define ATTN_DSL_DAG_H

#include "attn/DSL/Types.h"

#include <array>
#include <bit>
#include <source_location>

#include <sys/resource.h>

namespace attn::dsl::detail {

using Where = std::source_location;
using Id = uint64_t;
/// Of a node in its Dag, counted from 1. 0 stands for none.
using Position = uint16_t;

enum class Kind {
  /// An argument of the graph. Its pattern is its name, and a number that is
  /// not negative follows that.
  Input,
  /// An op with one result, or 2 + `number`. In its pattern `$n` stands for
  /// operand n,
  /// `@n` for that one's type, `@r` for the result's and `#` for the number.
  /// What lies between two `~` is left out if its operand is.
  Op,
  Pair,
  /// Result `number` of a pair.
  Result,
  /// A pattern that is no op, but part of its users' text.
  Text,
  /// Its operands, with commas between them.
  List,
  /// The size of dimension `number`.
  Size,
  /// Exchanges the dimensions `number / kMaxRank` and `number % kMaxRank`.
  Transpose,
  /// Begins at `number / kMaxRank` of dimension `number % kMaxRank`.
  Slice,
  /// An op on one element of each operand, which broadcast.
  Elementwise,
  /// A tensor of a scalar formula, shaped like the other operands.
  Map,
  /// In a formula: the position along the axis `number`, the operand's element
  /// at that position, and its element at a list of indices.
  Coordinate,
  Element,
  Read,
  /// A mask's rule as a tensor, for the scores that are the second operand.
  Rule,
  /// One tensor as an op of the dialect, and again as elementwise ops.
  Twins,
};

constexpr Id mix(Id state, uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15;
  state = (state ^ state >> 32) * 0xd6e8feb86659fd93;
  return state ^ state >> 29;
}

constexpr Id mix(Id state, const char *text) {
  while (*text)
    state = (state ^ static_cast<unsigned char>(*text++)) * 0x100000001b3;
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

/// Where a node comes from.
struct Origin {
  constexpr Origin() = default;
  constexpr Origin(Where where, bool isMasked = false)
      : file(where.file_name()), line(where.line()), column(where.column()),
        isMasked(isMasked) {}

  const char *file = "";
  /// Line 0 means the place of the node's user.
  uint32_t line = 0;
  uint16_t column = 0;
  /// Whether the infinities of a mask reach it.
  bool isMasked = false;
};

struct Node {
  static constexpr int kMaxOperands = 4;

  constexpr const Type &type() const { return typing->type; }
  constexpr Position operand(int index) const { return operands >> 16 * index; }

  Kind kind = Kind::Input;
  const Typing *typing = nullptr;
  const char *pattern = "";
  Origin origin = {};
  /// For `#`, the bits of a double if the type is a float.
  int64_t number = 0;
  uint64_t operands = 0;
};

class Dag;

/// An optional operand that is absent.
struct None {};

/// A node of some Dag, as an operand.
struct Use {
  constexpr Use() = default;
  constexpr Use(None) {}
  constexpr Use(const Dag &dag);
  constexpr Use(const Dag &dag, Position position)
      : dag(&dag), position(position) {}

  constexpr Node node() const;
  constexpr Use operand(int index) const {
    return {*dag, node().operand(index)};
  }

  const Dag *dag = nullptr;
  /// Test this for absence: g++ 12 cannot compare a temporary's address to
  /// null.
  Position position = 0;
};

/// A node, and all those that it depends on, each after its operands.
///
/// Every op copies its largest operand, so the compiler's time and memory go
/// with the number of scalars in use here. Hence the packed columns.
class Dag {
public:
  static constexpr int kCapacity = 8192;

  constexpr Dag() = default;
  template <typename... Operands>
  constexpr explicit Dag(Node node, const Operands &...operands)
      : Dag(largestOf({Use(operands)...})) {
    static_assert(sizeof...(Operands) <= Node::kMaxOperands);
    [[maybe_unused]] int index = 0;
    ((node.operands |= uint64_t{include(Use(operands))} << 16 * index++), ...);
    rootPosition = add(node);
  }

  constexpr Position size() const { return count; }
  constexpr Node root() const { return (*this)[rootPosition]; }
  constexpr Node operator[](Position at) const {
    Node node = {static_cast<Kind>(details[at] >> 17 & 31),
                 typings[at],
                 patterns[at],
                 {},
                 numbers[at],
                 links[at]};
    node.origin.file = files[at];
    node.origin.line = details[at] >> 38;
    node.origin.column = details[at] >> 22;
    node.origin.isMasked = details[at] >> 16 & 1;
    return node;
  }

  /// Adds a node whose operands are here, unless it is here itself.
  constexpr Position add(const Node &node) {
    Id id = mix(node.typing->id + static_cast<Id>(node.kind), node.pattern);
    id = mix(id, node.number);
    for (int i = 0; i < Node::kMaxOperands; ++i)
      id = mix(id, ids[node.operand(i)]);
    Position known = find(id);
    return known ? known : append(node, id);
  }

  /// Adds a node of another Dag, and those that it depends on.
  constexpr Position include(Use use) {
    if (!use.position)
      return 0;
    const Dag &other = *use.dag;
    if (Position known = find(other.ids[use.position]))
      return known;
    // Compilers allow too little recursion for a deep graph.
    Position pending[kCapacity] = {use.position};
    for (int top = 0; top >= 0;) {
      Node node = other[pending[top]];
      uint64_t operands = 0;
      Position missing = 0;
      for (int i = 0; i < Node::kMaxOperands && node.operands >> 16 * i; ++i) {
        Position at = node.operand(i) ? find(other.ids[node.operand(i)]) : 0;
        operands |= uint64_t{at} << 16 * i;
        if (!at && !missing)
          missing = node.operand(i);
      }
      node.operands = operands;
      if (missing)
        pending[++top] = missing;
      else
        append(node, other.ids[pending[top--]]);
    }
    return count;
  }

  static constexpr const Dag &largestOf(std::initializer_list<Use> uses);

private:
  friend struct Use;
  static constexpr int kBuckets = 256;

  constexpr Position find(Id id) const {
    Position at = buckets[id % kBuckets];
    while (at && ids[at] != id)
      at = static_cast<Position>(details[at]);
    return at;
  }

  constexpr Position append(const Node &node, Id id) {
    ATTN_DSL_REQUIRE(count + 1 < kCapacity,
                     "a graph has at most 8191 inputs, constants and ops");
    ids[++count] = id;
    typings[count] = node.typing;
    patterns[count] = node.pattern;
    files[count] = node.origin.file;
    numbers[count] = node.number;
    links[count] = node.operands;
    details[count] = buckets[id % kBuckets] | node.origin.isMasked << 16 |
                     static_cast<uint64_t>(node.kind) << 17 |
                     uint64_t{node.origin.column} << 22 |
                     uint64_t{node.origin.line} << 38;
    return buckets[id % kBuckets] = count;
  }

  Position rootPosition = 0, count = 0;
  /// A hash table: the last node of each bucket.
  Position buckets[kBuckets] = {};
  Id ids[kCapacity] = {};
  const Typing *typings[kCapacity] = {};
  const char *patterns[kCapacity] = {}, *files[kCapacity] = {};
  int64_t numbers[kCapacity] = {};
  uint64_t links[kCapacity] = {};
  /// From the lowest bit: the bucket's previous node, whether the node is
  /// masked, its kind, its column and its line.
  uint64_t details[kCapacity] = {};
};

inline constexpr Dag kNoNodes = {};

constexpr const Dag &Dag::largestOf(std::initializer_list<Use> uses) {
  const Dag *largest = &kNoNodes;
  for (Use use : uses)
    if (use.position && use.dag->count > largest->count)
      largest = use.dag;
  return *largest;
}

constexpr Use::Use(const Dag &dag) : Use(dag, dag.rootPosition) {}
constexpr Node Use::node() const { return (*dag)[position]; }

/// An expression outside a constant lies on the stack, where Linux's usual 8
/// MiB would hold 17 of them. It leaves the main thread room to grow to 128.
inline const bool kStackIsWide = [] {
  constexpr rlim_t kWanted = 120 << 20;
  rlimit limit = {};
  if (getrlimit(RLIMIT_STACK, &limit) != 0 || limit.rlim_cur >= kWanted)
    return false;
  limit.rlim_cur = limit.rlim_max < kWanted ? limit.rlim_max : kWanted;
  return setrlimit(RLIMIT_STACK, &limit) == 0;
}();

constexpr int64_t bitsOf(double number) {
  return std::bit_cast<int64_t>(number);
}

template <typename... Operands>
constexpr Dag text(const char *pattern, const Operands &...operands) {
  return Dag({Kind::Text, &kTyping<Type{}>, pattern}, operands...);
}

constexpr Dag integerText(int64_t number, const char *pattern = "#") {
  return Dag({Kind::Text, &kTyping<Type{i64}>, pattern, {}, number});
}

constexpr Dag realText(double number, const char *pattern = "#") {
  return Dag({Kind::Text, &kTyping<Type{f64}>, pattern, {}, bitsOf(number)});
}

constexpr Dag list() { return text(""); }

template <typename... Rest>
constexpr Dag list(const Dag &first, const Rest &...rest) {
  return Dag({Kind::List, &kTyping<Type{}>}, first, list(rest...));
}

} // namespace attn::dsl::detail

#endif // ATTN_DSL_DAG_H
