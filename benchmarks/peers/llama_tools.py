"""llama.cpp's quantizer and logits. Runs in the peers' environment.

llama_tools.py quantize SOURCE TYPE TARGET
llama_tools.py logits WEIGHTS TOKENS.npy TARGET.npy
"""

import ctypes
import os
import sys

import llama_cpp as lc
import numpy as np


def quantize(source: str, kind: str, target: str) -> None:
    params = lc.llama_model_quantize_default_params()
    params.ftype = getattr(lc, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if lc.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(params)):
        sys.exit("llama_model_quantize failed")


def logits(weights: str, tokens: str, target: str) -> None:
    passages, found = np.load(tokens), []
    threads = len(os.sched_getaffinity(0))
    length = passages.shape[1]
    model = lc.Llama(weights, n_ctx=length, logits_all=True, n_threads_batch=threads, verbose=False)
    for passage in passages:
        model.reset()
        model.eval(passage.tolist())
        found.append(model.scores[:length].copy())
    np.save(target, found)


if __name__ == "__main__":
    lc.llama_backend_init()
    {"quantize": quantize, "logits": logits}[sys.argv[1]](*sys.argv[2:])
