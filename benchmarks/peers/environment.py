"""The peers' own Python environment, and the model in their formats. Each is made once."""

import json
import os
import subprocess
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Figures, output_of
from llm.step import Floats, Tokens
from llm.weights.checkpoint import Checkpoint

FOLDER = Path("build/peers")
MIXES = ["Q8_0", "Q4_0", "Q4_K_M"]
_HERE = Path(__file__).parent
_CONSTRAINTS = _HERE.parents[1] / "constraints.txt"
_PACKAGES = ["llama-cpp-python", "gguf", "openvino-genai", "optimum-intel[openvino]", "matplotlib"]
_GGUF_TYPES = {"int8": "Q8_0", "int4": "Q4_0"}
_OPENVINO_FORMATS = {"bf16": ["fp16"], "int8": ["int8"], "int4": ["int4", "--group-size", "64"]}


class PeerEnvironment:
    """Apart from ours, because the peers pin another transformers."""

    def __init__(self, folder: Path, packages: Sequence[str] = _PACKAGES) -> None:
        self._folder = folder.resolve()
        self._python = self._folder / "bin/python"
        # OpenVINO's tools send no telemetry where CI is set.
        os.environ |= {"CMAKE_ARGS": "-DGGML_NATIVE=ON", "CI": "true", "NNCF_CI": "1"}
        installed = self._folder / "installed"
        if not installed.exists():
            venv.create(self._folder, with_pip=True)
            self._run("pip", "install", "-c", _CONSTRAINTS, "torch")
            self._run("pip", "install", "-c", _CONSTRAINTS, *packages)
            self._run("pip", "uninstall", "-y", "torchvision")  # It needs a CUDA build of torch.
            installed.touch()

    def gguf(self, model: str, width: str) -> Path:
        """`model` may be a bf16 GGUF file, and `width` the name of one of llama.cpp's mixes."""
        if width == "bf16" and model.endswith(".gguf"):
            return Path(model)
        target = self._folder / f"{Path(model).name}-{width}.gguf"
        if target.exists():
            return target
        if width == "bf16":
            self.script("to_gguf.py", _folder_of(model), target)
        else:
            mix = _GGUF_TYPES.get(width, width)
            self.script("llama_tools.py", "quantize", self.gguf(model, "bf16"), mix, target)
        return target

    def logits(self, weights: Path, texts: Tokens) -> Floats:
        """llama.cpp's, after each token of each text."""
        with tempfile.TemporaryDirectory() as folder:
            tokens, target = f"{folder}/tokens.npy", f"{folder}/logits.npy"
            np.save(tokens, texts)
            self.script("llama_tools.py", "logits", weights, tokens, target)
            logits: Floats = np.load(target)
        return logits

    def openvino(self, model: str, width: str) -> Path:
        target = self._folder / f"{Path(model).name}-{width}"
        if not (target / "openvino_model.bin").exists():
            task = [
                "--task",
                "text-generation-with-past",
                "--weight-format",
                *_OPENVINO_FORMATS[width],
            ]
            self._run("optimum-cli", "export", "openvino", "-m", _folder_of(model), *task, target)
        return target

    def measure(self, engine: str, weights: Path) -> Figures:
        figures: Figures = json.loads(self.script("engines.py", engine, weights))
        return figures

    def script(self, name: str, *arguments: object) -> str:
        return output_of([self._python, _HERE / name, *arguments])

    def _run(self, program: str, *arguments: object) -> None:
        command = [self._folder / "bin" / program, *map(str, arguments)]
        subprocess.run(command, check=True, stdout=2)


def _folder_of(model: str) -> Path:
    checkpoint = Checkpoint(model)
    checkpoint.fetch_weights()
    return checkpoint.folder
