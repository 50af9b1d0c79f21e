"""Rendering with Jinja directly, held equal to rendering through transformers."""

import copy

import pytest

from admission.counting.conversation import Style, prepare
from admission.counting.template import ChatTemplate
from admission.dialects import chat, messages
from admission.testing.simulator import MODEL
from tests.support import agents
from tests.support.servers import tokenizer

RESULTS = ["<b>Café</b> & 東京", '{"z": 1, "a": 2}']
HISTORIES = {
    "chat": lambda: chat.read(agents.openai_agent(RESULTS)),
    "messages": lambda: messages.read(agents.claude_code(RESULTS)),
}
TEMPLATES = {
    "as JSON": "{{ tools | tojson(indent=1) }}{% for one in messages %}"
    "{{ one.content | tojson }}{{ one.reasoning_content }}{% endfor %}",
    # It prints `thinking` for none of the probes, so they cannot show the difference.
    "late thinking": "{% for one in messages %}{{ one.content }}"
    "{% if tools and 'Café' in messages | string %}{{ one.thinking }}{% endif %}{% endfor %}",
}


@pytest.mark.parametrize("history", HISTORIES.values(), ids=HISTORIES)
@pytest.mark.parametrize("source", TEMPLATES.values(), ids=TEMPLATES)
def test_an_agents_history_is_rendered_as_transformers_does(source, history):
    pretrained = copy.copy(tokenizer(MODEL))
    pretrained.chat_template = source
    prepared = prepare(history().prompts[0], Style())
    expected = pretrained.apply_chat_template(prepared.messages, tokenize=False, **prepared.options)
    assert ChatTemplate(pretrained).render(prepared) == expected
