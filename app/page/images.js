// Turns a user's file into an image that the server reads: a name and a data URL.

import { element } from "./dom.js";

const SERVER_TYPES = ["image/jpeg", "image/png", "image/webp", "image/gif"];
const MAX_FILE_BYTES = 50e6;
// The server shrinks an image to this many pixels, so more would only lengthen every request.
const MAX_PIXELS = 2048 * 2048;
const MAX_UNCHANGED_BYTES = 1e6;
const JPEG_QUALITY = 0.9;

function dataUrlOf(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });
}

function asJpeg(bitmap) {
  const scale = Math.min(1, Math.sqrt(MAX_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map(
    (side) => Math.floor(side * scale) || 1,
  );
  const canvas = element("canvas", { width, height });
  const paint = canvas.getContext("2d");
  paint.fillStyle = "white"; // As the server treats what is transparent.
  paint.fillRect(0, 0, width, height);
  paint.imageSmoothingQuality = "high";
  paint.drawImage(bitmap, 0, 0, width, height);
  return canvas.toDataURL("image/jpeg", JPEG_QUALITY);
}

/** Throws an error whose message is for the user. */
export async function readImage(file) {
  const { name, size, type } = file;
  if (size > MAX_FILE_BYTES) throw new Error(`${name} is larger than ${MAX_FILE_BYTES / 1e6} MB.`);
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`${name} is not an image that this browser can read.`);
  });
  const isSmall = size <= MAX_UNCHANGED_BYTES && bitmap.width * bitmap.height <= MAX_PIXELS;
  const url = isSmall && SERVER_TYPES.includes(type) ? await dataUrlOf(file) : asJpeg(bitmap);
  bitmap.close();
  return { name, url };
}

export const imageElement = ({ name, url }) => element("img", { src: url, alt: name });
