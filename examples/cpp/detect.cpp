// Reads raw frames from standard input, and prints a line of JSON for each detection.
//
//   onnxpost attach yolov8n.onnx -o detector.onnx --frame 720,1280
//   ffmpeg -i video.mp4 -s 1280x720 -pix_fmt rgb24 -f rawvideo - | detect detector.onnx
//
// The model states the size and the format of its frames, so any --pixels works.

#include <onnxruntime_cxx_api.h>

#include <array>
#include <cstdint>
#include <cstdio>
#include <iostream>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <vector>

static std::vector<std::string> class_names(const Ort::Session& session) {
  Ort::AllocatorWithDefaultOptions allocator;
  auto text = session.GetModelMetadata().LookupCustomMetadataMapAllocated("onnxpost.names", allocator);
  return nlohmann::json::parse(text ? text.get() : "[]");
}

static Ort::Value empty_frame(const Ort::Session& session) {
  auto input = session.GetInputTypeInfo(0);
  auto tensor = input.GetTensorTypeAndShapeInfo();
  auto shape = tensor.GetShape();
  bool takes_frames = tensor.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8;
  if (!takes_frames || shape.size() < 3 || shape[0] > 1 || shape[1] < 0)
    throw std::runtime_error("attach with --frame HEIGHT,WIDTH, for one frame at a time");
  shape[0] = 1;
  return Ort::Value::CreateTensor<uint8_t>(Ort::AllocatorWithDefaultOptions(), shape.data(), shape.size());
}

static void detect(const char* model) {
  Ort::Env env;
  env.DisableTelemetryEvents();
  Ort::Session session(env, model, Ort::SessionOptions());
  const auto names = class_names(session);
  const std::array inputs{"image"};
  const std::array outputs{"boxes", "scores", "labels", "count"};

  auto frame = empty_frame(session);
  const size_t bytes = frame.GetTensorTypeAndShapeInfo().GetElementCount();
  for (long number = 0;; ++number) {
    const size_t got = std::fread(frame.GetTensorMutableData<uint8_t>(), 1, bytes, stdin);
    if (got == 0 && std::feof(stdin)) return;
    if (got < bytes)
      throw std::runtime_error("the input ends inside a frame: the model takes " +
                               std::to_string(bytes) + " bytes a frame, so check size and format");

    auto found = session.Run(Ort::RunOptions(), inputs.data(), &frame, 1, outputs.data(), outputs.size());
    const int count = *found[3].GetTensorData<int32_t>();  // the rows after these are padding
    for (int row = 0; row < count; ++row) {
      const float* box = found[0].GetTensorData<float>() + 4 * row;
      const size_t label = found[2].GetTensorData<int32_t>()[row];
      std::cout << nlohmann::ordered_json{
                       {"frame", number},
                       {"name", label < names.size() ? names[label] : std::to_string(label)},
                       {"score", found[1].GetTensorData<float>()[row]},
                       {"box", {box[0], box[1], box[2], box[3]}}}
                << '\n';
    }
    std::cout.flush();
  }
}

int main(int count, char** arguments) {
  try {
    if (count != 2) throw std::runtime_error("give the model, as in: detect detector.onnx < frames");
    detect(arguments[1]);
  } catch (const std::exception& error) {
    std::cerr << "detect: " << error.what() << '\n';
    return 2;
  }
}
