// A message that is being written or edited: its text, its images, and the keys that send it.

import { imageAdvice } from "./advice.js";
import { element, isTouchScreen, quietButton } from "./dom.js";
import { imageElement, readImage } from "./images.js";
import { clearNotices, showNotice } from "./notices.js";

const MAX_IMAGES = 20;

// Safari ends a composition before its last keydown, and leaves only the key code to tell by.
export const isComposing = (event) => event.isComposing || event.keyCode === 229;

export class Draft {
  #field;
  #images = [];
  #tray = element("ul", { className: "images" });
  #reading = Promise.resolve();

  constructor(form, onEnter) {
    this.#field = form.querySelector("textarea");
    form.prepend(this.#tray);
    this.#field.addEventListener("input", () => this.#fitField());
    this.#field.addEventListener("paste", (event) => this.#paste(event));
    this.#field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      // A phone has no Shift+Enter, so there Enter breaks the line.
      if (isTouchScreen() && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      onEnter();
    });
  }

  get message() {
    return { text: this.#field.value, images: this.#images };
  }

  set message({ text, images }) {
    this.#field.value = text;
    this.#fitField();
    this.#setImages(images);
  }

  get isEmpty() {
    return !this.#field.value.trim() && !this.#images.length;
  }

  /** Resolves when the files that were added are read, so that a quick Enter leaves none behind. */
  get ready() {
    return this.#reading;
  }

  clear() {
    this.message = { text: "", images: [] };
  }

  addFiles([...files]) {
    this.#reading = this.#reading.then(() => this.#read(files));
  }

  async #read(files) {
    const problems = [];
    for (const file of files) {
      if (this.#images.length === MAX_IMAGES) {
        problems.push(`A message holds at most ${MAX_IMAGES} images.`);
        break;
      }
      const image = await readImage(file).catch((error) => void problems.push(error.message));
      if (image) this.#setImages([...this.#images, image]);
    }
    const advice = this.#images.length ? imageAdvice("Remove the images") : null;
    if (advice) problems.push(advice);
    if (problems.length) showNotice("images", problems.join(" "));
    else clearNotices("images");
  }

  #paste(event) {
    const data = event.clipboardData;
    // An office program puts a picture of the copied text beside the text itself.
    const isText = data.types.includes("text/html") && data.getData("text/plain");
    if (isText || !data.files.length) return;
    event.preventDefault();
    this.addFiles(data.files);
  }

  #setImages(images) {
    this.#images = images;
    const itemOf = (image) => {
      const button = quietButton("✕", () => this.#remove(image), {
        ariaLabel: `Remove ${image.name}`,
      });
      return element("li", {}, imageElement(image), button);
    };
    this.#tray.replaceChildren(...images.map(itemOf));
  }

  #remove(image) {
    this.#setImages(this.#images.filter((each) => each !== image));
    if (!this.#images.length) clearNotices("images");
    this.#field.focus();
  }

  #fitField() {
    this.#field.style.height = "auto";
    // A field in a hidden view has no height to measure.
    const height = this.#field.value && this.#field.scrollHeight;
    if (height) this.#field.style.height = `${height}px`;
  }
}
