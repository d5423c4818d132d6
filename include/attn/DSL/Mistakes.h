// Makes a compiler's first error say what is wrong with a graph.

#ifndef ATTN_DSL_MISTAKES_H
#define ATTN_DSL_MISTAKES_H

#include <stdexcept>
#include <utility>

/// For a condition on types. Given the condition itself, a static_assert of
/// clang's would spell out every type in it before the words.
#define ATTN_DSL_CHECK(condition, message)                                     \
  do {                                                                         \
    constexpr bool kFits = condition;                                          \
    static_assert(kFits, message);                                             \
  } while (false)

/// For a condition on values.
#define ATTN_DSL_REQUIRE(condition, message)                                   \
  ((condition) ? void() : ::attn::dsl::detail::report<message>(message))

namespace attn::dsl::detail {

/// Text as a template argument.
template <std::size_t N>
struct Words {
  constexpr Words(const char (&words)[N])
      : Words(words, std::make_index_sequence<N>()) {}
  /// Clang shows an array as text only if it is initialised at once.
  template <std::size_t... Positions>
  constexpr Words(const char *words, std::index_sequence<Positions...>)
      : text{words[Positions]...} {}

  char text[N];
};

/// This is not constexpr, so while compiling a call is an error that names the
/// function, and with it the words.
template <Words Cause>
[[noreturn]] void mistake(const char *words) {
  throw std::invalid_argument(words);
}

/// Clang cuts long template arguments short, but quotes this call in full.
template <Words Message>
constexpr void report(const char *words) {
  if (words)
    mistake<Message>(words);
}

} // namespace attn::dsl::detail

#endif // ATTN_DSL_MISTAKES_H
