// Needs two files beside it:
//   onnxpost attach MODEL -o detector.onnx --preprocess --pixels rgba
//   onnxpost inspect detector.onnx --json > detector.json
import * as ort from "./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs";

const [picker, note, result, canvas, table] = ["#photo", "#note", "#result", "canvas", "tbody"].map(
  (selector) => document.querySelector(selector),
);
const pen = canvas.getContext("2d", { willReadFrequently: true });

// All of the model's interface: a canvas's own pixels go in, and boxes in those pixels come out.
async function detect(session, { data, width, height }) {
  const image = new ort.Tensor("uint8", new Uint8Array(data.buffer), [1, height, width, 4]);
  const { boxes, scores, labels, count } = await session.run({ image });
  return Array.from({ length: count.data[0] }, (_, row) => ({
    box: [...boxes.data.subarray(4 * row, 4 * row + 4)],
    score: scores.data[row],
    label: labels.data[row],
  }));
}

async function load(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`${name} is missing. The top of detect.js says how to make it.`);
  return response;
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

function show(detections, names) {
  const size = Math.max(canvas.width, canvas.height, 400) / 40;
  Object.assign(pen, { lineWidth: size / 7, font: `${size}px system-ui`, textBaseline: "middle" });
  table.replaceChildren();
  for (const { box, score, label } of detections.toReversed()) {
    const [x1, y1, x2, y2] = box;
    const name = names[label] ?? label;
    const text = ` ${name} ${score.toFixed(2)} `;
    const [width, height] = [pen.measureText(text).width, 1.4 * size];
    const [left, top] = [Math.min(x1, canvas.width - width), Math.max(y1 - height, 0)];
    pen.strokeStyle = pen.fillStyle = `hsl(${220 + 137.5 * label} 90% 36%)`;
    pen.strokeRect(x1, y1, x2 - x1, y2 - y1);
    pen.fillRect(left, top, width, height);
    pen.fillStyle = "white";
    pen.fillText(text, left, top + height / 2);
    const row = table.insertRow(0);
    for (const cell of [name, score.toFixed(3), ...box.map((x) => x.toFixed(1))]) {
      row.insertCell().textContent = cell;
    }
  }
  result.hidden = false;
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
    show(found, names);
  } catch (error) {
    note.textContent = `${file.name}: ${error.message}`;
  }
  picker.disabled = false;
}

try {
  const { names, recipe } = await (await load("detector.json")).json();
  const { preprocess, pixels, layout } = recipe?.options ?? {};
  if (!preprocess || pixels !== "rgba" || layout !== "padded") {
    throw new Error("Attach with --preprocess --pixels rgba, and no --layout.");
  }
  const session = await ort.InferenceSession.create(await (await load("detector.onnx")).arrayBuffer());
  picker.addEventListener("change", () => onPick(session, names));
  [picker.disabled, note.textContent] = [false, "Pick a photo."];
} catch (error) {
  note.textContent = error.message;
}
