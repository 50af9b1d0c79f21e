"""What Ollama and llama.cpp leave out of a prompt, under real templates (`make test-unread`)."""

import pytest

from tests.support import gguf, tinymodels
from tests.support.real import FAMILIES, real_template
from tests.support.sweep import ALLOW_ALL, MAKERS, sweep
from tests.support.unread import GO, JINJA, ON_LLAMA_CPP, ON_OLLAMA, check_verdict

SEEDS = range(20)
OPENAI = [path for path in MAKERS if path.startswith("/v1/")]


@pytest.fixture(scope="module", params=gguf.OLLAMAS)
def ollama(request):
    with gguf.ollama(request.param, 4096) as server:
        for name, template in GO.items():
            gguf.create(server, name.replace(" ", "-"), template=template)
        yield server


@pytest.fixture(scope="module")
def proxies(shared, ollama):
    return shared.proxy(ollama), shared.proxy(ollama, *ALLOW_ALL)


@pytest.mark.parametrize("case", ON_OLLAMA.values(), ids=ON_OLLAMA)
def test_what_ollama_drops(proxies, case):
    template, path, body, expected = case
    body = body | {"model": template.replace(" ", "-")}
    check_verdict(proxies[0].post(f"/admission/check{path}", body).json, expected)


@pytest.mark.parametrize("path", MAKERS)
@pytest.mark.parametrize("model", ["agent", "turns", "bare"])
def test_the_sweep_on_ollama(ollama, proxies, model, path):
    outcomes = sweep(ollama, *proxies, path, SEEDS, fields={"model": model})
    print(outcomes)
    assert outcomes["read"]


@pytest.mark.parametrize("template", ["own", "two roles"])
def test_what_llama_cpp_drops(start, template):
    flags = ["--chat-template", JINJA[template]] if JINJA[template] else []
    with gguf.llama_cpp(9222, *flags) as server:
        proxy = start.proxy(server)
        for _, path, body, expected in (one for one in ON_LLAMA_CPP.values() if one[0] == template):
            check_verdict(proxy.post(f"/admission/check{path}", body).json, expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sweep_on_llama_cpp(start, family):
    flags = "--chat-template-file", real_template(family), "--ctx-size", 8192
    # It ends at once, since the server fails on an answer that is not in gpt-oss's form.
    silent = gguf.tiny(tinymodels.write_llama, (), "<|im_end|>")
    with gguf.llama_cpp(9222, *flags, model=silent) as server:
        proxies = start.proxy(server), start.proxy(server, *ALLOW_ALL)
        for path in OPENAI:
            outcomes = sweep(server, *proxies, path, SEEDS)
            print(path, outcomes)
            assert outcomes["read"]
