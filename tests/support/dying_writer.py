"""As a server's logits processor, has it die by SIGKILL halfway through a prompt cache file."""

import io
import os
import signal
from itertools import count

WHOLE_FILES = 12
_entries = count()  # The server calls `arm` again for a request, perhaps while files are written.


def arm(_tokenizer):
    class File(io.FileIO):
        def writelines(self, parts):
            content = b"".join(parts)
            if len(content) > 1000 and next(_entries) == WHOLE_FILES:
                self.write(content[: len(content) // 2])
                os.kill(os.getpid(), signal.SIGKILL)
            self.write(content)

    os.fdopen = File
    return lambda prompt, generated, logits: None
