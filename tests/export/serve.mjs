// Runs exported modules for hosts.py. Each line of JSON names a module, and has its arguments.
import { createInterface } from "node:readline";

const list = (x) => (x === null ? [] : ArrayBuffer.isView(x.data) ? [x] : Object.values(x).flatMap(list));
const encode = ({ data, shape }) => [shape, Buffer.from(data.buffer).toString("hex")];
const decode = ([type, shape, hex]) => ({
  data: new globalThis[type](Uint8Array.from(Buffer.from(hex, "hex")).buffer),
  shape,
});

let path, model;
for await (const line of createInterface({ input: process.stdin })) {
  const [wanted, given] = JSON.parse(line);
  try {
    if (wanted !== path) [model, path] = [await (await import(wanted)).default(), wanted];
    const inputs = given.map(decode), results = list(model.run(...inputs));
    console.log(JSON.stringify([...inputs, ...results].map(encode)));
  } catch (error) {
    console.log(JSON.stringify(`${error}`));
  }
}
