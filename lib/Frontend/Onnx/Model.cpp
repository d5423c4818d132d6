#include "lib/Frontend/Onnx/Model.h"

#include "lib/Frontend/Onnx/InlineData.h"
#include "llvm/ADT/DenseMap.h"
#include "llvm/ADT/StringExtras.h"

using namespace llvm;
using onnx::FunctionProto;
using onnx::NodeProto;

namespace attn::import {

static constexpr int64_t kFirstOpset = 11, kLastOpset = 29;

/// The input of GroupQueryAttention that says how long its caches become.
static constexpr int kTotalLength = 6;

/// Fields that are newer than the oldest protobuf classes that we build with.
static constexpr int kNodeOverload = 8, kFunctionDefaults = 11,
                     kFunctionOverload = 13;

/// The strings or messages in a field, whether or not the class knows of it.
static std::vector<std::string>
readField(const google::protobuf::Message &message, int number) {
  const google::protobuf::FieldDescriptor *known =
      message.GetDescriptor()->FindFieldByNumber(number);
  google::protobuf::UnknownFieldSet all;
  if (known)
    all.ParseFromString(message.SerializeAsString());
  const google::protobuf::UnknownFieldSet &fields =
      known ? all : message.GetReflection()->GetUnknownFields(message);
  std::vector<std::string> contents;
  for (int i = 0; i < fields.field_count(); ++i)
    if (fields.field(i).number() == number &&
        fields.field(i).type() ==
            google::protobuf::UnknownField::TYPE_LENGTH_DELIMITED)
      contents.emplace_back(fields.field(i).length_delimited());
  return contents;
}

std::vector<onnx::AttributeProto>
getDefaultAttributes(const FunctionProto &function) {
  std::vector<onnx::AttributeProto> attributes;
  for (const std::string &bytes : readField(function, kFunctionDefaults))
    if (!attributes.emplace_back().ParseFromString(bytes))
      refuse("an attribute of the function '{}' is damaged", function.name());
  return attributes;
}

static bool isStandard(StringRef domain) {
  return domain.empty() || domain == "ai.onnx";
}

static std::string getFullType(const NodeProto &node) {
  return (isStandard(node.domain()) ? "" : node.domain() + ".") +
         node.op_type();
}

const Operator *findOperator(const NodeProto &node) {
  static const StringMap<const Operator *> operators = [] {
    StringMap<const Operator *> byName;
    for (ArrayRef<Operator> table :
         {getAttentionOperators(), getElementwiseOperators(),
          getFusedNormOperators(), getIndexingOperators(),
          getProductOperators(), getQuantizedOperators(),
          getRecurrenceOperators(), getReductionOperators(),
          getRotaryOperators(), getRuntimeAttentionOperators(),
          getScatterOperators(), getShapeOperators()})
      for (const Operator &entry : table)
        byName[entry.name] = &entry;
    return byName;
  }();
  return operators.lookup(getFullType(node));
}

bool isBranch(const NodeProto &node) {
  return isStandard(node.domain()) && node.op_type() == "If";
}

std::string getName(const NodeProto &node) {
  return node.name().empty() && node.output_size() > 0 ? node.output(0)
                                                       : node.name();
}

const FunctionProto *Model::findFunction(const NodeProto &node) const {
  if (functions.empty() || findOperator(node))
    return nullptr;
  auto found = functions.find({node.domain(), node.op_type(),
                               join(readField(node, kNodeOverload), "")});
  return found == functions.end() ? nullptr : found->second;
}

struct Model::Survey {
  /// The names of nodes, by operator.
  std::map<std::string, std::vector<std::string>> unsupported;
  DenseMap<const FunctionProto *, int64_t> functionSizes;
  bool hasProducts = false;
  StringSet<> decisive;
};

/// Returns the number of nodes after inlining.
int64_t Model::survey(const Nodes &nodes, int64_t depth, Survey &found) const {
  if (depth > kMaxNesting)
    refuse("branches and functions nest more than {} deep", kMaxNesting);
  int64_t count = 0;
  for (const NodeProto &node : nodes) {
    if (const FunctionProto *function = findFunction(node)) {
      if (!found.functionSizes.contains(function)) {
        int64_t size = survey(function->node(), depth + 1, found);
        found.functionSizes[function] = size;
      }
      count += found.functionSizes[function];
    } else if (!findOperator(node) && !isBranch(node)) {
      found.unsupported[getFullType(node)].push_back(getName(node));
    }
    StringRef type = node.op_type();
    found.hasProducts |= type.ends_with("Attention") ||
                         type.ends_with("MatMul") ||
                         is_contained({"Einsum", "Gemm", "MatMulNBits"}, type);
    if (isBranch(node) && node.input_size() > 0)
      found.decisive.insert(node.input(0));
    if (type == "GroupQueryAttention" && node.input_size() > kTotalLength)
      found.decisive.insert(node.input(kTotalLength));
    for (const onnx::AttributeProto &attribute : node.attribute())
      if (attribute.has_g())
        count += survey(attribute.g().node(), depth + 1, found);
    if (++count > kMaxNodes)
      refuse("the model has more than {} nodes", kMaxNodes);
  }
  return count;
}

Model::Model(StringRef bytes) {
  if (bytes.starts_with("version https://git-lfs"))
    refuse("this is a Git LFS pointer, not the model; run 'git lfs pull'");
  if (bytes.size() > INT_MAX)
    refuse("an ONNX file holds less than 2 GiB; save the weights as external "
           "data");
  if (!proto.ParseFromString(referToInlineData(bytes)) || !proto.has_graph() ||
      proto.opset_import().empty())
    refuse("not a whole ONNX model; the file is truncated, damaged or of "
           "another format");
  for (const onnx::OperatorSetIdProto &set : proto.opset_import())
    if (isStandard(set.domain()))
      version = set.version();
  for (const FunctionProto &function : proto.functions()) {
    functions[{function.domain(), function.name(),
               join(readField(function, kFunctionOverload), "")}] = &function;
    for (const onnx::OperatorSetIdProto &set : function.opset_import())
      if (isStandard(set.domain()) && version == 0)
        version = set.version();
  }

  Survey found;
  survey(graph().node(), 0, found);
  multiplies = found.hasProducts;
  decisive = std::move(found.decisive);
  std::string list;
  for (const auto &[name, nodes] : found.unsupported)
    list += fmt::format("\n  {}: '{}'", name, fmt::join(nodes, "', '"));
  if (!list.empty())
    refuse("these operators are not supported:{}", list);
  if (version < kFirstOpset || version > kLastOpset)
    refuse("the model has opset {}, and opsets {} to {} are supported; "
           "onnx.version_converter can change it",
           version, kFirstOpset, kLastOpset);
}

/// Also those that the nodes of its branches read.
static void collectInputs(const NodeProto &node,
                          SmallVectorImpl<StringRef> &names) {
  append_range(names, node.input());
  for (const onnx::AttributeProto &attribute : node.attribute()) {
    SmallVector<StringRef> read;
    for (const NodeProto &inner : attribute.g().node())
      collectInputs(inner, read);
    for (const onnx::ValueInfoProto &output : attribute.g().output())
      read.push_back(output.name());
    for (const onnx::ValueInfoProto &input : attribute.g().input())
      erase(read, input.name());
    append_range(names, read);
  }
}

std::vector<const NodeProto *> sortNodes(const Nodes &nodes) {
  DenseMap<StringRef, const NodeProto *> producers;
  for (const NodeProto &node : nodes)
    for (const std::string &name : node.output())
      if (!name.empty() && !producers.try_emplace(name, &node).second)
        refuse("two nodes compute '{}'", name);

  std::vector<const NodeProto *> sorted;
  DenseMap<const NodeProto *, bool> isPlaced;
  std::vector<std::pair<const NodeProto *, SmallVector<StringRef, 2>>> stack;
  auto visit = [&](const NodeProto *node) {
    auto [entry, isNew] = isPlaced.try_emplace(node, false);
    if (isNew) {
      stack.push_back({node, {}});
      collectInputs(*node, stack.back().second);
    } else if (!entry->second) {
      refuse("the node '{}' depends on its own output", getName(*node));
    }
  };
  for (const NodeProto &root : nodes) {
    visit(&root);
    while (!stack.empty()) {
      auto &[node, pending] = stack.back();
      if (pending.empty()) {
        isPlaced[node] = true;
        sorted.push_back(node);
        stack.pop_back();
      } else if (const auto *next = producers.lookup(pending.pop_back_val())) {
        visit(next);
      }
    }
  }
  return sorted;
}

} // namespace attn::import
