"""An adapter of the text model, in a request with an image."""

import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from tests.support.adapters import make_adapter
from tests.support.engine import Harness
from tests.support.logits import rms
from tests.support.vision import (
    job_for,
    make_vision_checkpoint,
    picture,
    processor_of,
    reference_logits,
    transformers_inputs,
)

PIECES = (picture(90, 50), "What is it?")


def test_an_image_is_read_by_the_adapted_model(tmp_path):
    base, merged = make_vision_checkpoint(tmp_path / "base", "qwen3_vl"), tmp_path / "merged"
    adapter = make_adapter(base, tmp_path / "adapter")
    model = AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(merged)
    with Harness(base, lora_modules={"a": str(adapter)}, threads=1) as harness:
        _, ours = harness.run(job_for(harness, *PIECES), job_for(harness, *PIECES, adapter="a"))
    inputs = transformers_inputs(processor_of(base, "qwen3_vl"), *PIECES)
    exact, plain = (reference_logits(x, torch.float32, inputs, ours.tokens) for x in (merged, base))
    assert rms(ours.logits - exact) < 0.15 * rms(plain - exact)
