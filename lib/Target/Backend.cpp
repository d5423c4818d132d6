#include "lib/Target/Backend.h"

using namespace mlir;

namespace attn {

std::unique_ptr<Backend> Backend::of(Operation *op) {
  FailureOr<Target> target = Target::of(op);
  if (failed(target))
    return nullptr;
  if (const auto *factory = op->getContext()
                                ->getOrLoadDialect<AttnDialect>()
                                ->getRegisteredInterface<BackendFactory>())
    return factory->create(std::move(*target));
  emitError(op->getLoc(),
            "this tool has no back ends; it must call attn::registerDialects");
  return nullptr;
}

std::vector<std::string> choiceOf(StringRef field, unsigned present,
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

} // namespace attn
