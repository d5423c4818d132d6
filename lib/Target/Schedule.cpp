#include "lib/Target/Schedule.h"

#include <variant>

using namespace mlir;
using namespace attn;

Schedule Schedule::from(ScheduleAttr attr) {
  return {attr.getKeyLoop(),  attr.getQueryTile(),    attr.getKeyTile(),
          attr.getCacheMib(), attr.getRegisterRows(), attr.getWarps(),
          attr.getStages(),   attr.getTf32(),         attr.getPingPong(),
          attr.getOverlap(),  attr.getPersistent()};
}

ScheduleAttr Schedule::toAttr(Location loc) const {
  return ScheduleAttr::getChecked([&] { return emitError(loc); },
                                  loc.getContext(), keyLoop, queryTile, keyTile,
                                  cacheMib, registerRows, warps, stages, tf32,
                                  pingPong, overlap, persistent);
}

static bool parseField(StringRef text, unsigned *field) {
  return !text.getAsInteger(10, *field);
}

static bool parseField(StringRef text, bool *field) {
  *field = text == "true" || text == "1";
  return *field || text == "false" || text == "0";
}

static bool parseField(StringRef text, KeyLoop *field) {
  std::optional<KeyLoop> loop = symbolizeKeyLoop(text);
  *field = loop.value_or(*field);
  return loop.has_value();
}

llvm::Error Schedule::override(StringRef text) {
  using Field = std::variant<unsigned *, bool *, KeyLoop *>;
  const std::pair<StringRef, Field> fields[] = {
      {"key_loop", &keyLoop},
      {"query_tile", &queryTile},
      {"key_tile", &keyTile},
      {"cache_mib", &cacheMib},
      {"register_rows", &registerRows},
      {"warps", &warps},
      {"stages", &stages},
      {"tf32", &tf32},
      {"ping_pong", &pingPong},
      {"overlap", &overlap},
      {"persistent", &persistent}};

  SmallVector<StringRef> items;
  text.split(items, ',', /*MaxSplit=*/-1, /*KeepEmpty=*/false);
  for (StringRef item : items) {
    StringRef name = item.split('=').first.trim();
    StringRef value = item.split('=').second.trim();
    const auto *field = llvm::find_if(
        fields, [&](const auto &known) { return known.first == name; });
    if (field == std::end(fields))
      return llvm::createStringError(
          "unknown schedule field '" + name + "'; the fields are " +
          llvm::join(llvm::make_first_range(fields), ", "));
    if (!std::visit([&](auto *to) { return parseField(value, to); },
                    field->second))
      return llvm::createStringError(
          "'" + value + "' is no value for the schedule's " + name);
  }
  return llvm::Error::success();
}

std::vector<std::string> attn::choiceOf(StringRef field, unsigned present,
                                        ArrayRef<unsigned> values) {
  auto spell = [&](unsigned value) {
    return (field + "=" + Twine(value)).str();
  };
  std::vector<std::string> choice = {spell(present)};
  for (unsigned value : values)
    if (value != present)
      choice.push_back(spell(value));
  return choice;
}
