"""A chat as it is prepared in this process, tested against recordings of vLLM's."""

import pytest

from admission.counting.conversation import Style, prepare
from admission.counting.readers import chat, messages
from admission.testing.simulator import MODEL
from tests.support import agents
from tests.support.requests import DATA
from tests.support.servers import tokenizer, tokens


@pytest.mark.parametrize(("path", "body", "size"), agents.RENDERED.values(), ids=agents.RENDERED)
def test_an_agents_history_has_vllms_size_under_a_template_that_prints_it_all(path, body, size):
    job = (messages if path == "/v1/messages" else chat).read(body)
    prepared = prepare(job.prompts[0], Style())
    template = (DATA / "probe-template.jinja").read_text()
    options = {"chat_template": template, "tokenize": False, **prepared.options}
    assert tokens(tokenizer(MODEL).apply_chat_template(prepared.messages, **options)) == size
