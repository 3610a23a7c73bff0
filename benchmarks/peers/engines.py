"""`solo`, `chat` and `long` on a peer's bare engine: engines.py {llama,openvino} WEIGHTS

Runs in the peers' environment. It decodes random token ids greedily, without HTTP or
detokenizing, which favours the peer.
"""

import json
import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

Generate = Callable[[list[list[int]], int], None]
THREADS = len(os.sched_getaffinity(0))


def llama(path: str) -> Generate:
    import llama_cpp as lc

    lc.llama_backend_init()
    model = lc.llama_model_load_from_file(path.encode(), lc.llama_model_default_params())
    vocab = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))
    batch = lc.llama_batch_init(4096, 0, 1)
    contexts = {}
    for sequences, tokens in ((1, 4096), (16, 8192)):
        params = lc.llama_context_default_params()
        params.n_ctx, params.n_batch, params.n_seq_max = tokens, 4096, sequences
        params.n_threads = params.n_threads_batch = THREADS
        contexts[sequences] = lc.llama_init_from_model(model, params)

    def generate(prompts: list[list[int]], out: int) -> None:
        context = contexts[len(prompts)]
        lc.llama_memory_clear(lc.llama_get_memory(context), False)
        rows = [(t, i, s, i == len(p) - 1) for s, p in enumerate(prompts) for i, t in enumerate(p)]
        for _ in range(out):
            batch.n_tokens = len(rows)
            for i, (token, position, sequence, wanted) in enumerate(rows):
                batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
                batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
            if status := lc.llama_decode(context, batch):
                raise SystemExit(f"llama_decode returned {status}")
            last = [(lc.llama_get_logits_ith(context, i), r) for i, r in enumerate(rows) if r[3]]
            rows = [
                (int(np.ctypeslib.as_array(x, (vocab,)).argmax()), r[1] + 1, r[2], True)
                for x, r in last
            ]

    return generate


def openvino(path: str) -> Generate:
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size = 2
    pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU")

    def generate(prompts: list[list[int]], out: int) -> None:
        config = genai.GenerationConfig(max_new_tokens=out, ignore_eos=True)
        inputs = [ov.Tensor(np.array([p], dtype=np.int64)) for p in prompts]
        pipeline.generate(inputs, [config] * len(prompts))

    return generate


def main() -> None:
    generate = {"llama": llama, "openvino": openvino}[sys.argv[1]](sys.argv[2])
    rng = np.random.default_rng(0)

    def seconds(sequences: int, length: int, out: int) -> float:
        prompts = rng.integers(100, 16000, (sequences, length)).tolist()
        start = time.perf_counter()
        generate(prompts, out)
        return time.perf_counter() - start

    seconds(1, 60, 8)
    seconds(16, 20, 4)
    # llama.cpp's turns are the same work. OpenVINO's first also fills its caches.
    turns = 1 if sys.argv[1] == "llama" else 2
    figures = {
        "solo.decode_tok_s": statistics.median(
            127 / (seconds(1, 60, 128) - seconds(1, 60, 1)) for _ in range(3)
        ),
        "chat.output_tok_s": 16
        * 128
        / statistics.mean(seconds(16, 230, 128) for _ in range(turns)),
        "long.first_token_s": seconds(1, 4000, 1),
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
