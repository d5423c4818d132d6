#include "dialect/Schedules.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/StringSet.h"

#include <variant>

using namespace mlir;

namespace attn {

using ErrorEmitter = function_ref<InFlightDiagnostic()>;

static LogicalResult verifyTiles(ErrorEmitter emitError, unsigned queries,
                                 unsigned keys) {
  constexpr unsigned maxTile = 1024;
  if (queries == 0 || keys == 0 || queries > maxTile || keys > maxTile)
    return emitError() << "tiles must have 1 to " << maxTile
                       << " queries and keys, not " << queries << " and "
                       << keys;
  return success();
}

LogicalResult CpuScheduleAttr::verify(ErrorEmitter emitError, KeyLoop,
                                      unsigned queries, unsigned keys, unsigned,
                                      unsigned, bool) {
  return verifyTiles(emitError, queries, keys);
}

LogicalResult MmaScheduleAttr::verify(ErrorEmitter emitError, unsigned queries,
                                      unsigned keys, unsigned, unsigned,
                                      unsigned, bool) {
  return verifyTiles(emitError, queries, keys);
}

LogicalResult WgmmaScheduleAttr::verify(ErrorEmitter emitError,
                                        unsigned queries, unsigned keys,
                                        unsigned, unsigned, unsigned, bool,
                                        bool, bool, bool) {
  return verifyTiles(emitError, queries, keys);
}

namespace {

/// The fields of every schedule. One text serves all the attentions of a
/// module, and those may differ in their key loop.
struct Fields {
  Fields() = default;
  explicit Fields(ScheduleAttr schedule);

  llvm::Error set(StringRef name, StringRef value);
  llvm::Error set(StringRef field) {
    return set(field.split('=').first.trim(), field.split('=').second.trim());
  }
  /// Leaves out the fields that the key loop lacks.
  ScheduleAttr toAttr(ErrorEmitter emitError, MLIRContext *context) const;

  StringRef keyLoop;
  unsigned queryTile = 0, keyTile = 0, cacheMib = 0;
  unsigned registerRows = 0, warps = 0, stages = 0;
  bool bf16Parts = false;
  bool tf32 = false, pingPong = false, overlap = false, persistent = false;
  bool fp8 = false;
};

using Member =
    std::variant<StringRef Fields::*, unsigned Fields::*, bool Fields::*>;

constexpr std::pair<StringRef, Member> kMembers[] = {
    {"key_loop", &Fields::keyLoop},
    {"query_tile", &Fields::queryTile},
    {"key_tile", &Fields::keyTile},
    {"cache_mib", &Fields::cacheMib},
    {"register_rows", &Fields::registerRows},
    {"bf16_parts", &Fields::bf16Parts},
    {"warps", &Fields::warps},
    {"stages", &Fields::stages},
    {"tf32", &Fields::tf32},
    {"ping_pong", &Fields::pingPong},
    {"overlap", &Fields::overlap},
    {"persistent", &Fields::persistent},
    {"fp8", &Fields::fp8}};

} // namespace

Fields::Fields(ScheduleAttr schedule)
    : keyLoop(schedule.getLoopName()), queryTile(schedule.getQueryTile()),
      keyTile(schedule.getKeyTile()), cacheMib(schedule.getCacheMib()) {
  if (auto cpu = dyn_cast<CpuScheduleAttr>(schedule)) {
    registerRows = cpu.getRegisterRows();
    bf16Parts = cpu.getBf16Parts();
  } else if (auto mma = dyn_cast<MmaScheduleAttr>(schedule)) {
    warps = mma.getWarps();
    stages = mma.getStages();
    tf32 = mma.getTf32();
  } else {
    auto wgmma = cast<WgmmaScheduleAttr>(schedule);
    warps = wgmma.getWarps();
    stages = wgmma.getStages();
    pingPong = wgmma.getPingPong();
    overlap = wgmma.getOverlap();
    persistent = wgmma.getPersistent();
    fp8 = wgmma.getFp8();
  }
}

ScheduleAttr Fields::toAttr(ErrorEmitter emitError,
                            MLIRContext *context) const {
  if (std::optional<KeyLoop> loop = symbolizeKeyLoop(keyLoop))
    return CpuScheduleAttr::getChecked(emitError, context, *loop, queryTile,
                                       keyTile, cacheMib, registerRows,
                                       bf16Parts);
  if (keyLoop == "mma")
    return MmaScheduleAttr::getChecked(emitError, context, queryTile, keyTile,
                                       cacheMib, warps, stages, tf32);
  if (keyLoop == "wgmma")
    return WgmmaScheduleAttr::getChecked(emitError, context, queryTile, keyTile,
                                         cacheMib, warps, stages, pingPong,
                                         overlap, persistent, fp8);
  emitError() << "a schedule needs a key_loop";
  return {};
}

static bool parseValue(StringRef text, StringRef &keyLoop) {
  keyLoop = text;
  return symbolizeKeyLoop(text) || text == "mma" || text == "wgmma";
}

static bool parseValue(StringRef text, unsigned &count) {
  return !text.getAsInteger(10, count);
}

static bool parseValue(StringRef text, bool &isOn) {
  isOn = text == "true" || text == "1";
  return isOn || text == "false" || text == "0";
}

llvm::Error Fields::set(StringRef name, StringRef value) {
  const auto *known = llvm::find_if(
      kMembers, [&](const auto &member) { return member.first == name; });
  if (known == std::end(kMembers))
    return llvm::createStringError(
        "unknown schedule field '" + name + "'; the fields are " +
        llvm::join(llvm::make_first_range(kMembers), ", "));
  if (!std::visit([&](auto member) { return parseValue(value, this->*member); },
                  known->second))
    return llvm::createStringError("'" + value +
                                   "' is no value for the schedule's " + name);
  return llvm::Error::success();
}

llvm::Error checkScheduleField(StringRef field) { return Fields().set(field); }

bool setsFp8(StringRef fields) {
  Fields all;
  // Those of other kernels have a prefix, and are unknown here.
  for (StringRef field : llvm::split(fields, ','))
    llvm::consumeError(all.set(field));
  return all.fp8;
}

ScheduleAttr overrideSchedule(ScheduleAttr schedule, ArrayRef<StringRef> fields,
                              Location loc) {
  auto refuse = [&] { return emitError(loc); };
  Fields all(schedule);
  for (StringRef field : fields)
    if (llvm::Error error = all.set(field)) {
      refuse() << llvm::toString(std::move(error));
      return {};
    }
  if (isa<CpuScheduleAttr>(schedule) && symbolizeKeyLoop(all.keyLoop) &&
      (all.warps || all.stages || all.tf32 || all.pingPong || all.overlap ||
       all.persistent || all.fp8)) {
    refuse() << "a CPU schedule cannot set warps, stages, tf32, ping_pong, "
                "overlap, persistent or fp8, which are for GPUs";
    return {};
  }
  return all.toAttr(refuse, loc.getContext());
}

std::string spellSchedule(ScheduleAttr schedule) {
  std::string text;
  llvm::raw_string_ostream stream(text);
  schedule.print(stream);
  std::string own = StringRef(text).split('<').second.drop_back().str();
  if (isa<CpuScheduleAttr>(schedule))
    return own;
  return ("key_loop = " + schedule.getLoopName() + ", " + own).str();
}

Attribute AnyScheduleAttr::parse(AsmParser &parser, Type) {
  Fields fields;
  llvm::StringSet<> seen;
  auto parseField = [&]() -> ParseResult {
    SMLoc place = parser.getCurrentLocation();
    StringRef name, word;
    int64_t number = 0;
    if (parser.parseKeyword(&name) || parser.parseEqual() ||
        (parser.parseOptionalKeyword(&word) && parser.parseInteger(number)))
      return failure();
    if (!seen.insert(name).second)
      return parser.emitError(place)
             << "the schedule sets " << name << " twice";
    if (llvm::Error error = word.empty()
                                ? fields.set(name, std::to_string(number))
                                : fields.set(name, word))
      return parser.emitError(place, llvm::toString(std::move(error)));
    return success();
  };
  SMLoc start = parser.getCurrentLocation();
  if (parser.parseCommaSeparatedList(AsmParser::Delimiter::LessGreater,
                                     parseField))
    return {};
  return fields.toAttr([&] { return parser.emitError(start); },
                       parser.getContext());
}

void AnyScheduleAttr::print(AsmPrinter &) const {
  llvm_unreachable("it is read as another attribute");
}

} // namespace attn
