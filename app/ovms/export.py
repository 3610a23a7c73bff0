"""`hotslot export`: writes a folder in OVMS's layout that `--config` serves as it is."""

import argparse
import json
import shutil
import sys
import tempfile
from pathlib import Path

from llm.errors import DownloadError, LoadError
from llm.weights.gguf_names import stem_of
from pool.sizing import read_size

_GRAPH = """\
# OVMS_GRAPH_QUEUE_MAX_SIZE: {size}
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node {{
  calculator: "HttpLLMCalculator"
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
  node_options {{
    [type.googleapis.com/mediapipe.LLMCalculatorOptions] {{
      models_path: "./"
    }}
  }}
}}
"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="As for hotslot serve.")
    parser.add_argument("--revision", help="A branch, tag or commit of a model on the hub.")
    parser.add_argument("--output", type=Path, default="models", help="Default: %(default)s.")
    parser.add_argument("--served-model-name", help="Default: MODEL's id, or its name on disk.")
    parser.add_argument("--graph-queue-size", default="AUTO", help="Default: %(default)s.")


def run(flags: argparse.Namespace) -> None:
    size, output = flags.graph_queue_size.strip().upper(), flags.output
    read_size(size)
    if output.exists() and not (output.is_dir() and not any(output.iterdir())):
        raise LoadError(f"{output} is in the way; name a new or empty folder with --output")
    # These import torch, which takes seconds.
    from llm.models.config import read_config
    from llm.weights.checkpoint import Checkpoint

    checkpoint = Checkpoint(flags.model, flags.revision)
    read_config(checkpoint)
    checkpoint.fetch_weights()
    files = checkpoint.files()
    try:
        files |= set(filter(None, [checkpoint.fetch_projector()]))
    except DownloadError as error:
        if not checkpoint.may_lack_projector:
            raise
        print(f"The copy lacks {checkpoint.projector_file}: {error}", file=sys.stderr)
    gguf, local = checkpoint.gguf_file, checkpoint.name.path
    base = stem_of(Path(gguf).name) if gguf else (local or Path(flags.model)).resolve().name
    name = flags.served_model_name or (base if local else flags.model)
    config = {"model_config_list": [], "mediapipe_config_list": [{"name": name, "base_path": base}]}
    try:
        output.mkdir(parents=True, exist_ok=True)
        # A copy that breaks off leaves nothing behind.
        with tempfile.TemporaryDirectory(dir=output) as scratch:
            (folder := Path(scratch, base)).mkdir()
            for path in files:
                copy = folder / (_gguf_name(path) if gguf else path.relative_to(checkpoint.folder))
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, copy)
            (folder / "graph.pbtxt").write_text(_GRAPH.format(size=size))
            folder.rename(output / base)
        (output / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    except OSError as error:
        raise LoadError(f"cannot write {output}: {error.strerror}") from error
    print(f"Serve it with: hotslot serve --config {output / 'config.json'}")


def _gguf_name(path: Path) -> str:
    """In a folder, only its ending marks a file as GGUF."""
    return path.name if path.suffix.lower() == ".gguf" else f"{path.name}.gguf"
