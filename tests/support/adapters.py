"""LoRA adapters that PEFT itself makes and saves, and the logits that it gives with them."""

import warnings

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.engine import job


def _open_model(folder, dtype):
    is_wrapper = hasattr(AutoConfig.from_pretrained(folder), "text_config")
    return (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def _linear_layers(model):
    """All of the text model's that can be adapted, without the output matrix."""
    inside = set(model.get_decoder().modules())
    # We refuse the first, and PEFT the second.
    refused = ("kv_b_proj", "mixer.out_proj")
    return [
        name
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear and module in inside and not name.endswith(refused)
    ]


@torch.no_grad()
def make_adapter(base, folder, seed=0, strength=0.3, **options):
    """Each module's update is about `strength` times as large as its weight."""
    torch.manual_seed(seed)
    model = _open_model(base, torch.float32)
    defaults = {"r": 6, "lora_alpha": 9, "target_modules": _linear_layers(model)}
    with warnings.catch_warnings(action="ignore"):  # PEFT warns about an adapted output matrix.
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **defaults | options))
        for layer in model.modules():
            if "default" in getattr(layer, "lora_B", ()):
                layer.lora_B.default.weight.normal_()
                size = layer.base_layer.weight.std() / layer.get_delta_weight("default").std()
                layer.lora_B.default.weight *= strength * size
                for magnitudes in layer.lora_magnitude_vector.values():
                    magnitudes.weight *= 1 + strength * torch.randn_like(magnitudes.weight) / 2
        model.save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_logits(base, adapter, tokens, count, dtype=torch.float32):
    """Those after each of the last `count` tokens."""
    with warnings.catch_warnings(action="ignore"):
        model = PeftModel.from_pretrained(_open_model(base, dtype), adapter)
    output = model(input_ids=torch.tensor([tokens]), logits_to_keep=count, use_cache=False)
    return output.logits[0].float().numpy()


def adapted_job(harness, name, prompt, max_tokens=8, **changes):
    """With None for `name`, it asks the base model."""
    adapter = None if name is None else harness.model.jobs.adapters[name]
    return job(prompt, max_tokens, adapter=adapter, **changes)


def replies_and_references(harness, base, adapters, prompt, dtype=torch.float32):
    """Runs all adapters in one batch. Yields each one's logits, and PEFT's for the same text."""
    results = harness.run(*(adapted_job(harness, name, prompt, 6) for name in adapters))
    for folder, result in zip(adapters.values(), results, strict=True):
        text = prompt + result.tokens[:-1]
        yield np.array(result.logits), peft_logits(base, folder, text, 6, dtype), text
