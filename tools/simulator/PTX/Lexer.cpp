//===- Lexer.cpp - Splits PTX into tokens ---------------------------------===//

#include "PTX/Lexer.h"

#include "PTX/Fault.h"

#include <algorithm>
#include <cctype>
#include <charconv>

using namespace sim;

static bool isWordCharacter(unsigned char c) {
  return std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.';
}

Lexer::Lexer(std::string_view text) : rest(text) { advance(); }

void Lexer::skipBlanks() {
  while (!rest.empty()) {
    size_t length = 1;
    if (rest.starts_with("//"))
      length = std::min(rest.find('\n'), rest.size());
    else if (rest.starts_with("/*"))
      length = std::min(rest.find("*/"), rest.size() - 2) + 2;
    else if (!std::isspace(static_cast<unsigned char>(rest.front())))
      return;
    tokenLine += std::ranges::count(rest.substr(0, length), '\n');
    rest.remove_prefix(length);
  }
}

void Lexer::advance() {
  skipBlanks();
  size_t length = 0;
  while (length < rest.size()) {
    if (isWordCharacter(rest[length]))
      length += 1;
    else if (rest.substr(length).starts_with("::"))
      length += 2;
    else
      break;
  }
  token = rest.substr(0, std::max<size_t>(length, 1));
  rest.remove_prefix(token.size());
}

bool Lexer::atNumber() const {
  return token == "-" ||
         (!atEnd() && std::isdigit(static_cast<unsigned char>(token.front())));
}

std::string_view Lexer::next() {
  if (atEnd())
    fail("the text ends too early");
  std::string_view taken = token;
  takenLine = tokenLine;
  advance();
  return taken;
}

bool Lexer::accept(std::string_view expected) {
  if (token != expected)
    return false;
  next();
  return true;
}

void Lexer::expect(std::string_view expected) {
  if (!accept(expected))
    fail("expected '{}' but found '{}'", expected, token);
}

uint64_t Lexer::number() {
  bool negative = accept("-");
  std::string_view word = next(), digits = word;
  int base = 10;
  if (word.size() > 2 && word[0] == '0' &&
      std::string_view("xXfFdD").find(word[1]) != std::string_view::npos) {
    base = 16;
    digits.remove_prefix(2);
  }
  if (digits.ends_with('U'))
    digits.remove_suffix(1);
  uint64_t value = 0;
  auto [end, error] =
      std::from_chars(digits.begin(), digits.end(), value, base);
  if (error != std::errc() || end != digits.end())
    fail("expected a number but found '{}'", word);
  return negative ? -value : value;
}

void Lexer::skipLine() {
  rest.remove_prefix(std::min(rest.find('\n'), rest.size()));
  advance();
}
