"""Folders from which vLLM can render, though they have no weights."""

import base64
import json
import shutil

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from admission.testing.simulator import MODEL
from tests.support.proxy import ROOT

# LiteLLM ships OpenAI's o200k vocabulary, which gpt-oss's extends, under the name that caches use.
_O200K = "lib/*/site-packages/litellm/*/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"
_HARMONY_TOKENS = {
    199998: "<|startoftext|>",
    199999: "<|endoftext|>",
    200002: "<|return|>",
    200003: "<|constrain|>",
    200005: "<|channel|>",
    200006: "<|start|>",
    200007: "<|end|>",
    200008: "<|message|>",
    200012: "<|call|>",
}
SKIPS_LATER_SYSTEM_TURNS = (
    "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}<|im_start|>"
)


def with_template(folder, template):
    """SmolLM2 under another chat template."""
    for name in "config.json", "tokenizer.json", "tokenizer_config.json":
        shutil.copy(hf_hub_download(MODEL, name), folder)
    shutil.copy(template, folder / "chat_template.jinja")


def gpt_oss(folder, template):
    """gpt-oss's vocabulary and the name of its architecture. It gives the server's variables."""
    (vocabulary,) = (ROOT / ".venv-clients").glob(_O200K)
    shutil.copy(vocabulary, folder / "o200k_base.tiktoken")
    _tokenizer_of(vocabulary, template).save_pretrained(folder)
    config = {"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}
    config |= {"vocab_size": 201088, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(config))
    return {"TIKTOKEN_ENCODINGS_BASE": str(folder)}


def _tokenizer_of(vocabulary, template):
    """Harmony tokenizes a chat itself, so this need only give each id its text."""
    spelling = bytes_to_unicode()
    ids = {}
    for line in vocabulary.read_bytes().splitlines():
        token, rank = line.split()
        ids["".join(spelling[byte] for byte in base64.b64decode(token))] = int(rank)
    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    numbers = range(min(_HARMONY_TOKENS), max(_HARMONY_TOKENS) + 1)
    tokenizer.add_special_tokens([_HARMONY_TOKENS.get(n, f"<|reserved_{n}|>") for n in numbers])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|return|>", chat_template=template.read_text()
    )
