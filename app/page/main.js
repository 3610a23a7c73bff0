// Starts the page.

import { startChat } from "./chat.js";
import { ignoreRepeatedPresses } from "./presses.js";
import { watchServer } from "./watch.js";

ignoreRepeatedPresses();
startChat();
watchServer();
