#include "lib/Driver/ScheduleFile.h"

#include "dialect/Schedules.h"
#include "lib/Driver/GraphFile.h"
#include "lib/Tiling/ChooseSchedule.h"
#include "llvm/Support/FileSystem.h"

#include <fmt/format.h>

using namespace llvm;

static Error checkField(StringRef field) {
  attn::takeKernelPrefix(field);
  return attn::checkScheduleField(field);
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
      if (Error error = checkField(fields.emplace_back(item.trim())))
        return make_error<LocatedError>(fmt::format(
            "{}:{}: error: {}", path, number + 1, toString(std::move(error))));
    }
  return join(fields, ",");
}

std::string attn::formatSchedule(StringRef comment, StringRef fields) {
  std::string text;
  for (StringRef line : split(comment, '\n'))
    text += ("# " + line + "\n").str();
  if (!fields.empty())
    text += join(split(fields, ','), "\n") + "\n";
  return text;
}
