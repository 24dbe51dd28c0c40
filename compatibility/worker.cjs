// node worker.cjs BUILD FOLDER...: answers the case in each folder with onnxruntime-web. The BUILD
// "wasm" runs under Node. Any other is a script of that package, and runs on WebGPU in Chromium.
const fs = require("node:fs");
const http = require("node:http");
const path = require("node:path");

const [build, ...folders] = process.argv.slice(2);

// This also runs in the page, so it uses nothing from around it.
async function answer([ort, provider, model, frames]) {
  const arrays = { float32: Float32Array, uint8: Uint8Array, int8: Int8Array, int64: BigInt64Array };
  const bytes = (text) => Uint8Array.from(atob(text), (letter) => letter.charCodeAt(0));
  const mapValues = (object, change) =>
    Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
  const decode = ({ type, dims, data }) =>
    new ort.Tensor(type, new arrays[type](bytes(data).buffer), dims);
  const encode = ({ type, dims, data }) => {
    const own = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    return { type, dims, data: btoa(Array.from(own, (byte) => String.fromCharCode(byte)).join("")) };
  };
  ort.env.wasm.numThreads = 1;
  let failure = "does not load";
  try {
    const session = await ort.InferenceSession.create(bytes(model), { executionProviders: [provider] });
    failure = "does not run";
    const answers = [];
    for (const feeds of frames) {
      answers.push(mapValues(await session.run(mapValues(feeds, decode)), encode));
    }
    await session.release();
    return { frames: answers };
  } catch (error) {
    return { failure, detail: String(error) };
  }
}

async function answerAll(run) {
  for (const folder of folders) {
    const model = fs.readFileSync(`${folder}/model.onnx`, "base64");
    const { frames } = JSON.parse(fs.readFileSync(`${folder}/case.json`));
    const result = await run(model, frames);
    fs.writeFileSync(`${folder}/answer.json`, JSON.stringify(result));
    if (result.failure) return; // it may have broken the runtime, so the rest start afresh
  }
}

// SwiftShader is Chromium's own WebGPU adapter for machines without a GPU.
const FLAGS = `enable-unsafe-webgpu use-webgpu-adapter=swiftshader enable-unsafe-swiftshader
  disable-gpu-watchdog disable-quic no-first-run disable-background-networking
  disable-component-update disable-sync`;

async function inChromium() {
  const dist = path.dirname(require.resolve("onnxruntime-web"));
  const types = { ".mjs": "text/javascript", ".wasm": "application/wasm" };
  const server = http.createServer(({ url }, reply) => {
    const type = types[path.extname(url)];
    reply.setHeader("content-type", type ?? "text/html");
    reply.end(type ? fs.readFileSync(path.join(dist, path.basename(url))) : "");
  });
  await new Promise((ready) => server.listen(0, "127.0.0.1", ready));
  const args = FLAGS.split(/\s+/).map((flag) => `--${flag}`);
  args.push("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1");
  const { chromium } = require("playwright-core");
  const browser = await chromium.launch({ executablePath: process.env.CHROMIUM, args });
  try {
    const page = await browser.newPage();
    await page.goto(`http://127.0.0.1:${server.address().port}/`);
    const ort = await page.evaluateHandle((script) => import(`/${script}`), build);
    await answerAll((...task) => page.evaluate(answer, [ort, "webgpu", ...task]));
  } finally {
    await browser.close();
    server.close();
  }
}

if (build === "wasm") answerAll((...task) => answer([require("onnxruntime-web"), "wasm", ...task]));
else inChromium();
