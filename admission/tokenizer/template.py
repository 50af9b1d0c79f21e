"""Render a conversation with the tokenizer's chat template."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2.sandbox import ImmutableSandboxedEnvironment

from admission.tokenizer.conversation import Conversation, Feature, Style, Unsupported, prepare
from admission.tokenizer.probes import PROBES
from admission.tokenizer.prompts import Chat


class ChatTemplate:
    def __init__(self, pretrained: Any) -> None:
        self._pretrained = pretrained
        source = str(pretrained.chat_template)
        self.knows_developer = '"developer"' in source or "'developer'" in source
        # transformers passes a chat to the template as it is, unless it has one of these.
        self._rewritten = {Feature.OPEN_TURN, Feature.OTHER}
        if re.search(r"\bthinking\b", source):  # the name under which it repeats the reasoning
            self._rewritten.add(Feature.REASONING)
        self._shortcut = self._find_shortcut()

    def render(self, chat: Conversation) -> str:
        if self._shortcut and not chat.features & self._rewritten:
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
        """Call Jinja directly, if that agrees: the way there costs more than the rendering."""
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        # As in transformers. Jinja's own filter sorts the keys and escapes HTML.
        jinja.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
        try:
            template = jinja.from_string(self._pretrained.get_chat_template())
        except Exception:
            return None
        fixed = {**jinja.globals, **self._pretrained.special_tokens_map}
        fixed |= {"tools": None, "documents": None}

        def shortcut(chat: Conversation) -> str:
            names = {**fixed, **chat.options, "messages": chat.messages}
            return "".join(template.root_render_func(template.new_context(names, shared=True)))

        probes = (one for some in PROBES.values() for one in some if isinstance(one, Chat))
        chats = (prepare(one, Style()) for one in probes)
        agrees = all(
            _attempt(shortcut, chat) in (None, _attempt(self._render_in_full, chat))
            for chat in chats
            if not chat.features & self._rewritten
        )
        return shortcut if agrees else None


def _attempt(render: Callable[[Conversation], str], chat: Conversation) -> str | None:
    try:
        return render(chat)
    except Exception:
        return None
