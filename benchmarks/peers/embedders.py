"""Times one peer on a list of passages. Runs in the peers' environment, and prints the seconds.

The arguments are the peer, the model's folder, and a folder that holds passages.json and gets
embeddings.npy. Every peer sorts its passages by length, and gets the batch size that suits it best.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

BATCH_SIZES = (1, 4, 16, 32)
TRIAL_PASSAGES = 64

Embedder = Callable[[list[str], int], np.ndarray]  # From the passages and a batch size.
Batch = dict[str, np.ndarray]


def torch_fp32(model: SentenceTransformer, scratch: Path) -> Embedder:
    return lambda passages, size: model.encode(passages, batch_size=size)


def torch_bf16(model: SentenceTransformer, scratch: Path) -> Embedder:
    return torch_fp32(model.bfloat16(), scratch)


def onnx_runtime(model: SentenceTransformer, scratch: Path) -> Embedder:
    from onnxruntime import InferenceSession

    session = InferenceSession(_exported(model, scratch))
    return _in_sorted_batches(model, lambda batches: [session.run(None, b)[0] for b in batches])


def openvino(model: SentenceTransformer, scratch: Path) -> Embedder:
    """It multiplies in bf16 where the processor can, and runs several batches at once."""
    from openvino import AsyncInferQueue, Core, convert_model

    # Straight from torch, as optimum-intel does, so that attention stays one operation.
    converted = convert_model(_MeanPooled(model).eval(), example_input=_sample(model))
    hint = {"PERFORMANCE_HINT": "THROUGHPUT"}
    queue = AsyncInferQueue(Core().compile_model(converted, "CPU", hint))

    def run(batches: list[Batch]) -> list[np.ndarray]:
        results = {}
        queue.set_callback(
            lambda done, at: results.update({at: done.output_tensors[0].data.copy()})
        )
        for index, batch in enumerate(batches):
            queue.start_async(batch, index)
        queue.wait_all()
        return [results[index] for index in range(len(batches))]

    return _in_sorted_batches(model, run)


class _MeanPooled(torch.nn.Module):
    def __init__(self, model: SentenceTransformer) -> None:
        super().__init__()
        self.encoder = model.transformers_model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        rows = self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        mask = attention_mask[..., None].float()
        return (rows * mask).sum(1) / mask.sum(1)


def _sample(model: SentenceTransformer) -> dict[str, torch.Tensor]:
    sample = model.tokenizer(["A", "A longer text"], padding=True, return_tensors="pt")
    return {name: sample[name] for name in ("input_ids", "attention_mask")}


def _exported(model: SentenceTransformer, scratch: Path) -> str:
    if not (path := scratch / "model.onnx").exists():
        sample = _sample(model)
        torch.onnx.export(
            _MeanPooled(model).eval(),
            tuple(sample.values()),
            path,
            input_names=list(sample),
            dynamic_axes={name: {0: "passages", 1: "tokens"} for name in sample},
            dynamo=False,
        )
    return str(path)


def _in_sorted_batches(model: Any, run: Callable[[list[Batch]], list[np.ndarray]]) -> Embedder:
    def embed(passages: list[str], size: int) -> np.ndarray:
        tokens = model.tokenizer(passages, truncation=True, max_length=model.max_seq_length)
        order = np.argsort([len(each) for each in tokens.input_ids])
        groups = (order[at : at + size] for at in range(0, len(order), size))
        unpadded = ({"input_ids": [tokens.input_ids[at] for at in group]} for group in groups)
        batches = [dict(model.tokenizer.pad(each, return_tensors="np")) for each in unpadded]
        return np.concatenate(run(batches))[np.argsort(order)]

    return embed


def _timed(embed: Embedder, passages: list[str], size: int) -> tuple[float, np.ndarray]:
    started = time.perf_counter()
    embeddings = embed(passages, size)
    return time.perf_counter() - started, embeddings


def main() -> None:
    peers = {each.__name__: each for each in (torch_fp32, torch_bf16, onnx_runtime, openvino)}
    name, folder, scratch = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    embed = peers[name](SentenceTransformer(folder, device="cpu"), scratch)
    passages = json.loads((scratch / "passages.json").read_text())
    # Passages of about one length need as little padding as those of the whole, sorted list.
    start = max(0, len(passages) - TRIAL_PASSAGES) // 2
    trial = sorted(passages, key=len)[start : start + TRIAL_PASSAGES]
    embed(trial, BATCH_SIZES[0])
    size = min(BATCH_SIZES, key=lambda size: _timed(embed, trial, size)[0])
    seconds, embeddings = _timed(embed, passages, size)
    np.save(scratch / "embeddings.npy", embeddings)
    print(seconds)


if __name__ == "__main__":
    main()
