#include "lib/Frontend/Onnx/Node.h"

#include "lib/Frontend/Onnx/Weights.h"
#include "llvm/Support/ScopedPrinter.h"

#include <onnx/onnx_pb.h>

using namespace mlir;
using onnx::AttributeProto;

namespace attn::import {

static std::string nameType(const Tensor &tensor) {
  if (tensor.format)
    return tensor.format->name.str();
  return tensor.isUnsigned ? "ui8" : llvm::to_string(tensor.element());
}

bool Node::has(size_t input) const {
  return input < inputs.size() && inputs[input].value;
}

const Tensor &Node::operator[](size_t input) const {
  if (!has(input))
    refuse("input {} is missing", input);
  return inputs[input];
}

void Node::refuseInput(size_t input, StringRef name) const {
  if (has(input))
    refuse("the input '{}' is not supported", name.str());
}

const Tensor &Node::floats(size_t input, int64_t minRank) const {
  const Tensor &tensor = (*this)[input];
  if (!tensor.isFloat() || tensor.format)
    refuse("input {} must hold floats, not {}", input, nameType(tensor));
  if (tensor.rank() < minRank)
    refuse("input {} needs at least {} dimensions, but has the shape {}", input,
           minRank, emit.print(tensor.shape));
  return tensor;
}

const Tensor &Node::indices(size_t input) const {
  const Tensor &tensor = (*this)[input];
  if (tensor.isFloat() || tensor.isBoolean() || tensor.format)
    refuse("input {} must hold integers, not {}", input, nameType(tensor));
  return tensor;
}

Shape Node::sizes(size_t input) const {
  const Tensor &tensor = indices(input);
  if (!tensor.known)
    refuse("input {} decides the result's shape, so it must follow from "
           "constants and from the shapes of the model's inputs, not from "
           "their data",
           input);
  return llvm::map_to_vector<4>(*tensor.known, [&](Value scalar) {
    return emit.symbols.requireUnwrapped(emit.symbols.sizeOf(scalar));
  });
}

Size Node::size(size_t input) const {
  Shape all = sizes(input);
  if (all.size() != 1)
    refuse("input {} must have one element, not {}", input, all.size());
  return all.front();
}

Integers Node::constants(size_t input) const {
  return llvm::map_to_vector(sizes(input), [&](const Size &size) {
    std::optional<int64_t> number = size.asConstant();
    if (!number)
      refuse("input {} must be constant, but holds {}", input,
             emit.symbols.print(size));
    return *number;
  });
}

static const AttributeProto *find(const Node &node, StringRef name,
                                  AttributeProto::AttributeType type) {
  const AttributeProto *attribute = node.attributes.lookup(name);
  if (attribute && attribute->type() != type)
    refuse("the attribute '{}' must have the type {}", name.str(),
           AttributeProto::AttributeType_Name(type));
  return attribute;
}

int64_t Node::integer(StringRef name, std::optional<int64_t> otherwise) const {
  if (const AttributeProto *attribute = find(*this, name, AttributeProto::INT))
    return attribute->i();
  if (!otherwise)
    refuse("the attribute '{}' is missing", name.str());
  return *otherwise;
}

void Node::requireDefault(StringRef name, int64_t number) const {
  if (integer(name, number) != number)
    refuse("only a '{}' of {} is supported", name.str(), number);
}

double Node::real(StringRef name, double otherwise) const {
  const AttributeProto *attribute = find(*this, name, AttributeProto::FLOAT);
  return attribute ? attribute->f() : otherwise;
}

std::string Node::text(StringRef name, StringRef otherwise) const {
  const AttributeProto *attribute = find(*this, name, AttributeProto::STRING);
  return attribute ? attribute->s() : otherwise.str();
}

std::optional<Integers> Node::integers(StringRef name) const {
  if (const AttributeProto *attribute = find(*this, name, AttributeProto::INTS))
    return Integers(attribute->ints().begin(), attribute->ints().end());
  return std::nullopt;
}

std::optional<Integers> Node::integers(StringRef name, size_t input) const {
  return has(input) ? constants(input) : integers(name);
}

Tensor Node::tensor(StringRef name) const {
  const AttributeProto &attribute = *attributes.at(name);
  onnx::TensorProto numbers;
  switch (attribute.type()) {
  case AttributeProto::TENSOR:
    return weights.load(attribute.t());
  case AttributeProto::INT:
    numbers.add_int64_data(attribute.i());
    break;
  case AttributeProto::FLOAT:
    numbers.add_float_data(attribute.f());
    break;
  case AttributeProto::INTS:
    *numbers.mutable_int64_data() = attribute.ints();
    numbers.add_dims(attribute.ints_size());
    break;
  case AttributeProto::FLOATS:
    *numbers.mutable_float_data() = attribute.floats();
    numbers.add_dims(attribute.floats_size());
    break;
  default:
    refuse("the attribute '{}' must hold numbers", name.str());
  }
  bool isInteger = attribute.type() == AttributeProto::INT ||
                   attribute.type() == AttributeProto::INTS;
  numbers.set_data_type(isInteger ? onnx::TensorProto::INT64
                                  : onnx::TensorProto::FLOAT);
  return weights.load(numbers);
}

Type Node::elementType(StringRef name) const {
  return getElementType(emit.b, integer(name));
}

int64_t normalize(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank)
    refuse("there is no axis {} among {} dimensions", axis, rank);
  return axis < 0 ? axis + rank : axis;
}

Integers normalize(ArrayRef<int64_t> axes, int64_t rank) {
  Integers result;
  for (int64_t axis : axes) {
    if (llvm::is_contained(result, normalize(axis, rank)))
      refuse("axis {} is given twice", axis);
    result.push_back(normalize(axis, rank));
  }
  return result;
}

void requireSameType(ArrayRef<Tensor> tensors) {
  for (const Tensor &tensor : tensors)
    if (nameType(tensor) != nameType(tensors.front()))
      refuse("the inputs must have one type, but have {} and {}",
             nameType(tensors.front()), nameType(tensor));
}

Tensor wrapToBytes(Emitter &emit, const Tensor &tensor) {
  Type held = emit.b.getI16Type();
  Tensor bytes = emit.map(
      held, tensor, [&](Elements x) { return x[0].to(held) & UINT8_MAX; });
  bytes.isUnsigned = bytes.isNonNegative = true;
  return bytes;
}

} // namespace attn::import
