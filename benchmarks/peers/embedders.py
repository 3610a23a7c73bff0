"""Times one peer on a list of passages. Runs in the peers' environment, and prints JSON.

The arguments are the peer, the model's folder, a folder that holds passages.json, and a batch size.
With a size of 0 it runs a heat instead: it finds the size that suits the peer best, and embeds
sample.json into embeddings.npy. Every peer sorts its passages by length.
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
HEAT_PASSAGES = 32
_EXAMPLES = ["A", "A longer text"]

Embedder = Callable[[list[str], int], np.ndarray]  # From the passages and a batch size.
Batch = dict[str, np.ndarray]


def torch_fp32(model: SentenceTransformer, scratch: Path) -> Embedder:
    return lambda passages, size: model.encode(passages, batch_size=size)


def torch_bf16(model: SentenceTransformer, scratch: Path) -> Embedder:
    return torch_fp32(model.bfloat16(), scratch)


def onnx_runtime(model: SentenceTransformer, scratch: Path) -> Embedder:
    return _on_onnx_runtime(model, _exported(model, scratch))


def onnx_runtime_int8(model: SentenceTransformer, scratch: Path) -> Embedder:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(_exported(model, scratch), scratch / "int8.onnx", per_channel=True)
    return _on_onnx_runtime(model, str(scratch / "int8.onnx"))


def openvino(model: SentenceTransformer, scratch: Path) -> Embedder:
    """It multiplies in bf16 where the processor can."""
    return _on_openvino(model, _converted(model))


def openvino_int8_weights(model: SentenceTransformer, scratch: Path) -> Embedder:
    import nncf

    return _on_openvino(model, nncf.compress_weights(_converted(model)))


def openvino_int8(model: SentenceTransformer, scratch: Path) -> Embedder:
    """Its activations' scales are calibrated on passages that it is then judged on."""
    import nncf

    passages = json.loads((scratch / "sample.json").read_text())[:HEAT_PASSAGES]
    examples = nncf.Dataset([_inputs(model, [each]) for each in passages])
    kind = nncf.ModelType.TRANSFORMER
    return _on_openvino(model, nncf.quantize(_converted(model), examples, model_type=kind))


def _on_onnx_runtime(model: SentenceTransformer, path: str) -> Embedder:
    from onnxruntime import InferenceSession

    session = InferenceSession(path)
    return _in_sorted_batches(model, lambda batches: [session.run(None, b)[0] for b in batches])


def _converted(model: SentenceTransformer) -> Any:
    """Straight from torch, as optimum-intel does, so that attention stays one operation."""
    from openvino import convert_model

    return convert_model(_MeanPooled(model).eval(), example_input=_inputs(model, _EXAMPLES))


def _on_openvino(model: SentenceTransformer, converted: Any) -> Embedder:
    """It runs several batches at once."""
    from openvino import AsyncInferQueue, Core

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


def _inputs(model: SentenceTransformer, texts: list[str]) -> dict[str, torch.Tensor]:
    inputs = model.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    return {name: inputs[name] for name in ("input_ids", "attention_mask")}


def _exported(model: SentenceTransformer, scratch: Path) -> str:
    if not (path := scratch / "model.onnx").exists():
        sample = _inputs(model, _EXAMPLES)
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


def _rate(embed: Embedder, passages: list[str], size: int) -> float:
    started = time.perf_counter()
    embed(passages, size)
    return len(passages) / (time.perf_counter() - started)


def main() -> None:
    name, folder, scratch, size = sys.argv[1], sys.argv[2], Path(sys.argv[3]), int(sys.argv[4])
    embed = globals()[name](SentenceTransformer(folder, device="cpu"), scratch)
    passages = json.loads((scratch / "passages.json").read_text())
    if size:
        embed(passages[:HEAT_PASSAGES], size)  # Warms it up.
        print(json.dumps({"rate": _rate(embed, passages, size)}))
        return
    sample = json.loads((scratch / "sample.json").read_text())
    np.save(scratch / "embeddings.npy", embed(sample, 1))
    # Passages of about one length need as little padding as those of the whole, sorted list.
    start = max(0, len(passages) - HEAT_PASSAGES) // 2
    heat = sorted(passages, key=len)[start : start + HEAT_PASSAGES]
    rate, size = max((_rate(embed, heat, size), size) for size in BATCH_SIZES)
    print(json.dumps({"rate": rate, "size": size}))


if __name__ == "__main__":
    main()
