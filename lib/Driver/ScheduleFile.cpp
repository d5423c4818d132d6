#include "lib/Driver/ScheduleFile.h"

#include "lib/Driver/GraphFile.h"
#include "lib/Tiling/ScheduleTable.h"
#include "llvm/Support/FileSystem.h"

#include <fmt/format.h>

using namespace llvm;

static Error checkItem(StringRef item, bool isAloneOnItsLine) {
  std::optional<attn::TableEntry> entry = attn::TableEntry::parse(item);
  if (!entry)
    return attn::checkKernelField(item);
  if (!isAloneOnItsLine)
    return createStringError(
        "an entry of a table has spaces between its fields, and no commas");
  return entry->check();
}

Expected<std::string> attn::readSchedule(StringRef fieldsOrPath) {
  std::string path = fieldsOrPath.str();
  if (fieldsOrPath.trim(", ").empty() ||
      (path.find('=') != path.npos && !sys::fs::is_regular_file(path)))
    return path;
  auto file = MemoryBuffer::getFile(path);
  if (!file)
    return createStringError(
        fmt::format("the schedule '{}' is neither FIELD=VALUE,... nor a file "
                    "that can be read: {}",
                    path, file.getError().message()));

  std::unique_ptr<MemoryBuffer> text = decodeText(std::move(*file));
  if (text->getBuffer().empty())
    return createStringError(fmt::format("the schedule '{}' is empty", path));
  SmallVector<StringRef> fields;
  char newline = text->getBuffer().contains('\n') ? '\n' : '\r';
  auto lines = to_vector(split(text->getBuffer(), newline));
  for (auto [number, line] : enumerate(lines))
    for (StringRef item : split(line.split('#').first, ',')) {
      if (item.trim().empty())
        continue;
      if (Error error = checkItem(fields.emplace_back(item.trim()),
                                  !line.split('#').first.contains(',')))
        return make_error<LocatedError>(fmt::format(
            "{}:{}: error: {}", path, number + 1, toString(std::move(error))));
    }
  return join(fields, ",");
}

Error attn::checkTable(StringRef fields, StringRef target) {
  SetVector<StringRef> chips;
  for (StringRef item : split(fields, ','))
    if (std::optional<TableEntry> entry = TableEntry::parse(item)) {
      if (Error error = entry->check())
        return error;
      chips.insert(entry->getChip());
    }
  if (chips.empty() || chips.contains(target))
    return Error::success();
  return createStringError(
      fmt::format("the table of schedules is for {}, and the target is {}",
                  join(chips, " and "), target.str()));
}

std::string attn::formatSchedule(StringRef comment, StringRef fields) {
  std::string text;
  for (StringRef line : split(comment, '\n'))
    text += ("# " + line + "\n").str();
  if (!fields.empty())
    text += join(split(fields, ','), "\n") + "\n";
  return text;
}
