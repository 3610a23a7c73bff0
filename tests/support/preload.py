"""What the fork server imports, so that no forked command has to."""

import gc
from importlib import import_module

from llm.hardware import collect_garbage_less_often

collect_garbage_less_often()
for name in ("app.cli", "pool.catalog", "transformers.models.llama.modeling_llama"):
    import_module(name)
# A collection in a fork would write to every object, and so copy every page.
gc.freeze()
