"""Pictures, small random vision models, and what transformers makes of the two."""

import base64
import io
import json
import re
import sys
from functools import cache
from importlib import import_module
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image as Pillow
from transformers import AutoModelForImageTextToText, AutoTokenizer

from llm.frontend.request import Chat, Image, Message, Request, Sampling
from tests.support.families import VARIANTS, draw_like_trained
from tests.support.models import SMOL_VOCAB, make_checkpoint

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"


def picture(width=60, height=45, seed=0):
    """Smooth colours, which resizing and lossy formats keep."""
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Pillow.fromarray(coarse).resize((width, height), Pillow.Resampling.BICUBIC)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(file):
    file = file if isinstance(file, bytes) else saved(file)
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def request_for(*pieces, max_tokens=4, **fields):
    """One user's message of texts and pictures."""
    text, images = "", []
    for piece in pieces:
        if isinstance(piece, str):
            text += piece
        else:
            images.append(Image(url=data_url(piece), offset=len(text)))
    chat = Chat((Message("user", text, images=tuple(images)),))
    greedy = Sampling(temperature=0)
    return Request(
        prompts=(chat,), max_tokens=max_tokens, sampling=greedy, ignore_eos=True, **fields
    )


def job_for(harness, *pieces, **fields):
    [pending] = harness.model.jobs.prepare(request_for(*pieces, **fields))
    return pending.job


# Each family's three tokens follow SmolLM2's own.
_FIRST, _SECOND, _THIRD = range(SMOL_VOCAB, SMOL_VOCAB + 3)
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_TOWER = {"hidden_size": 40, "intermediate_size": 54, "num_hidden_layers": 2, "patch_size": 4}
_SIGLIP = _TOWER | {"num_attention_heads": 2, "image_size": 24}
_NORMALIZATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 40,
    "intermediate_size": 54,
    "num_heads": 2,
    "out_hidden_size": 72,
    "num_position_embeddings": 25,
    "patch_size": 4,
}
_QWEN = {
    "tokens": ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "ids": {
        "image_token_id": _FIRST,
        "vision_start_token_id": _SECOND,
        "vision_end_token_id": _THIRD,
    },
    "processor": ("Qwen3VLProcessor", "Qwen2VLImageProcessorPil", {}),
    "settings": {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 9000}},
}
_GEMMA_4 = {
    "tokens": ["<|image|>", "<|image>", "<image|>"],
    "ids": {"image_token_id": _FIRST, "boi_token_id": _SECOND, "eoi_token_id": _THIRD},
    "processor": ("Gemma4Processor", "Gemma4ImageProcessorPil", {}),
    "settings": {"patch_size": 4, "max_soft_tokens": 70},
}
_GEMMA_4_TOWER = _TOWER | {
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "position_embedding_size": 256,
}
_IDEFICS = {
    "text": {"edit": draw_like_trained, "pad_token_id": 0},
    "tower": _SIGLIP,
    "tokens": ["<image>", "<fake_token_around_image>", "<end_of_utterance>"],
    "ids": {"image_token_id": _FIRST, "scale_factor": 2, "pad_token_id": 0},
    "processor": ("Idefics3Processor", "Idefics3ImageProcessorPil", {"image_seq_len": 9}),
    "settings": {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
}
FAMILIES = {
    "idefics3": _IDEFICS | {"type": "idefics3"},
    "smolvlm": _IDEFICS | {"type": "smolvlm"},
    "qwen3_vl": _QWEN
    | {
        "type": "qwen3_vl",
        "text": VARIANTS["qwen3_vl"] | {"num_hidden_layers": 3},
        "tower": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
    },
    "qwen3_5": _QWEN | {"type": "qwen3_5", "text": VARIANTS["qwen3_5"], "tower": _QWEN_TOWER},
    "gemma3": {
        "type": "gemma3",
        "text": VARIANTS["gemma3_wrapped"],
        "tower": _SIGLIP | {"image_size": 56, "vision_use_head": False},
        "tokens": ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "placeholder": "<start_of_image>",
        "ids": {
            "image_token_index": _FIRST,
            "boi_token_index": _SECOND,
            "eoi_token_index": _THIRD,
            "mm_tokens_per_image": 49,
        },
        "processor": ("Gemma3Processor", "Gemma3ImageProcessorPil", {"image_seq_length": 49}),
        "settings": {"size": {"height": 56, "width": 56}},
    },
    "mistral3": {
        "type": "mistral3",
        "text": VARIANTS["mistral_small_3"],
        "tower": _SIGLIP | {"head_dim": 20, "image_size": 64, "hidden_act": "silu"},
        "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
        "ids": {"image_token_index": _FIRST},
        "processor": (
            "PixtralProcessor",
            "PixtralImageProcessorPil",
            {"patch_size": 4, "spatial_merge_size": 2},
        ),
        "settings": {"patch_size": 4, "size": {"longest_edge": 64}},
    },
    "gemma4": _GEMMA_4
    | {
        "type": "gemma4",
        "text": VARIANTS["gemma4"] | {"model_type": "gemma4_text"},
        "tower": _GEMMA_4_TOWER | {"standardize": True},
    },
    "gemma4_small": _GEMMA_4
    | {
        "type": "gemma4",
        "text": VARIANTS["gemma4_shared_kv"] | {"vocab_size_per_layer_input": _THIRD + 1},
        "tower": _GEMMA_4_TOWER | {"use_clipped_linears": True},
    },
}


def _draw(model):
    draw_like_trained(model)
    for name, tensor in model.state_dict().items():
        if name.endswith(("input_min", "output_min")):
            tensor.uniform_(-2, -1)
        elif name.endswith(("input_max", "output_max", "std_scale")):
            tensor.uniform_(1, 2)
        elif name.endswith("std_bias"):
            tensor.normal_(0, 3)
        elif "vision_tower" in name and name.endswith("k_norm.weight"):
            tensor.uniform_(0.3, 0.6)


def make_vision_checkpoint(folder, name, tower=None, settings=None, **changes):
    """`changes` are to the text model's config."""
    family = FAMILIES[name]
    vision = family["tower"] | (tower or {})
    wrapper = {"model_type": family["type"], "vision_config": vision} | family["ids"]
    make_checkpoint(folder, **family["text"] | {"wrapper": wrapper, "edit": _draw} | changes)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(family["tokens"], special_tokens=True)
    placeholder = family.get("placeholder", family["tokens"][0])
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.save_pretrained(folder)
    settings = _NORMALIZATION | family["settings"] | (settings or {})
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@cache
def processor_of(folder, name):
    """transformers' own. Its part for videos would need torchvision, and is left out."""
    family = FAMILIES[name]
    kind, image_kind, options = family["processor"]
    module = re.sub("(?<=3)VL", "_vl", kind.removesuffix("Processor")).lower()
    # Pixtral's imports one function from the variant for torchvision, which Pillow's has too.
    pixtral = "transformers.models.pixtral.image_processing"
    sys.modules.setdefault(f"{pixtral}_pixtral", import_module(f"{pixtral}_pil_pixtral"))
    kind = getattr(import_module(f"transformers.models.{module}.processing_{module}"), kind)
    names = dict(zip(("image_token", "boi_token", "eoi_token"), family["tokens"], strict=True))
    names |= dict.fromkeys(("audio_token", "boa_token", "eoa_token"), "<repo_name>")
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    parts = {"image_processor": getattr(transformers, image_kind).from_pretrained(folder)}
    parts |= {each: None for each in kind.get_attributes() if each not in (*parts, "tokenizer")}
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(tokenizer=tokenizer, chat_template=tokenizer.chat_template, **parts | options)


def transformers_inputs(processor, *pieces):
    content = [
        {"type": "text", "text": each} if isinstance(each, str) else {"type": "image"}
        for each in pieces
    ]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [each for each in pieces if not isinstance(each, str)]
    return processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def reference_logits(folder, dtype, inputs, reply):
    """transformers' logits behind each of the reply's tokens."""
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    inputs, fed = dict(inputs), torch.tensor([reply[:-1]], dtype=torch.long)
    for name, tail in {"input_ids": fed, "attention_mask": torch.ones_like(fed)}.items():
        inputs[name] = torch.cat([inputs[name], tail], dim=1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(fed)], dim=1)
    inputs["pixel_values"] = inputs["pixel_values"].to(dtype)
    output = model(**inputs, logits_to_keep=len(reply), use_cache=False)
    return output.logits[0].float().numpy()
