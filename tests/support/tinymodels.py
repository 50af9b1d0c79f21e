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


def _begin(path, architecture, trained=32768):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(trained)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_file_type(0)
    return writer


def write_llama(path, follows=()):
    """`follows` lists pairs of tokens: the second is said after the first."""
    writer = _begin(path, "llama")
    writer.add_rope_dimension_count(_WIDTH)
    spelled = _add_vocabulary(writer)
    writer.add_vocab_size(len(spelled))
    # No layer changes anything, so a token's embedding alone picks the next.
    embedded, output = np.zeros((2, len(spelled), _WIDTH))
    embedded[:, 0], output[spelled.index("Ġa"), 0] = 1, 9
    for axis, (first, second) in enumerate(follows, 1):
        embedded[spelled.index(first)] = np.eye(_WIDTH)[axis]
        output[spelled.index(second), axis] = 9
    linear = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    tensors = {f"blk.0.{name}.weight": np.zeros((_WIDTH, _WIDTH)) for name in linear}
    norms = "blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"
    tensors |= {f"{name}.weight": np.ones(_WIDTH) for name in norms}
    _save(writer, tensors | {"token_embd.weight": embedded, "output.weight": output})
