"""GGUF models of a few megabytes, with SmolLM2's tokenizer. They read at once, and say " a"."""

import json

import gguf
import numpy as np

from admission.testing.simulator import MODEL
from tests.support.servers import tokenizer

_WIDTH = 32


def _save(writer, tensors):
    for name, tensor in tensors.items():
        writer.add_tensor(name, np.asarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_vocabulary(writer):
    pretrained = tokenizer(MODEL)
    spelled = pretrained.convert_ids_to_tokens(range(len(pretrained)))
    special = pretrained.added_tokens_decoder
    merges = json.loads(pretrained.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(spelled)
    writer.add_token_types([3 if at in special else 1 for at in range(len(spelled))])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(pretrained.bos_token_id)
    writer.add_eos_token_id(pretrained.eos_token_id)
    writer.add_add_bos_token(False)
    return spelled


def _begin(path, architecture, layers=1, inner=_WIDTH):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(65536)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(layers)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(0)
    return writer


def write_llama(path, follows=(), says="Ġa"):
    """`follows` lists pairs of tokens: the second is said after the first."""
    writer = _begin(path, "llama")
    writer.add_rope_dimension_count(_WIDTH)
    spelled = _add_vocabulary(writer)
    writer.add_vocab_size(len(spelled))
    # No layer changes anything, so a token's embedding alone picks the next.
    embedded, output = np.zeros((2, len(spelled), _WIDTH))
    embedded[:, 0], output[spelled.index(says), 0] = 1, 9
    for axis, (first, second) in enumerate(follows, 1):
        embedded[spelled.index(first)] = np.eye(_WIDTH)[axis]
        output[spelled.index(second), axis] = 9
    _save(writer, _idle_layer() | {"token_embd.weight": embedded, "output.weight": output})


def write_gemma3(path, inner=_WIDTH):
    """Its attention has a sliding window. A large `inner` makes it slow to read."""
    writer = _begin(path, "gemma3", layers := 6, inner)
    writer.add_sliding_window(64)
    writer.add_key_length(_WIDTH)
    writer.add_value_length(_WIDTH)
    spelled = _add_vocabulary(writer)
    embedded = np.ones((len(spelled), _WIDTH))
    embedded[spelled.index("Ġa")] = 9
    tensors = {"token_embd.weight": embedded}
    for layer in range(layers):
        norms = "attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm"
        tensors |= {f"blk.{layer}.{name}.weight": np.ones(_WIDTH) for name in norms}
        tensors |= _idle_layer(layer, inner)
    _save(writer, tensors)


def write_embedder(path):
    writer = _begin(path, "llama")
    writer.add_rope_dimension_count(_WIDTH)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    embedded = np.random.default_rng(0).random((len(_add_vocabulary(writer)), _WIDTH))
    _save(writer, _idle_layer() | {"token_embd.weight": embedded})


def write_broken(path):
    """It lacks its layer, so it fails to load."""
    writer = _begin(path, "llama")
    _save(writer, {"token_embd.weight": np.zeros((len(_add_vocabulary(writer)), _WIDTH))})


def write_reranker(path):
    writer = _begin(path, "qwen3")
    embedded = np.ones((len(_add_vocabulary(writer)), _WIDTH))
    writer.add_pooling_type(gguf.PoolingType.RANK)
    writer.add_classifier_output_labels(["yes", "no"])
    writer.add_sep_token_id(2)
    tensors = {f"blk.0.attn_{name}_norm.weight": np.ones(_WIDTH) for name in "qk"}
    tensors |= {"token_embd.weight": embedded, "cls.output.weight": np.ones((2, _WIDTH))}
    _save(writer, _idle_layer() | tensors)


def write_projector(path):
    """In Gemma 3's form. It makes 16 tokens of any image."""
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type("projector")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    sizes = {"image_size": 64, "patch_size": 4, "block_count": 1, "attention.head_count": 1}
    sizes |= dict.fromkeys(("embedding_length", "feed_forward_length", "projection_dim"), _WIDTH)
    for name, size in sizes.items():
        writer.add_uint32(f"clip.vision.{name}", size)
    writer.add_vision_attention_layernorm_eps(1e-6)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    linear = [
        f"v.blk.0.{one}" for one in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")
    ]
    tensors = {
        f"{name}.weight": np.zeros((_WIDTH, _WIDTH)) for name in (*linear, "mm.input_projection")
    }
    norms = "v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln", "mm.soft_emb_norm"
    tensors |= {f"{name}.weight": np.ones(_WIDTH) for name in norms}
    tensors["v.patch_embd.weight"] = np.ones((_WIDTH, 3, 4, 4))
    _save(writer, tensors | {"v.position_embd.weight": np.ones((256, _WIDTH))})


def _idle_layer(layer=0, inner=_WIDTH):
    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (_WIDTH, _WIDTH))
    shapes |= {"ffn_gate": (inner, _WIDTH), "ffn_up": (inner, _WIDTH), "ffn_down": (_WIDTH, inner)}
    tensors = {f"blk.{layer}.{name}.weight": np.zeros(shape) for name, shape in shapes.items()}
    norms = f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm", "output_norm"
    return tensors | {f"{name}.weight": np.ones(_WIDTH) for name in norms}
