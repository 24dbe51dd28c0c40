// The class names in a model's metadata, which onnxruntime-web does not give.

const [METADATA, KEY, VALUE] = [14, 1, 2]; // field numbers in onnx.proto
const NAME = /(?:(\d+)\s*:\s*)?(["'])((?:\\.|(?!\2)[^\\])*)\2/g;
const QUOTED_KEY = /([{,]\s*)["'](\d+)["'](?=\s*:)/g;
const ESCAPE = /\\(?:x(\w\w)|u(\w{4})|U(\w{8})|(.))/g;

// By class number. They are stored as Python writes a dict or a list: {0: 'cat', 1: 'dog'}.
export function classNames(model) {
  const text = (bytes) => new TextDecoder().decode(bytes);
  const entry = fields(model, METADATA).find((each) => text(fields(each, KEY)[0]) === "names");
  const stored = entry ? text(fields(entry, VALUE)[0]) : "";
  const unescaped = (_, x, u, U, plain) => plain ?? String.fromCodePoint(parseInt(x ?? u ?? U, 16));
  const matches = [...stored.replace(QUOTED_KEY, "$1$2").matchAll(NAME)];
  return Object.fromEntries(
    matches.map(([, label, , name], index) => [label ?? index, name.replace(ESCAPE, unescaped)]),
  );
}

// The contents of the fields with this number in a protobuf message of numbers, strings and messages.
function fields(bytes, wanted) {
  let at = 0;
  const varint = () => {
    let value = 0;
    for (let weight = 1; bytes[at] !== undefined; weight *= 128) {
      value += (bytes[at] & 127) * weight;
      if (bytes[at++] < 128) break;
    }
    return value;
  };
  const found = [];
  while (at < bytes.length) {
    const [tag, length] = [varint(), varint()];
    if (tag % 8 !== 2) continue; // a number, which `length` has read
    if (tag >> 3 === wanted) found.push(bytes.subarray(at, at + length));
    at += length;
  }
  return found;
}
