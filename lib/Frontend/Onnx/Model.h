// A parsed ONNX file, checked as far as it can be without evaluating it.

#ifndef ATTN_FRONTEND_ONNX_MODEL_H
#define ATTN_FRONTEND_ONNX_MODEL_H

#include "lib/Frontend/Onnx/Node.h"
#include "llvm/ADT/StringSet.h"

#include <onnx/onnx_pb.h>

namespace attn::import {

/// Counted once functions and branches are inlined.
constexpr int64_t kMaxNodes = 100000;
/// Of branches and of calls.
constexpr int64_t kMaxNesting = 24;

using Nodes = google::protobuf::RepeatedPtrField<onnx::NodeProto>;

class Model {
public:
  /// Refuses a damaged file, and one with operators that are not supported.
  explicit Model(llvm::StringRef bytes);

  const onnx::GraphProto &graph() const { return proto.graph(); }
  int64_t opset() const { return version; }
  bool hasProducts() const { return multiplies; }
  /// Whether an `If` or an operator's shape depends on the value of this name.
  bool isDecisive(llvm::StringRef name) const {
    return decisive.contains(name);
  }
  /// The function of the model's own that `node` calls, if any.
  const onnx::FunctionProto *findFunction(const onnx::NodeProto &node) const;

private:
  struct Survey;
  int64_t survey(const Nodes &nodes, int64_t depth, Survey &found) const;

  onnx::ModelProto proto;
  int64_t version = 0;
  bool multiplies = false;
  llvm::StringSet<> decisive;
  std::map<std::tuple<std::string, std::string, std::string>,
           const onnx::FunctionProto *>
      functions;
};

const Operator *findOperator(const onnx::NodeProto &node);
bool isBranch(const onnx::NodeProto &node);
/// The node's name, or else that of its first output.
std::string getName(const onnx::NodeProto &node);
std::vector<onnx::AttributeProto>
getDefaultAttributes(const onnx::FunctionProto &function);

/// Puts each node after those whose outputs it reads. The standard asks for
/// that order, but converters that append nodes do not keep it.
std::vector<const onnx::NodeProto *> sortNodes(const Nodes &nodes);

} // namespace attn::import

#endif // ATTN_FRONTEND_ONNX_MODEL_H
