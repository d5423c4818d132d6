#include "lib/Frontend/Onnx/InlineData.h"

#include "lib/Emit/WeightStore.h"
#include "llvm/Support/LEB128.h"

#include <google/protobuf/wire_format_lite.h>
#include <onnx/onnx_pb.h>

using namespace llvm;
using google::protobuf::internal::WireFormatLite;
using onnx::TensorProto;

namespace attn::import {

/// Copies `message`, but lets `rewrite` say what stands for the contents of
/// each field `number`, with its tag.
static std::string rewriteFields(StringRef message, int number,
                                 function_ref<std::string(StringRef)> rewrite) {
  google::protobuf::io::CodedInputStream input(
      message.bytes_begin(), static_cast<int>(message.size()));
  std::string result;
  for (size_t begin = 0; begin < message.size();) {
    uint32_t tag = input.ReadTag();
    bool isWanted =
        tag == WireFormatLite::MakeTag(
                   number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED);
    int length = 0;
    if (isWanted ? !input.ReadVarintSizeAsInt(&length) || !input.Skip(length)
                 : !WireFormatLite::SkipField(&input, tag))
      return message.str();
    size_t end = input.CurrentPosition();
    result += isWanted ? rewrite(message.slice(end - length, end))
                       : message.slice(begin, end).str();
    begin = end;
  }
  return result;
}

static std::string encodeField(int number, StringRef contents) {
  std::string field;
  raw_string_ostream stream(field);
  encodeULEB128(WireFormatLite::MakeTag(
                    number, WireFormatLite::WIRETYPE_LENGTH_DELIMITED),
                stream);
  encodeULEB128(contents.size(), stream);
  stream << contents;
  return field;
}

static std::string referToData(StringRef tensor, StringRef model) {
  StringRef data;
  TensorProto rest;
  auto takeData = [&](StringRef contents) {
    data = contents;
    return std::string();
  };
  if (std::ssize(tensor) < kLeastOutsideBytes ||
      !rest.ParseFromString(
          rewriteFields(tensor, TensorProto::kRawDataFieldNumber, takeData)) ||
      data.empty() || rest.data_location() == TensorProto::EXTERNAL)
    return tensor.str();
  rest.set_data_location(TensorProto::EXTERNAL);
  auto set = [&](const char *key, const std::string &value) {
    onnx::StringStringEntryProto *entry = rest.add_external_data();
    entry->set_key(key);
    entry->set_value(value);
  };
  rest.clear_external_data();
  set("location", kOwnFile.str());
  set("offset", std::to_string(data.data() - model.data()));
  set("length", std::to_string(data.size()));
  return rest.SerializeAsString();
}

std::string referToInlineData(StringRef model) {
  constexpr int kGraph = onnx::ModelProto::kGraphFieldNumber;
  constexpr int kInitializer = onnx::GraphProto::kInitializerFieldNumber;
  return rewriteFields(model, kGraph, [&](StringRef graph) {
    return encodeField(
        kGraph, rewriteFields(graph, kInitializer, [&](StringRef tensor) {
          return encodeField(kInitializer, referToData(tensor, model));
        }));
  });
}

} // namespace attn::import
