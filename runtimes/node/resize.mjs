// The resizes and the letterbox of docs/reference/resizing.md.
// An image is { data, width, height }, where
// data holds red, green and blue bytes, row by row.

const halfToEven = (x) => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x));
const clamp = (x, low, high) => Math.min(Math.max(x, low), high);
const MAX_PADDED_PIXELS = 300_000_000;

// Each filter's taps for output position i, as [source index, unrounded weight] pairs
const TAPS = {
  pillow: pillowTaps(1, (d) => Math.max(1 - d, 0)),
  "pillow-bicubic": pillowTaps(2, (d) =>
    d < 1 ? (1.5 * d - 2.5) * d * d + 1 : d < 2 ? (((d - 5) * d + 8) * d - 4) * -0.5 : 0,
  ),
  opencv: (i, source, target, exact = (x) => x) =>
    twoTaps(exact((i + 0.5) * (source / target) - 0.5), source),
  "opencv-area": boxTaps,
  darknet: (i, source, target) =>
    twoTaps(target > 1 ? (i * (source - 1)) / (target - 1) : 0, source),
};

function pillowTaps(reach, curve) {
  return (i, source, target) => {
    const scale = source / target;
    const widening = Math.max(scale, 1);
    const centre = (i + 0.5) * scale;
    const first = Math.max(Math.trunc(centre - reach * widening + 0.5), 0);
    const end = Math.min(Math.trunc(centre + reach * widening + 0.5), source);
    const weights = [];
    for (let j = first; j < end; j++) weights.push(curve(Math.abs(j + 0.5 - centre) / widening));
    const total = weights.reduce((sum, weight) => sum + weight);
    return weights.map((weight, n) => [first + n, weight / total]);
  };
}

// In these units an input pixel is `target` long, and an output pixel is `source` long.
function boxTaps(i, source, target) {
  const [start, end] = [i * source, (i + 1) * source];
  const taps = [];
  for (let j = Math.floor(start / target); j * target < end; j++) {
    taps.push([j, (Math.min((j + 1) * target, end) - Math.max(j * target, start)) / source]);
  }
  return taps;
}

function twoTaps(centre, source) {
  const first = Math.floor(centre);
  return [
    [clamp(first, 0, source - 1), 1 - (centre - first)],
    [clamp(first + 1, 0, source - 1), centre - first],
  ];
}

// An arithmetic rounds the weights, and says how each pass adds up its products and ends.
function inPillow(filter) {
  const whole = (weight) => Math.trunc(weight * 2 ** 22 + Math.sign(weight) / 2);
  const each = { finish: (sum) => clamp((sum + 2 ** 21) >> 22, 0, 255) };
  const taps = (...axis) => TAPS[filter](...axis).map(([j, weight]) => [j, whole(weight)]);
  return { taps, first: each, second: each };
}

function inOpenCv() {
  const whole = (weight) => halfToEven(Math.fround(weight) * 2048);
  return {
    taps: (...axis) => TAPS.opencv(...axis, Math.fround).map(([j, weight]) => [j, whole(weight)]),
    first: { finish: (sum) => sum >> 4 },
    second: { add: (sum, product) => sum + (product >> 16), finish: (sum) => (sum + 2) >> 2 },
  };
}

function inFloats(filter) {
  const unit = filter === "pillow-bicubic" ? 2 ** 15 : 2 ** 16;
  const short = (x) => halfToEven(x * unit) / unit;
  return {
    taps(...axis) {
      let running = 0;
      return TAPS[filter](...axis).map(([j, weight]) => {
        const before = running;
        running += weight;
        return [j, short(running) - short(before)];
      });
    },
    first: { finish: (sum) => sum },
    second: {
      add: (sum, product) => Math.fround(sum + Math.fround(product)),
      finish: (sum) => clamp(Math.floor(Math.fround(sum + 0.5)), 0, 255),
    },
  };
}

// Resizes the rows to `target` pixels and transposes, so that a second call does the columns.
function pass({ data, width, height }, target, taps, { add = (a, b) => a + b, finish }) {
  const result = new Float64Array(target * height * 3);
  for (let x = 0; x < target; x++) {
    const pairs = taps(x, width, target);
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < 3; channel++) {
        let sum = 0;
        for (const [j, weight] of pairs) {
          sum = add(sum, data[(y * width + j) * 3 + channel] * weight);
        }
        result[(x * height + y) * 3 + channel] = finish(sum);
      }
    }
  }
  return { data: result, width: height, height: target };
}

/** The bytes of `image`, stretched to width x height by a dialect's filter. */
export function resize(image, width, height, filter = "pillow", floatResize = false) {
  if (!(filter in TAPS)) throw new Error(`the model's resize filter, ${filter}, is unknown`);
  if (filter === "opencv-area" && (width > image.width || height > image.height)) filter = "opencv";
  const floats = floatResize || filter === "darknet" || filter === "opencv-area";
  const arithmetic = floats ? inFloats : filter === "opencv" ? inOpenCv : inPillow;
  const { taps, first, second } = arithmetic(filter);
  const [lostColumns, lostRows] = [image.width - width, image.height - height];
  if (arithmetic === inPillow && lostRows > Math.max(2 * lostColumns, 0)) {
    // Pillow goes down first here. A pass that keeps the size only transposes.
    image = pass(pass(image, image.width, taps, first), height, taps, second);
  }
  return Uint8Array.from(pass(pass(image, width, taps, first), height, taps, second).data);
}

// `image` on a canvas of the dialect's colour, and where it starts there
function pad(image, width, height, dialect) {
  const centred = dialect.letterbox_align !== "top-left";
  const left = centred ? (width - image.width) >> 1 : 0;
  const top = centred ? (height - image.height) >> 1 : 0;
  const data = new Uint8Array(width * height * 3);
  const colour = dialect.pad_value ?? [114, 114, 114];
  data.forEach((_, n) => (data[n] = colour[n % 3]));
  for (let y = 0; y < image.height; y++) {
    const row = image.data.subarray(y * image.width * 3, (y + 1) * image.width * 3);
    data.set(row, ((top + y) * width + left) * 3);
  }
  return { data, width, height, left, top };
}

// Each of these two gives the graph's input, and maps fractions of it to fractions of the image.
function resizeThenPad(image, [frameWidth, frameHeight], dialect, whole) {
  let [exactWidth, exactHeight] = [frameWidth, frameHeight];
  if (dialect.letterbox) {
    const ratio = Math.min(frameWidth / image.width, frameHeight / image.height);
    [exactWidth, exactHeight] = [ratio * image.width, ratio * image.height];
  }
  const [width, height] = [exactWidth, exactHeight].map((side) => Math.max(whole(side), 1));
  const data = resize(image, width, height, dialect.resize, dialect.float_resize);
  const padded = pad({ data, width, height }, frameWidth, frameHeight, dialect);
  return {
    pixels: padded.data,
    inImageX: (x) => (x * frameWidth - padded.left) / exactWidth,
    inImageY: (y) => (y * frameHeight - padded.top) / exactHeight,
  };
}

function padThenResize(image, [frameWidth, frameHeight], dialect, whole) {
  const equalMargins =
    dialect.letterbox_rounding === "down" && dialect.letterbox_align !== "top-left";
  const side = (own, wanted) => {
    const spare = Math.max(whole(wanted) - own, 0);
    return own + spare - (equalMargins ? spare % 2 : 0);
  };
  const width = side(image.width, (image.height * frameWidth) / frameHeight);
  const height = side(image.height, (image.width * frameHeight) / frameWidth);
  if (width * height > MAX_PADDED_PIXELS) {
    throw new Error(`the image would be padded to ${width}x${height}, which is too large`);
  }
  const padded = pad(image, width, height, dialect);
  return {
    pixels: resize(padded, frameWidth, frameHeight, dialect.resize, dialect.float_resize),
    inImageX: (x) => (x * width - padded.left) / image.width,
    inImageY: (y) => (y * height - padded.top) / image.height,
  };
}

/** The graph's input, and a function from its box coordinates to pixels of `image`. */
export function frame(image, size, dialect) {
  const whole = dialect.letterbox_rounding === "down" ? Math.floor : halfToEven;
  const framing = dialect.pad_first ? padThenResize : resizeThenPad;
  const { pixels, inImageX, inImageY } = framing(image, size, dialect, whole);
  const toX = (x) => clamp(inImageX(x), 0, 1) * image.width;
  const toY = (y) => clamp(inImageY(y), 0, 1) * image.height;
  return { pixels, toPixels: ([x1, y1, x2, y2]) => [toX(x1), toY(y1), toX(x2), toY(y2)] };
}
