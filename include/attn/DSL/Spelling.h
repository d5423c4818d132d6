// Types, numbers and places as MLIR text.

#ifndef ATTN_DSL_SPELLING_H
#define ATTN_DSL_SPELLING_H

#include "attn/DSL/Dag.h"

#include <charconv>
#include <string>

namespace attn::dsl::detail {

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

/// A name in the message of an attn.require, where `{}` stands for a value.
inline std::string mention(std::string name) {
  for (std::size_t at; (at = name.find("{}")) != std::string::npos;)
    name.insert(at + 1, " ");
  return "'" + name + "'";
}

inline void addToList(std::string &list, const std::string &item) {
  list += list.empty() || item.empty() ? item : ", " + item;
}

inline std::string spell(DType dtype) {
  constexpr const char *kNames[] = {"i1",  "i8",    "i16",      "i32",
                                    "i64", "index", "f8E4M3FN", "f8E5M2",
                                    "f16", "bf16",  "f32",      "f64"};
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
    return std::to_string(node.number);
  auto real = std::bit_cast<double>(node.number);
  // MLIR takes an infinity only as its bits, and any other float with a point.
  constexpr const char *kInfinities[][2] = {
      {"0x7C00", "0xFC00"},
      {"0x7F80", "0xFF80"},
      {"0x7F800000", "0xFF800000"},
      {"0x7FF0000000000000", "0xFFF0000000000000"}};
  if (real == infinity || real == -infinity)
    return kInfinities[node.type().dtype - f16][real < 0];
  char digits[32];
  std::string text(digits, std::to_chars(digits, digits + 32, real).ptr);
  if (text.find('.') == std::string::npos)
    text.insert(std::min(text.find('e'), text.size()), ".0");
  return text;
}

/// MLIR's types have no names for sizes, so they travel with the location, from
/// which `--emit=dot` takes them.
inline std::string spell(const Origin &origin, const Type &type = {}) {
  std::string place = quoted(origin.file) + ":" + std::to_string(origin.line) +
                      ":" + std::to_string(origin.column);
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

} // namespace attn::dsl::detail

#endif // ATTN_DSL_SPELLING_H
