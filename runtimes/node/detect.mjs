// The Runner's boxes in JavaScript, from the ONNX file alone. It prints a JSON line an image.
//
//   npm install
//   node detect.mjs MODEL.onnx IMAGE...
//
// ONNX Runtime's WebAssembly build sends no telemetry, and runs in a browser too.

import { readFile } from "node:fs/promises";
import * as ort from "onnxruntime-web";
import sharp from "sharp";
import { frame } from "./resize.mjs";

const NEWEST_FORMAT = 3;
const METADATA_PROPS = 14; // the field's number in ONNX's ModelProto

// The length-delimited fields of a protobuf message, as [number, bytes].
function* fields(bytes) {
  let at = 0;
  const varint = () => {
    let value = 0;
    for (let factor = 1; ; factor *= 128) {
      value += (bytes[at] & 127) * factor;
      if (!(bytes[at++] & 128)) return value;
    }
  };
  while (at < bytes.length) {
    const [tag, value] = [varint(), varint()];
    if (tag % 8 === 2) yield [tag >> 3, bytes.subarray(at, (at += value))];
  }
}

// ONNX Runtime's JavaScript API does not show a model's metadata.
function readMetadata(model) {
  for (const [number, entry] of fields(model)) {
    if (number !== METADATA_PROPS) continue;
    const [key, value] = [...fields(entry)].map(([, text]) => new TextDecoder().decode(text));
    if (key !== "yolo_deploy") continue;
    const metadata = JSON.parse(value);
    if (metadata.format_version > NEWEST_FORMAT) throw new Error("the model's format is too new");
    return metadata;
  }
  throw new Error("the model was not written by yolo-deploy");
}

// Upright RGB bytes. As in the Runner, alpha and colour profiles are ignored.
async function readImage(path) {
  const picture = sharp(path, { ignoreIcc: true }).rotate().removeAlpha().toColourspace("srgb");
  const { data, info } = await picture.raw().toBuffer({ resolveWithObject: true });
  return { data, width: info.width, height: info.height };
}

async function detect(session, metadata, image) {
  const { dialect, names, size } = metadata.spec;
  const [width, height] = metadata.source_size ?? size;
  if (metadata.source_size && (image.width !== width || image.height !== height)) {
    throw new Error(`this model takes only ${width}x${height} images`);
  }
  const { pixels, toPixels } = frame(image, [width, height], dialect);
  const inputs = { images: new ort.Tensor("uint8", pixels, [1, height, width, 3]) };
  if (!metadata.fixed_thresholds) {
    inputs.thresholds = new ort.Tensor("float32", [metadata.conf ?? 0.25, dialect.iou], [1, 2]);
  }

  const outputs = await session.run(inputs);
  const count = outputs.num_detections.data[0];
  if (count < 0) throw new Error("the network's output is not finite for this image");
  const classIds = [...outputs.detection_classes.data.subarray(0, count)];
  const boxes = outputs.detection_boxes.data;
  return {
    xyxy: classIds.map((_, row) => toPixels(boxes.subarray(4 * row, 4 * row + 4))),
    confidence: [...outputs.detection_scores.data.subarray(0, count)],
    class_id: classIds,
    class_name: classIds.map((id) => names[id]),
    image_size: [image.width, image.height],
  };
}

const [modelPath, ...sources] = process.argv.slice(2);
if (!sources.length) {
  console.error("usage: node detect.mjs MODEL.onnx IMAGE...");
  process.exit(2);
}
const model = await readFile(modelPath);
const metadata = readMetadata(model);
const session = await ort.InferenceSession.create(model);
for (const source of sources) {
  const found = await detect(session, metadata, await readImage(source));
  console.log(JSON.stringify({ source, ...found }));
}
