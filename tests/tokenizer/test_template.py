"""Rendering in-process, held equal to transformers' rendering and to recordings of vLLM's."""

import copy

import pytest

from admission.backends.vllm.readers import chat, messages
from admission.testing.simulator import MODEL
from admission.tokenizer.conversation import Feature, Style, prepare
from admission.tokenizer.template import ChatTemplate
from tests.support import agents
from tests.support.requests import DATA
from tests.support.servers import tokenizer, tokens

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


@pytest.mark.parametrize(("path", "body", "size"), agents.RENDERED.values(), ids=agents.RENDERED)
def test_an_agents_history_has_vllms_size_under_a_template_that_prints_it_all(path, body, size):
    pretrained = copy.copy(tokenizer(MODEL))
    pretrained.chat_template = (DATA / "probe-template.jinja").read_text()
    job = (messages if path == "/v1/messages" else chat).read(body)
    prepared = prepare(job.prompts[0], Style())
    assert Feature.OTHER not in prepared.features
    assert tokens(ChatTemplate(pretrained).render(prepared)) == size
