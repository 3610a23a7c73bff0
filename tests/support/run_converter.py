"""Runs llama.cpp's converter many times in one process, which has llama.cpp's own `gguf` package.

Its argument is llama.cpp's folder, and each line of its input is a JSON list of arguments.
"""

import json
import sys
from pathlib import Path

sys.path.insert(0, sys.argv[1])

import conversion
import convert_hf_to_gguf


def without_tokenizer(model_class):
    """Small checkpoints have another tokenizer than the one that their architecture expects."""
    for each in (model_class, *vars(model_class).values()):
        if hasattr(each, "set_vocab"):
            each.set_vocab = lambda self: None
    return model_class


convert_hf_to_gguf.get_model_class = lambda *names, **options: without_tokenizer(
    conversion.get_model_class(*names, **options)
)
for line in sys.stdin:
    sys.argv[1:] = json.loads(line)
    try:
        convert_hf_to_gguf.main()
    except (Exception, SystemExit) as error:
        Path(sys.argv[1], "error.txt").write_text(repr(error))
