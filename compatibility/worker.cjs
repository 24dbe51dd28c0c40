// node worker.cjs FOLDER...: answers the case in each folder with onnxruntime-web, on WebAssembly.
const fs = require("node:fs");
const ort = require("onnxruntime-web");

ort.env.wasm.numThreads = 1;
const ARRAYS = { float32: Float32Array, uint8: Uint8Array, int64: BigInt64Array };

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));

const decode = ({ type, dims, data }) =>
  new ort.Tensor(type, new ARRAYS[type](new Uint8Array(Buffer.from(data, "base64")).buffer), dims);

const encode = ({ type, dims, data }) => ({
  type,
  dims,
  data: Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64"),
});

async function answer(folder) {
  let failure = "does not load";
  try {
    const session = await ort.InferenceSession.create(fs.readFileSync(`${folder}/model.onnx`));
    failure = "does not run";
    const frames = [];
    for (const feeds of JSON.parse(fs.readFileSync(`${folder}/case.json`)).frames) {
      frames.push(mapValues(await session.run(mapValues(feeds, decode)), encode));
    }
    await session.release();
    return { frames };
  } catch (error) {
    return { failure, detail: String(error) };
  }
}

(async () => {
  for (const folder of process.argv.slice(2)) {
    fs.writeFileSync(`${folder}/answer.json`, JSON.stringify(await answer(folder)));
  }
})();
