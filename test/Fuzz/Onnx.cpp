// A model that is accepted gives a graph that verifies.
//
// Changing bytes mostly breaks a model's encoding, which only tests Protobuf.
// So most mutations here change one field of the decoded model.
#include "test/Fuzz/Graphs.h"

#include <onnx/onnx_pb.h>

#include <random>

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerMutate(char *data, size_t size, size_t capacity);

llvm::Error fuzz(llvm::StringRef bytes) {
  auto graph = readGraph(recentContext(), bytes, "fuzzed.onnx");
  if (!graph)
    return graph.takeError();
  require(succeeded(mlir::verify(**graph)), "an imported graph verifies");
  return llvm::Error::success();
}

namespace {

/// One value of a field. `index` is -1 unless the field is repeated.
struct Place {
  Message *message;
  const FieldDescriptor *field;
  int index;

  const google::protobuf::Reflection &access() const {
    return *message->GetReflection();
  }
  std::string text() const {
    return index < 0 ? access().GetString(*message, field)
                     : access().GetRepeatedString(*message, field, index);
  }
};

class Mutator {
public:
  Mutator(Message &model, unsigned seed) : random(seed) { collect(model); }

  void mutate() {
    if (places.empty())
      return;
    const Place &place = pick(places);
    if (random() % 8 == 0)
      return remove(place);
    auto [message, field, index] = place;
    const auto &access = place.access();
    switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT64:
      return index < 0 ? access.SetInt64(message, field, number())
             : random() % 4
                 ? access.SetRepeatedInt64(message, field, index, number())
                 : access.AddInt64(message, field, number());
    case FieldDescriptor::CPPTYPE_INT32:
      if (index < 0) // These are element types.
        access.SetInt32(message, field, static_cast<int32_t>(random() % 24));
      return;
    case FieldDescriptor::CPPTYPE_STRING:
      return index < 0
                 ? access.SetString(message, field, text(place))
                 : access.SetRepeatedString(message, field, index, text(place));
    case FieldDescriptor::CPPTYPE_MESSAGE:
      if (index >= 0)
        access.AddMessage(message, field)
            ->CopyFrom(access.GetRepeatedMessage(*message, field, index));
      return;
    default:
      return remove(place);
    }
  }

private:
  template <typename Range>
  const Range::value_type &pick(const Range &range) {
    return range[random() % range.size()];
  }

  void collect(Message &message) {
    const auto &access = *message.GetReflection();
    std::vector<const FieldDescriptor *> fields;
    access.ListFields(message, &fields);
    for (const FieldDescriptor *field : fields) {
      bool repeats = field->is_repeated();
      int end = repeats ? std::min(access.FieldSize(message, field), 500) : 0;
      for (int index = repeats ? 0 : -1; index < end; ++index) {
        places.push_back({&message, field, index});
        if (field->message_type())
          collect(repeats
                      ? *access.MutableRepeatedMessage(&message, field, index)
                      : *access.MutableMessage(&message, field));
      }
    }
  }

  static void remove(const Place &place) {
    if (place.index < 0)
      return place.access().ClearField(place.message, place.field);
    place.access().RemoveLast(place.message, place.field);
  }

  int64_t number() {
    constexpr auto edges =
        std::to_array<int64_t>({INT64_MIN, INT64_MAX, INT32_MIN, INT32_MAX,
                                1 << 29, 1LL << 32, 65536});
    return random() % 4 ? static_cast<int64_t>(random() % 14) - 5 : pick(edges);
  }

  /// Another name or operator of the model, or the same data with a change.
  std::string text(const Place &place) {
    std::string bytes = place.text();
    if (place.field->name() == "raw_data" && bytes.size() >= 8) {
      int64_t word = number();
      std::memcpy(&bytes[random() % (bytes.size() / 8) * 8], &word, 8);
      return bytes;
    }
    if (random() % 4 == 0) {
      size_t size = bytes.size();
      bytes.resize(size + 16);
      bytes.resize(LLVMFuzzerMutate(bytes.data(), size, bytes.size()));
      return bytes;
    }
    auto alike = llvm::filter_to_vector(
        places, [&](const Place &other) { return other.field == place.field; });
    return pick(alike).text();
  }

  std::mt19937 random;
  std::vector<Place> places;
};

} // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" size_t LLVMFuzzerCustomMutator(char *data, size_t size,
                                          size_t capacity, unsigned seed) {
  google::protobuf::SetLogHandler(nullptr);
  onnx::ModelProto model;
  if (seed % 16 == 0 || !model.ParseFromArray(data, static_cast<int>(size)))
    return LLVMFuzzerMutate(data, size, capacity);
  Mutator(model, seed).mutate();
  return model.SerializeToArray(data, static_cast<int>(capacity))
             ? model.ByteSizeLong()
             : size;
}
