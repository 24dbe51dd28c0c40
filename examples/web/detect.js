// Needs two files beside it, which these commands write:
const ATTACH = "onnxpost attach MODEL -o detector.onnx --preprocess --pixels rgba";
const INSPECT = "onnxpost inspect detector.onnx --json > detector.json";

import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";
import { draw } from "./draw.js";

const [picker, note, result, canvas, table] = ["#photo", "#note", "#result", "canvas", "tbody"].map(
  (selector) => document.querySelector(selector),
);
const pen = canvas.getContext("2d", { willReadFrequently: true });

// All of the model's interface: a canvas's own pixels go in, and boxes in those pixels come out.
async function detect(session, { data, width, height }) {
  const image = new ort.Tensor("uint8", new Uint8Array(data.buffer), [1, height, width, 4]);
  const { boxes, scores, labels, count, keypoints, masks, angles } = await session.run({ image });
  const slice = (values, index, length) => values.subarray(index * length, (index + 1) * length);
  return Array.from({ length: count.data[0] }, (_, row) => ({
    box: [...slice(boxes.data, row, 4)],
    score: scores.data[row],
    label: labels.data[row],
    // Only pose, segmentation and rotated models have these.
    keypoints:
      keypoints &&
      Array.from({ length: keypoints.dims[2] }, (_, point) =>
        slice(keypoints.data, row * keypoints.dims[2] + point, keypoints.dims[3]),
      ),
    mask: masks && slice(masks.data, row, width * height),
    angle: angles?.data[row],
  }));
}

async function download(name, command) {
  // Past the browser's cache, which would go on serving a model that you have replaced.
  const response = await fetch(name, { cache: "no-store" });
  if (!response.ok) throw new Error(`${name} is missing. Write it with: ${command}`);
  return response;
}

async function loadModel() {
  const bytes = await (await download("detector.onnx", ATTACH)).arrayBuffer();
  const session = await ort.InferenceSession.create(bytes).catch((error) => {
    throw new Error(`detector.onnx does not load (${error.message}). Write it with: ${ATTACH}`);
  });
  const [{ type, shape }, ...others] = session.inputMetadata;
  const takesFrames = session.inputNames[0] === "image" && type === "uint8";
  const isPadded = session.outputNames.includes("count");
  const problem = [
    [!takesFrames && !isPadded, "has no post-processing, or none that this page can read"],
    [!takesFrames || shape[3] !== 4, "does not take a canvas's RGBA pixels"],
    [!isPadded, "was written with a --layout that this page does not read"],
    [others.length || shape[0] > 1, "needs more than one photo as its input"],
  ].find(([applies]) => applies);
  if (problem) throw new Error(`detector.onnx ${problem[1]}. Write it with: ${ATTACH}`);
  return session;
}

// onnxruntime-web does not give a model's metadata, so the class names come in a file of their own.
async function loadNames() {
  const file = await (await download("detector.json", INSPECT)).blob();
  // Unlike Blob.text, a FileReader heeds the byte order mark of PowerShell's UTF-16.
  const reader = new FileReader();
  reader.readAsText(file);
  await new Promise((resolve) => (reader.onloadend = resolve));
  try {
    return JSON.parse(reader.result).names ?? {};
  } catch {
    const problem = reader.result?.trim() ? "is not valid JSON" : "is empty";
    throw new Error(`detector.json ${problem}. Write it again with: ${INSPECT}`);
  }
}

async function readPixels(file) {
  const photo = await createImageBitmap(file); // upright, by its EXIF orientation
  [canvas.width, canvas.height] = [photo.width, photo.height];
  pen.fillStyle = "white";
  pen.fillRect(0, 0, canvas.width, canvas.height);
  pen.drawImage(photo, 0, 0);
  photo.close();
  return pen.getImageData(0, 0, canvas.width, canvas.height);
}

function list(detections, names) {
  table.replaceChildren();
  for (const { box, score, label, angle } of detections) {
    const cells = [names[label] ?? label, score.toFixed(3), ...box.map((x) => x.toFixed(1))];
    if (angle !== undefined) cells.push(`${((angle * 180) / Math.PI).toFixed(1)}°`);
    const row = table.insertRow();
    for (const cell of cells) row.insertCell().textContent = cell;
  }
  document.querySelector("#angle").hidden = detections[0]?.angle === undefined;
}

async function onPick(session, names) {
  const [file] = picker.files;
  if (!file) return;
  [picker.disabled, result.hidden, note.textContent] = [true, true, "Detecting…"];
  try {
    const pixels = await readPixels(file);
    const start = performance.now();
    const found = await detect(session, pixels);
    note.textContent = `${file.name}: ${found.length} found in ${Math.round(performance.now() - start)} ms`;
    draw(pen, found, names);
    list(found, names);
    result.hidden = false;
  } catch (error) {
    note.textContent = `${file.name}: ${error.message}`;
  }
  picker.disabled = false;
}

try {
  const [session, names] = [await loadModel(), await loadNames()];
  picker.addEventListener("change", () => onPick(session, names));
  [picker.disabled, note.textContent] = [false, "Pick a photo."];
} catch (error) {
  note.textContent = error.message;
}
