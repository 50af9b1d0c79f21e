"""Render a conversation with the tokenizer's chat template."""

from collections.abc import Callable
from typing import Any

from admission.counting.conversation import Conversation, Feature, Unsupported, prepare
from admission.counting.probes import PROBES
from admission.counting.prompts import Chat

# transformers passes these to the template as they are.
_PLAIN = frozenset({Feature.CHAT, Feature.SPECIAL_TOKENS, Feature.CONTENT_PARTS})


class ChatTemplate:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        self._shortcut = self._find_shortcut()

    def render(self, chat: Conversation) -> str:
        try:
            if self._shortcut and chat.features <= _PLAIN:
                return self._shortcut(chat)
            return self._render_in_full(chat)
        except Exception as error:
            raise Unsupported(f"the chat template rejects it ({error})") from None

    def _render_in_full(self, chat: Conversation) -> str:
        return str(
            self._pretrained.apply_chat_template(chat.messages, tokenize=False, **chat.options)
        )

    def _find_shortcut(self) -> Callable[[Conversation], str] | None:
        """Call the compiled template directly: for a short chat, the way there costs the most.

        The compiler is private to transformers, so the shortcut is taken only if it agrees.
        """
        try:
            from transformers.utils.chat_template_utils import _compile_jinja_template

            template = _compile_jinja_template(self._pretrained.get_chat_template())
            fixed = {**template.globals, **self._pretrained.special_tokens_map}
            fixed |= {"tools": None, "documents": None, "add_generation_prompt": True}

            def shortcut(chat: Conversation) -> str:
                names = {**fixed, "messages": chat.messages}
                return "".join(template.root_render_func(template.new_context(names, shared=True)))

            probes = [prepare(one) for one in PROBES[Feature.CHAT] if isinstance(one, Chat)]
            agrees = all(shortcut(probe) == self._render_in_full(probe) for probe in probes)
        except Exception:
            return None
        return shortcut if agrees else None
