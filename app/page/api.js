// Calls to the server, and the key that they carry.

const KEY_ITEM = "hotslot-api-key";
export const CHAT_PATH = "v1/chat/completions";

export const urlOf = (path) => new URL(path, location.origin + location.pathname).href;

// A browser that blocks storage throws at any use of it. The key then lasts until a reload.
let key = "";
try {
  key = sessionStorage.getItem(KEY_ITEM) ?? "";
} catch {}

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  try {
    sessionStorage.setItem(KEY_ITEM, value);
  } catch {}
}

export class ApiError extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

function failAs(message) {
  return () => {
    throw new ApiError(message);
  };
}

async function call(path, options) {
  const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(urlOf(path), { ...options, headers, cache: "no-store" }).catch(
    failAs("The server cannot be reached."),
  );
  if (response.ok) return response;
  // A proxy's error is seldom JSON.
  const body = await response.json().catch(() => null);
  const cause = body?.error?.message ?? response.statusText;
  const { status } = response;
  throw new ApiError(`${cause} (HTTP ${status})`.trim(), { status, code: body?.error?.code });
}

const get = (path) => call(path, { signal: AbortSignal.timeout(15_000) });

export const fetchModels = async () => (await (await get("v1/models")).json()).data;
export const fetchMetrics = async () => (await get("metrics")).text();
export const checkHealth = async () => (await get("health")).text();

/** Yields a chat's chunks, and throws unless the stream ends as it should. */
export async function* streamChat(request, signal) {
  const headers = { "Content-Type": "application/json" };
  const body = JSON.stringify(request);
  const response = await call(CHAT_PATH, { method: "POST", headers, body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const cutOff = failAs("The connection was lost before the reply ended.");
  let unfinished = "";
  let isWhole = false;
  for (;;) {
    const { value, done } = await reader.read().catch(cutOff);
    if (done) return isWhole || cutOff();
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      isWhole = data === "[DONE]";
      if (isWhole) continue;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, { code: chunk.error.code });
      yield chunk;
    }
  }
}
