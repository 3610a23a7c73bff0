"""For each value of `general.architecture`, how llama.cpp converted the checkpoint.

Where a file does not state a value, it is the one that llama.cpp assumes.
"""

from collections.abc import Callable

from llm.weights.gguf.architectures import deepseek, gemma, lfm2, llama, mamba, qwen
from llm.weights.gguf.hyperparameters import Hyperparameters
from llm.weights.gguf.tensors import Conversion

ARCHITECTURES: dict[str, Callable[[Hyperparameters], Conversion]] = {
    "llama": llama.llama,
    "llama4": llama.llama4,
    "mistral3": llama.mistral3,
    "smollm3": llama.smollm3,
    "phi3": llama.phi3,
    "olmo2": llama.olmo2,
    "gpt-oss": llama.gpt_oss,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3,
    "qwen3vl": qwen.qwen3,
    "qwen3vlmoe": qwen.qwen3,
    "qwen3next": qwen.qwen3_next,
    "qwen35": qwen.qwen3_5,
    "qwen35moe": qwen.qwen3_5,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "deepseek2": deepseek.deepseek,
    "glm4moe": deepseek.glm4_moe,
    "granite": mamba.granite,
    "granitemoe": mamba.granite,
    "granitehybrid": mamba.granite,
    "nemotron_h": mamba.nemotron_h,
    "nemotron_h_moe": mamba.nemotron_h,
    "lfm2": lfm2.lfm2,
    "lfm2moe": lfm2.lfm2,
}
