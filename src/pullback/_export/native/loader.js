/**
 * Contiguous elements, with the last axis innermost. A complex number is two of them, and a
 * float16 or bfloat16 is its bits.
 * @template T
 * @typedef {{data: T, shape: number[]}} Tensor
 */
/**
 * The shape may be left out if at most one of its sizes is named.
 * @template T
 * @typedef {{data: T | ArrayLike<number>, shape: number[]} | T | ArrayLike<number> | number | bigint | boolean} Input
 */

const PAGE = 65536, STACK = 1 << 20;
// The fields of the context, as 32-bit words.
const WORKSPACE = 0, WORKSPACE_BYTES = 1, STATE = 2, WEIGHTS = 3, WEIGHTS_BYTES = 4, MESSAGE = 6;
/** @type {any[]} */
const arrays = program.arrays.map((x) => ({
  ...x,
  Type: /** @type {any} */ (globalThis)[x.type],
  parts: x.dtype.startsWith("complex") ? 2 : 1,
}));
const inputs = arrays.filter((x) => x.isInput);

const align = (/** @type {number} */ size) => Math.ceil(size / 64) * 64;
const count = (/** @type {number[]} */ shape) => shape.reduce((a, b) => a * b, 1);

/** @param {string | URL | ArrayBuffer | ArrayBufferView} source */
async function read(source) {
  if (ArrayBuffer.isView(source)) {
    return new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
  }
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  const url = new URL(source, import.meta.url);
  if (url.protocol === "file:") {
    const name = "node:fs/promises"; // in a variable, so that bundlers leave it alone
    return (await import(/* webpackIgnore: true */ /* @vite-ignore */ name)).readFile(url);
  }
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${program.name}: ${url} gave the status ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

/** Floats may be rounded, but an integer keeps its value. @type {(input: any, data: any) => any} */
function convert({ name, dtype, Type }, data) {
  if (dtype === "bool") return Uint8Array.from(data, (x) => (x ? 1 : 0));
  if (data instanceof Type) return data;
  if (dtype.endsWith("float16")) {
    throw new TypeError(`${program.name}: ${name} takes the bits of ${dtype}, in a Uint16Array`);
  }
  return Type.from(data, (/** @type {any} */ x) => {
    const isNumber = typeof x === "number" || typeof x === "bigint";
    if (isNumber && !dtype.includes("int")) return Number(x);
    if (typeof x === "bigint" || Number.isInteger(x)) {
      const value = Type.BYTES_PER_ELEMENT === 8 ? BigInt(x) : Number(x);
      if (Type.of(value)[0] === value) return value;
    }
    throw new TypeError(`${program.name}: ${name} holds ${x}, which is no ${dtype}`);
  });
}

/** @type {(input: any, value: any) => {data: any, shape: number[], given: any}} */
function toTensor(input, value) {
  const given = value?.data ?? (typeof value === "object" ? value : [value]);
  if (given?.length === undefined || (input.isWritten && !(given instanceof input.Type))) {
    const wanted = input.isWritten ? `a ${input.type}, which is written to` : "an array";
    throw new TypeError(`${program.name}: ${input.name} must be ${wanted}`);
  }
  const data = convert(input, given), size = data.length / input.parts;
  const fixed = input.shape.filter((/** @type {any} */ n) => typeof n === "number");
  if (!value.shape && input.shape.length - fixed.length > 1) {
    throw new TypeError(`${program.name}: pass ${input.name} as {data, shape}`);
  }
  const shape = value.shape
    ?? input.shape.map((/** @type {any} */ n) => (typeof n === "number" ? n : size / count(fixed)));
  if (shape.length !== input.shape.length || !shape.every(Number.isInteger) || count(shape) !== size) {
    throw new RangeError(
      `${program.name}: ${input.name} has ${size} elements${value.shape ? ` as [${shape}]` : ""}, ` +
        `but its shape is [${input.shape}]`,
    );
  }
  return { data, shape, given };
}

/**
 * Makes an instance, with a state of its own. By default its files lie beside this one.
 * @param {{wasm?: Parameters<typeof read>[0], weights?: Parameters<typeof read>[0]}} [sources]
 * @returns {Promise<Model>}
 */
export default async function load(sources = {}) {
  const given = [sources.wasm, sources.weights];
  const [code, weights = new Uint8Array()] = await Promise.all(
    program.files.map((file, at) => read(given[at] ?? file)),
  );
  // Memory has the module's data, the stack, the context, a layout, the state and the weights.
  const context = program.pages * PAGE + STACK;
  const layout = context + align(4 * MESSAGE + program.messageBytes);
  const state = layout + align(8 + 8 * arrays.reduce((n, x) => n + x.shape.length, 0));
  const heap = state + program.stateBytes + align(weights.length);
  const memory = new WebAssembly.Memory({ initial: Math.ceil(heap / PAGE) });
  const env = {
    __linear_memory: memory,
    __stack_pointer: new WebAssembly.Global({ value: "i32", mutable: true }, context),
    __indirect_function_table: new WebAssembly.Table({ element: "anyfunc", initial: program.functions }),
    fmod: (/** @type {number} */ a, /** @type {number} */ b) => a % b,
    fmodf: (/** @type {number} */ a, /** @type {number} */ b) => a % b,
  };
  /** @type {any} */
  const { exports } = (await WebAssembly.instantiate(code, { env })).instance;
  const fields = () => new Uint32Array(memory.buffer, context, MESSAGE);
  fields()[STATE] = state;
  fields()[WEIGHTS] = state + program.stateBytes;
  fields()[WEIGHTS_BYTES] = weights.length;
  new Uint8Array(memory.buffer).set(weights, state + program.stateBytes);

  /** @type {(name: string, ...args: any[]) => void} */
  function call(name, ...args) {
    if (exports[`${program.name}_${name}`](context, ...args) !== 0) {
      const text = new Uint8Array(memory.buffer, context + 4 * MESSAGE, program.messageBytes);
      throw new RangeError(`${program.name}: ${String.fromCharCode(...text.slice(0, text.indexOf(0)))}`);
    }
  }

  /** Where each array lies at these sizes, and its shape. @param {number[]} sizes */
  function place(sizes) {
    call("measure", ...sizes.map(BigInt), layout);
    const words = Array.from(new BigInt64Array(memory.buffer, layout, (state - layout) / 8), Number);
    let end = heap, next = 1;
    const places = arrays.map((x) => {
      const shape = x.isShape ? x.shape : words.slice(next, (next += x.shape.length));
      const start = end, length = count(shape) * x.parts;
      end += align(length * x.Type.BYTES_PER_ELEMENT);
      return { shape, start, length };
    });
    memory.grow(Math.max(Math.ceil((end + words[0] - memory.buffer.byteLength) / PAGE), 0));
    fields()[WORKSPACE] = end;
    fields()[WORKSPACE_BYTES] = words[0];
    const views = places.map((x, at) => new arrays[at].Type(memory.buffer, x.start, x.length));
    const args = [...sizes.map(BigInt), ...places.map((x) => x.start)];
    return { sizes, shapes: places.map((x) => x.shape), views, args };
  }

  /** @type {ReturnType<typeof place> | undefined} */
  let latest;

  /** @param {any[]} values */
  function run(...values) {
    if (values.length !== inputs.length) {
      const names = inputs.map((x) => x.name).join(", ");
      throw new TypeError(`${program.name}: run takes (${names}), not ${values.length} arguments`);
    }
    const tensors = inputs.map((x, at) => toTensor(x, values[at]));
    const sizes = findSizes(tensors.map((x) => x.shape));
    if (!latest || latest.sizes.some((n, at) => n !== sizes[at])) latest = place(sizes);
    const { shapes, views, args } = latest;
    tensors.forEach(({ data, shape }, at) => {
      if (shape.some((n, axis) => n !== shapes[at][axis])) {
        const { name, shape: wanted } = inputs[at];
        throw new RangeError(`${program.name}: ${name} has the shape [${shape}], not [${wanted}]`);
      }
      views[at].set(data);
    });
    call("run", ...args);
    /** @type {Tensor<any>[]} */
    const results = [];
    arrays.forEach((x, at) => {
      if (x.isInput && x.isWritten) tensors[at].given.set(views[at]);
      if (x.isInput || x.isShape) return;
      const shape = Array.from(arrays[at + 1]?.isShape ? views[at + 1] : shapes[at], Number);
      results.push({ data: views[at].slice(0, count(shape) * x.parts), shape });
    });
    return arrange(results);
  }

  const reset = () => void (program.stateBytes && call("reset"));
  reset();
  return {
    run,
    reset,
    get state() {
      return new Uint8Array(memory.buffer, state, program.stateBytes).slice();
    },
    set state(bytes) {
      if (!(bytes instanceof Uint8Array) || bytes.length !== program.stateBytes) {
        throw new TypeError(`${program.name}: a state is a Uint8Array of ${program.stateBytes} bytes`);
      }
      new Uint8Array(memory.buffer).set(bytes, state);
    },
  };
}
