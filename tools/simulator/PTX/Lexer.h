//===- Lexer.h - Splits PTX into tokens -----------------------------------===//

#ifndef SIMULATOR_PTX_LEXER_H
#define SIMULATOR_PTX_LEXER_H

#include <cstdint>
#include <string_view>

namespace sim {

/// A token is a word, dots and all (`ld.shared::cta.b32`, `%tid.x`, `0x10`), or
/// one character of punctuation.
class Lexer {
public:
  explicit Lexer(std::string_view text);

  bool atEnd() const { return token.empty(); }
  bool atNumber() const;
  std::string_view peek() const { return token; }
  /// The line of the last token that was taken.
  uint32_t line() const { return takenLine; }

  std::string_view next();
  bool accept(std::string_view expected);
  void expect(std::string_view expected);
  /// The bits of an integer, or of a float in hexadecimal (`0f3F800000`).
  uint64_t number();
  /// Drops the line that the next token is on.
  void skipLine();

private:
  void skipBlanks();
  void advance();

  std::string_view rest, token;
  uint32_t tokenLine = 1, takenLine = 1;
};

} // namespace sim

#endif // SIMULATOR_PTX_LEXER_H
