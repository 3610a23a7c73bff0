"""The peers' own Python environment, and the model in their formats. Each is made once."""

import json
import os
import subprocess
import venv
from pathlib import Path

from benchmarks.harness import Figures, output_of
from llm.models.checkpoint import Checkpoint

_HERE = Path(__file__).parent
_CONSTRAINTS = _HERE.parents[1] / "constraints.txt"
_PACKAGES = ["llama-cpp-python", "gguf", "openvino-genai", "optimum-intel[openvino]"]


class PeerEnvironment:
    """Apart from ours, because the peers pin another transformers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        self._python = self._folder / "bin/python"
        installed = self._folder / "installed"
        if not installed.exists():
            venv.create(self._folder, with_pip=True)
            self._run("pip", "install", "-c", _CONSTRAINTS, "torch")
            self._run("pip", "install", "-c", _CONSTRAINTS, *_PACKAGES)
            self._run("pip", "uninstall", "-y", "torchvision")  # It needs a CUDA build of torch.
            installed.touch()

    def gguf(self, model: str) -> Path:
        target = self._folder / f"{Path(model).name}-bf16.gguf"
        if not target.exists():
            self._run("python", _HERE / "to_gguf.py", _folder_of(model), target)
        return target

    def openvino(self, model: str) -> Path:
        target = self._folder / f"{Path(model).name}-fp16"
        if not target.exists():
            task = ["--task", "text-generation-with-past", "--weight-format", "fp16"]
            self._run("optimum-cli", "export", "openvino", "-m", _folder_of(model), *task, target)
        return target

    def measure(self, engine: str, weights: Path) -> Figures:
        figures: Figures = json.loads(
            output_of([self._python, _HERE / "engines.py", engine, weights])
        )
        return figures

    def _run(self, program: str, *arguments: object) -> None:
        # OpenVINO's tools send no telemetry where CI is set.
        environment = os.environ | {"CMAKE_ARGS": "-DGGML_NATIVE=ON", "CI": "true"}
        command = [self._folder / "bin" / program, *map(str, arguments)]
        subprocess.run(command, env=environment, check=True, stdout=2)


def _folder_of(model: str) -> Path:
    checkpoint = Checkpoint(model)
    checkpoint.fetch_weights()
    return checkpoint.folder
