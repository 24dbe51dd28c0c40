// Needs a model beside it, which this command writes:
const ATTACH = "onnxpost attach MODEL -o detector.onnx --preprocess --pixels rgba";
const RUNTIME = ["ort.wasm.min.mjs", "ort-wasm-simd-threaded.mjs", "ort-wasm-simd-threaded.wasm"].map(
  (name) => `./node_modules/onnxruntime-web/dist/${name}`,
);

import { draw } from "./draw.js";
import { classNames } from "./names.js";

let ort;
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
  const interrupted = (error) => {
    throw new Error(`The download of ${name} failed (${error.message}). Check the connection, and reload.`);
  };
  // Past the browser's cache, which would go on serving a model that you have replaced.
  const response = await fetch(name, { cache: "no-store" }).catch(interrupted);
  if (response.status === 404) throw new Error(`${name} is missing. Run: ${command}`);
  if (!response.ok) throw new Error(`The server answered ${response.status} for ${name}. See its log, and reload.`);
  return new Uint8Array(await response.arrayBuffer().catch(interrupted));
}

// The browser does not say why a module failed, but a download of the same files does.
async function explainRuntime(error) {
  for (const file of RUNTIME) await download(file, "npm install");
  throw new Error(`onnxruntime-web did not start (${error.message}). Reload the page.`);
}

async function loadModel(bytes) {
  ort = await import(RUNTIME[0]).catch(explainRuntime);
  const session = await ort.InferenceSession.create(bytes).catch((error) => {
    if (error.message.includes("no available backend")) return explainRuntime(error);
    throw new Error(`detector.onnx does not load (${error.message}). Write it with: ${ATTACH}`);
  });
  const [{ type, shape }] = session.inputMetadata;
  const [first, ...others] = session.inputNames;
  const takesFrames = first === "image" && type === "uint8";
  const isPadded = session.outputNames.includes("count");
  const problem = [
    [!takesFrames && !isPadded, "has no post-processing, or none that this page can read"],
    [!takesFrames || shape[3] !== 4, "does not take a canvas's RGBA pixels"],
    [!isPadded, "was written with a --layout that this page does not read"],
    [others.includes("score_threshold"), "was written with --require-thresholds, and this page feeds none"],
    [others.length, `has the input ${others[0]}, which this page does not feed`],
    [shape[0] > 1, `takes ${shape[0]} photos at once`, " --batch 1"],
  ].find(([applies]) => applies);
  if (problem) throw new Error(`detector.onnx ${problem[1]}. Write it with: ${ATTACH}${problem[2] ?? ""}`);
  return session;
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

function list(detections) {
  table.replaceChildren();
  for (const { box, score, name, angle } of detections) {
    const cells = [name, score.toFixed(3), ...box.map((x) => x.toFixed(1))];
    if (angle !== undefined) cells.push(`${((angle * 180) / Math.PI).toFixed(1)}°`);
    const row = table.insertRow();
    for (const cell of cells) row.insertCell().textContent = cell;
  }
  document.querySelector("#angle").hidden = detections[0]?.angle === undefined;
}

async function show(file, session, names) {
  [result.hidden, note.textContent] = [true, "Detecting…"];
  try {
    const pixels = await readPixels(file);
    const start = performance.now();
    const found = await detect(session, pixels);
    note.textContent = `${file.name}: ${found.length} found in ${Math.round(performance.now() - start)} ms`;
    if (found.some(({ label }) => !names[label])) note.append(". To name the classes, attach with --names");
    const named = found.map((each) => ({ ...each, name: names[each.label] ?? `class ${each.label}` }));
    draw(pen, named);
    list(named);
    result.hidden = false;
  } catch (error) {
    note.textContent = `${file.name}: ${error.message}`;
  }
}

try {
  const bytes = await download("detector.onnx", ATTACH);
  const [session, names] = [await loadModel(bytes), classNames(bytes)];
  // Photos wait their turn, since a picker that is disabled meanwhile loses the keyboard's focus.
  let shown = Promise.resolve();
  picker.addEventListener("change", () => {
    const [file] = picker.files;
    picker.value = ""; // or the same file, picked again after an edit, would be no change
    if (file) shown = shown.then(() => show(file, session, names));
  });
  [picker.disabled, note.textContent] = [false, "Pick a photo."];
} catch (error) {
  note.textContent = error.message;
}
