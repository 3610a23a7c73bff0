"""Makes a GGUF projector (mmproj) look like the vision tower that it was converted from.

Where the file does not state a value, it is that of the family's published models.
"""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from llm.errors import LoadError, UnsupportedError
from llm.weights.gguf.file import GgufFile
from llm.weights.gguf.tensors import Undo, minus_one, rows_from
from llm.weights.quantized import Weight, dense

Config = dict[str, Any]

_LAYER = re.compile(r"^v\.blk\.(\d+)\.")
# The tower for sound, a copy of one token's embedding, and Qwen's weights for a second frame.
_UNREAD = ("a.", "mm.a.", "v.token_embd.img_break", "v.patch_embd.weight.1")


@dataclass(frozen=True, kw_only=True)
class _Tower:
    config: Config  # The whole model's, but for its text model.
    processor: Config
    # The checkpoint's name for each module or tensor. `{}` stands for a layer's number.
    names: dict[str, str]
    undo: dict[str, Undo] = field(default_factory=dict)  # By a tensor's name within its layer.


class Projector:
    """`text` is the config of the model that it belongs to."""

    def __init__(self, file: GgufFile, text: Any, tokenizer: Any) -> None:
        self._file, path = file, file.paths[0]
        self._text = text
        self._tokenizer = tokenizer
        kind = file.metadata.get("clip.vision.projector_type") or self._key("projector_type", "")
        if not (describe := self._towers().get(str(kind))):
            raise UnsupportedError(f"the projector type {kind!r:.80} of {path.name}")
        if self._key("projection_dim") != text.hidden_size:
            raise LoadError(f"{path.name} belongs to a model of another width")
        tower = describe()
        self.config, self._undo = tower.config, tower.undo
        self.processor = tower.processor | {
            key: self._key(key) for key in ("image_mean", "image_std")
        }
        kept = (name for name in file.shapes if not name.startswith(_UNREAD))
        self._stored = {_renamed(name, tower.names): name for name in kept}

    def tensor_names(self) -> Collection[str]:
        return self._stored.keys()

    def read(self, name: str) -> Weight:
        stored = self._stored[name]
        weight, undo = self._file.read(stored), self._undo.get(_LAYER.sub("", stored))
        if stored.endswith(("_min", "_max")):  # GGUF has no tensor without a dimension.
            return dense(weight).squeeze()
        return undo(weight) if undo else weight

    def _towers(self) -> dict[str, Callable[[], _Tower]]:
        return {
            "idefics3": self._idefics3,
            "gemma3": self._gemma3,
            "gemma4v": self._gemma4,
            "pixtral": self._mistral3,
            "qwen3vl_merger": self._qwen3_vl,
        }

    def _key(self, key: str, default: Any = None) -> Any:
        metadata = self._file.metadata
        value = metadata.get(f"clip.vision.{key}", metadata.get(f"clip.{key}", default))
        if value is None:
            raise LoadError(f"its projector's metadata lacks clip.vision.{key}")
        return value

    def _ids(self, **tokens: str) -> Config:
        known = self._tokenizer.added_tokens_encoder
        if missing := [token for token in tokens.values() if token not in known]:
            raise LoadError(
                f"its tokenizer lacks {missing[0]}, so the projector is another model's"
            )
        return {name: known[token] for name, token in tokens.items()}

    def _sizes(
        self, layers: str = "num_hidden_layers", heads: str = "num_attention_heads"
    ) -> Config:
        hidden, up = self._key("embedding_length"), self._file.shapes["v.blk.0.ffn_up.weight"]
        return {
            "hidden_size": hidden,
            "intermediate_size": math.prod(up) // hidden,
            "patch_size": self._key("patch_size"),
            layers: self._key("block_count"),
            heads: self._key("attention.head_count"),
        }

    def _siglip(self, root: str) -> tuple[Config, dict[str, str]]:
        config = self._sizes() | {
            "image_size": self._key("image_size"),
            "layer_norm_eps": self._key("attention.layer_norm_epsilon"),
        }
        # Older converters gave the MLP's two matrices each other's names.
        is_swapped = self._file.shapes["v.blk.0.ffn_up.weight"][1] != config["hidden_size"]
        in_layer = {
            **{f"attn_{each}": f"self_attn.{each}_proj" for each in ("q", "k", "v", "out")},
            **{f"ln{each}": f"layer_norm{each}" for each in (1, 2)},
            "ffn_down" if is_swapped else "ffn_up": "mlp.fc1",
            "ffn_up" if is_swapped else "ffn_down": "mlp.fc2",
        }
        return config, _in_layers(f"{root}.encoder.layers", in_layer) | {
            "v.patch_embd": f"{root}.embeddings.patch_embedding",
            "v.position_embd": f"{root}.embeddings.position_embedding",
            "v.post_ln": f"{root}.post_layernorm",
        }

    def _idefics3(self) -> _Tower:
        vision, names = self._siglip("vision_model")
        side = vision["image_size"]
        return _Tower(
            config=self._ids(image_token_id="<image>")
            | {"model_type": "idefics3", "vision_config": vision}
            | {"scale_factor": self._key("projector.scale_factor")},
            processor={
                "size": {"longest_edge": self._key("preproc_image_size", 4 * side)},
                "max_image_size": {"longest_edge": side},
            },
            names=names | {"mm.model.fc": "connector.modality_projection.proj"},
        )

    def _gemma3(self) -> _Tower:
        vision, names = self._siglip("vision_tower")
        patches = vision["image_size"] // vision["patch_size"]
        ids = self._ids(boi_token_index="<start_of_image>", eoi_token_index="<end_of_image>")
        # Some files leave the image token out, since its own embedding is never used.
        known = self._tokenizer.added_tokens_encoder
        token = "<image_soft_token>" if "<image_soft_token>" in known else "<pad>"
        return _Tower(
            config=ids
            | self._ids(image_token_index=token)
            | {"model_type": "gemma3", "vision_config": vision}
            | {"mm_tokens_per_image": (patches // self._key("projector.scale_factor", 4)) ** 2},
            processor={},
            names=names
            | {
                "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
                "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
            },
            undo={"mm.soft_emb_norm.weight": minus_one},
        )

    def _gemma4(self) -> _Tower:
        sizes, shapes = self._sizes(), self._file.shapes
        vision = sizes | {
            "num_key_value_heads": sizes["num_attention_heads"],
            "head_dim": shapes["v.blk.0.attn_q_norm.weight"][0],
            "rms_norm_eps": self._key("attention.layer_norm_epsilon"),
            "position_embedding_size": shapes["v.position_embd.weight"][1],
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in shapes,
            "standardize": "v.std_bias" in shapes,
        }
        matrices = {
            **{f"attn_{each}": f"self_attn.{each}_proj" for each in "qkv"},
            **{f"ffn_{each}": f"mlp.{each}_proj" for each in ("gate", "up", "down")},
            "attn_out": "self_attn.o_proj",
        }
        in_layer = {
            **matrices,
            **{f"{name}.weight": f"{each}.linear.weight" for name, each in matrices.items()},
            **{f"attn_{each}_norm": f"self_attn.{each}_norm" for each in "qk"},
            "ln1": "input_layernorm",
            "attn_post_norm": "post_attention_layernorm",
            "ln2": "pre_feedforward_layernorm",
            "ffn_post_norm": "post_feedforward_layernorm",
        }
        # The small models, which have per-layer inputs, read an image causally.
        is_causal = bool(getattr(self._text, "hidden_size_per_layer_input", 0))
        text = {
            "pad_token_id": self._tokenizer.pad_token_id,
            "use_bidirectional_attention": None if is_causal else "vision",
        }
        return _Tower(
            config=self._ids(image_token_id="<|image|>", boi_token_id="<|image>")
            | self._ids(eoi_token_id="<image|>")
            | {"model_type": "gemma4", "vision_config": vision, "text_config": text},
            processor={},
            names=_in_layers("vision_tower.encoder.layers", in_layer)
            | {
                "v.patch_embd": "vision_tower.patch_embedder.input_proj",
                "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
                "v.std_bias": "vision_tower.std_bias",
                "v.std_scale": "vision_tower.std_scale",
                "mm.input_projection": "embed_vision.embedding_projection",
            },
            undo={"v.patch_embd.weight": lambda w: dense(w).permute(0, 2, 3, 1).flatten(1)},
        )

    def _mistral3(self) -> _Tower:
        vision = self._sizes()
        vision["hidden_act"] = "silu" if self._key("use_silu", False) else "gelu"
        in_layer = {
            **{f"attn_{each}": f"attention.{each}_proj" for each in "qkv"},
            **{f"ffn_{each}": f"feed_forward.{each}_proj" for each in ("gate", "up", "down")},
            "attn_out": "attention.o_proj",
            "ln1": "attention_norm",
            "ln2": "ffn_norm",
        }
        # As in Llama, the two halves of each head of the queries and the keys are interleaved.
        rows = torch.arange(vision["hidden_size"]).view(vision["num_attention_heads"], 2, -1)
        return _Tower(
            config=self._ids(image_token_index="[IMG]")
            | {"model_type": "mistral3", "vision_config": vision}
            | {"spatial_merge_size": self._key("spatial_merge_size")},
            processor={"size": {"longest_edge": self._key("image_size")}},
            names=_in_layers("vision_tower.transformer.layers", in_layer)
            | {
                "v.patch_embd": "vision_tower.patch_conv",
                "v.pre_ln": "vision_tower.ln_pre",
                "mm.input_norm": "multi_modal_projector.norm",
                "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
                **{f"mm.{each}": f"multi_modal_projector.linear_{each}" for each in (1, 2)},
            },
            undo=dict.fromkeys(("attn_q.weight", "attn_k.weight"), rows_from(rows.mT.flatten())),
        )

    def _qwen3_vl(self) -> _Tower:
        early = [at for at, flag in enumerate(self._key("is_deepstack_layers", [])) if flag]
        vision = self._sizes(layers="depth", heads="num_heads") | {
            "num_position_embeddings": self._file.shapes["v.position_embd.weight"][0],
            "spatial_merge_size": self._key("spatial_merge_size"),
            "deepstack_visual_indexes": early,
        }
        in_layer = {
            **{f"ln{each}": f"norm{each}" for each in (1, 2)},
            "attn_qkv": "attn.qkv",
            "attn_out": "attn.proj",
            "ffn_up": "mlp.linear_fc1",
            "ffn_down": "mlp.linear_fc2",
        }
        names = _in_layers("visual.blocks", in_layer) | {
            "v.patch_embd": "visual.patch_embed.proj",
            "v.position_embd": "visual.pos_embed",
            "v.post_ln": "visual.merger.norm",
            "mm.0": "visual.merger.linear_fc1",
            "mm.2": "visual.merger.linear_fc2",
        }
        for index, layer in enumerate(early):
            for name, own in {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}.items():
                names[f"v.deepstack.{layer}.{name}"] = f"visual.deepstack_merger_list.{index}.{own}"
        size = {
            "shortest_edge": self._key("image_min_pixels", 1 << 16),
            "longest_edge": self._key("image_max_pixels", 1 << 24),
        }

        def both_frames(first: Weight) -> Weight:
            return torch.stack([dense(first), dense(self._file.read("v.patch_embd.weight.1"))], 2)

        return _Tower(
            config=self._ids(image_token_id="<|image_pad|>", vision_end_token_id="<|vision_end|>")
            | self._ids(vision_start_token_id="<|vision_start|>")
            | {"model_type": "qwen3_vl", "vision_config": vision},
            processor={"size": size},
            names=names,
            undo={"v.patch_embd.weight": both_frames},
        )


def _in_layers(root: str, names: dict[str, str]) -> dict[str, str]:
    return {f"v.blk.{{}}.{name}": f"{root}.{{}}.{own}" for name, own in names.items()}


def _renamed(stored: str, names: dict[str, str]) -> str:
    layer = _LAYER.match(stored)
    name = f"v.blk.{{}}.{stored[layer.end() :]}" if layer else stored
    module, _, suffix = name.rpartition(".")
    if name not in names and module not in names:
        raise UnsupportedError(f"the projector's tensor {stored}")
    own = names.get(name) or f"{names[module]}.{suffix}"
    return own.replace("{}", layer[1]) if layer else own
