"""Counting in this process. transformers is imported when a tokenizer is loaded."""

import os
from pathlib import Path
from typing import Any

from admission.core.errors import BadSetting
from admission.core.jsonbody import utf8
from admission.counting.conversation import Style, Unsupported, prepare
from admission.counting.prompts import Chat, Text
from admission.counting.samples import TEXTS

# A history comes again with each turn, so the tokens of its messages are remembered.
_CACHE_BYTES = 64 * 1024 * 1024


def load_pretrained(name: str, **options: Any) -> Any:
    """Load as vLLM does: transformers rebuilds some tokenizers, so tokenizer.json alone differs."""
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise BadSetting(f"cannot load the tokenizer {name!r}: there is no such folder")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
        # Some tokenizer files switch these on, and a count would then stop at their length.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise BadSetting(f"cannot load the tokenizer {name!r}: {reason}") from None
    return tokenizer


class LocalTokenizer:
    """A model's tokenizer and chat template. Several threads may use it at once."""

    def __init__(self, name: str, **options: Any) -> None:
        self.name = name
        pretrained = load_pretrained(name, **options)
        from transformers.utils.chat_template_utils import render_jinja_template

        self._render: Any = render_jinja_template
        self._special_tokens = dict(pretrained.special_tokens_map)
        self._pretrained = pretrained
        source = str(pretrained.chat_template)
        knows_developer = '"developer"' in source or "'developer'" in source
        # The ways in which vLLM may prepare a chat for this template. The first is the usual one.
        self.styles = Style(knows_developer), Style(knows_developer, takes_parts=True)
        # It has a switch for lower-casing, which is off.
        self.keeps_case = getattr(pretrained, "do_lower_case", None) is False
        # The special tokens around two texts that are scored as one prompt.
        self.pair_tokens: int = pretrained.num_special_tokens_to_add(pair=True)
        self._reference = pretrained.backend_tokenizer
        self._fast = self._load_fast()

    @property
    def engine(self) -> str:
        return "fastokens" if self._fast else "tokenizers"

    def render(self, chat: Chat, style: Style) -> Text:
        """Apply the chat template. It raises Unsupported for a chat that it cannot render."""
        conversation = prepare(chat, style)
        options = self._special_tokens | conversation.options
        try:
            template = self._pretrained.get_chat_template(tools=options.get("tools"))
            # apply_chat_template ends in this call, but first spends longer on copying the chat.
            (text,), _ = self._render([conversation.messages], chat_template=template, **options)
        except Exception as error:
            raise Unsupported(f"the chat template rejects it ({error})") from None
        return Text(text, conversation.add_special_tokens)

    def ids(self, prompt: Text) -> list[int]:
        return list(self._encode(prompt).ids)

    def text(self, ids: list[int]) -> str:
        return str(self._reference.decode(ids, skip_special_tokens=False))

    def length(self, prompt: Text) -> int:
        return len(self._encode(prompt))

    def _encode(self, prompt: Text) -> Any:
        text = prompt.text
        special = prompt.add_special_tokens
        if not text.isascii():
            utf8(text)  # it refuses a lone surrogate in plain words
        if self._fast:
            try:
                return self._fast.encode(text, add_special_tokens=special)
            except ValueError:
                pass  # It stops at a byte that the vocabulary lacks, where the reference goes on.
        return self._reference.encode_batch_fast([text], add_special_tokens=special)[0]

    def _load_fast(self) -> Any:
        """Load fastokens, if it supports this tokenizer (BPE only) and agrees with it."""
        import fastokens

        try:
            fast = fastokens.Tokenizer.from_json_str(self._reference.to_str())
            agrees = all(
                fast.encode(text, add_special_tokens=special).ids
                == self._reference.encode(text, add_special_tokens=special).ids
                for text in TEXTS
                for special in (False, True)
            )
        except ValueError:
            return None
        if not agrees:
            return None
        fast.enable_segment_cache(_CACHE_BYTES)
        return fast
