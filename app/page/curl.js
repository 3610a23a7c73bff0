// A chat request as a shell command.

import { CHAT_PATH, hasKey, urlOf } from "./api.js";

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const escaped = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

export function asCurl(request) {
  // JSON leaves these control characters raw, and a terminal would act on them.
  const body = JSON.stringify(request, null, 2).replace(/[\x7f-\x9f]/g, escaped);
  const words = [
    `curl -N ${quoted(urlOf(CHAT_PATH))}`,
    "-H 'Content-Type: application/json'",
    ...(hasKey() ? ['-H "Authorization: Bearer $HOTSLOT_API_KEY"'] : []),
    // A quoted here-document expands nothing and, unlike an argument, has no size limit.
    // No line of the body can be its end mark, since JSON's strings hold no line break.
    "--data-binary @- <<'JSON'",
  ];
  return `${words.join(" \\\n  ")}\n${body}\nJSON\n`;
}
