// The list of served models, and which of them is chosen.

import { fetchModels } from "./api.js";
import { byId } from "./dom.js";
import { clearNotices, showNotice } from "./notices.js";

const picker = byId("model");

let models = [];
let wanted = null; // The id that the user or the open conversation last chose.
let loadedAt = -Infinity;

export const chosenModel = () => models[picker.selectedIndex];
export const imageReaders = () => models.filter((model) => model.reads_images);

/** In milliseconds. The age of a list that may be wrong is infinite. */
export const ageOfModels = () => performance.now() - loadedAt;
export const expireModels = () => (loadedAt = -Infinity);

export async function loadModels() {
  const before = JSON.stringify(models);
  models = await fetchModels();
  loadedAt = performance.now();
  if (JSON.stringify(models) === before) return; // Rebuilding the list would close it.
  picker.replaceChildren(...models.map(({ id }) => new Option(id, id)));
  picker.disabled = !models.length;
  chooseModel(wanted);
}

/** Chooses this model. If it is not served, chooses another and says so. */
export function chooseModel(id) {
  wanted = id;
  if (!models.length) return;
  // Only a model that cannot chat has a task.
  const model =
    models.find((each) => each.id === id) ?? models.find(({ task }) => !task) ?? models[0];
  picker.value = wanted = model.id;
  if (id && id !== model.id) {
    showNotice("model", `${id} is no longer served. The next reply comes from ${model.id}.`);
  }
}

picker.addEventListener("change", () => {
  const { id, task } = chosenModel();
  wanted = id;
  clearNotices("images");
  showNotice("model", task ? `${id} cannot chat.` : `The next reply comes from ${id}.`);
});
