"""Render a conversation with the tokenizer's chat template."""

from collections.abc import Callable
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from admission.counting.conversation import Conversation, Feature, Style, Unsupported, prepare
from admission.counting.probes import PROBES
from admission.counting.prompts import Chat

# transformers passes these to the template as they are.
_PLAIN = frozenset({Feature.CHAT, Feature.SPECIAL_TOKENS, Feature.CONTENT_PARTS})


class ChatTemplate:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        source = str(pretrained.chat_template)
        self.knows_developer = '"developer"' in source or "'developer'" in source
        self._shortcut = self._find_shortcut()

    def render(self, chat: Conversation) -> str:
        if self._shortcut and chat.features <= _PLAIN:
            try:
                return self._shortcut(chat)
            except Exception:
                pass  # It may call one of the helpers that only transformers gives a template.
        try:
            return self._render_in_full(chat)
        except Exception as error:
            raise Unsupported(f"the chat template rejects it ({error})") from None

    def _render_in_full(self, chat: Conversation) -> str:
        return str(
            self._pretrained.apply_chat_template(chat.messages, tokenize=False, **chat.options)
        )

    def _find_shortcut(self) -> Callable[[Conversation], str] | None:
        """Call Jinja directly, if that agrees: for a short chat, the way there costs the most."""
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # transformers has its own, which writes other text. Using this one must fail.
        jinja.filters["tojson"] = _not_the_same_filter
        try:
            template = jinja.from_string(self._pretrained.get_chat_template())
            fixed = {**jinja.globals, **self._pretrained.special_tokens_map}
            fixed |= {"tools": None, "documents": None, "add_generation_prompt": True}

            def shortcut(chat: Conversation) -> str:
                names = {**fixed, "messages": chat.messages}
                return "".join(template.root_render_func(template.new_context(names, shared=True)))

            chats = [one for one in PROBES[Feature.CHAT] if isinstance(one, Chat)]
            probes = [prepare(one, Style()) for one in chats]
            agrees = all(shortcut(probe) == self._render_in_full(probe) for probe in probes)
        except Exception:
            return None
        return shortcut if agrees else None


def _not_the_same_filter(*arguments: object, **options: object) -> str:
    raise Unsupported
