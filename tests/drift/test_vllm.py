"""The proxy's copies against vLLM's /render routes, hidden from it (`make test-drift`)."""

import json

import pytest
from aiohttp import web

from tests.drift import judging, known, models
from tests.drift.making import WORD, Maker
from tests.support import agents
from tests.support.proxy import ROOT
from tests.support.real import real_template, render_server

# The first two are the project's own: one prints all that it is given, and one skips a later system
# turn. glm5_3 takes parts, and expands tool references.
TEMPLATES = ("probe", "skips", "qwen3", "llama3_1", "glm5_3", "gptoss")
_SCHEMAS = ("ChatCompletionRequest", "ResponsesRequest", "AnthropicMessagesRequest")


@pytest.fixture(scope="module", params=TEMPLATES)
def vllm(request, tmp_path_factory):
    name, env, flags = request.param, None, ["--max-model-len", 8192]
    folder = tmp_path_factory.mktemp(name)
    if name == "gptoss":
        env = models.gpt_oss(folder, real_template(name))
        flags += ["--tool-call-parser", "openai"]
    elif name == "probe":
        models.with_template(folder, ROOT / "tests/data/probe-template.jinja")
        flags += ["--exclude-tools-when-tool-choice-none"]
    elif name == "skips":
        (folder / "own.jinja").write_text(models.SKIPS_LATER_SYSTEM_TURNS)
        models.with_template(folder, folder / "own.jinja")
    else:
        models.with_template(folder, real_template(name))
    environment = request.config.getoption("--drift-vllm")
    with render_server(*flags, model=folder, environment=environment, env=env) as server:
        server.name, server.folder = name, folder
        yield server


class Render:
    """The oracle."""

    def __init__(self, session, url):
        self._session, self._url = session, url
        self._latest_ids = []

    def completed(self, path, body):
        return body | {"model": "smol"} | ({"max_tokens": 2000} if path == "/v1/messages" else {})

    async def tokens(self, path, body):
        # What is asked is how long the prompt is if nothing cuts it.
        whole = {key: value for key, value in body.items() if not key.startswith("truncat")}
        async with self._session.post(f"{self._url}{path}/render", json=whole) as reply:
            if reply.status != 200:
                return None
            self._latest_ids = (await reply.json())["token_ids"]
        return len(self._latest_ids)

    async def unread(self, path, body, words):
        request = {"tokens": self._latest_ids}
        async with self._session.post(f"{self._url}/detokenize", json=request) as reply:
            return set(words) - set(WORD.findall((await reply.json())["prompt"]))


@pytest.fixture
async def as_vllm_serve(vllm, session, aiohttp_raw_server):
    """The address of the same server with no /render, and with the count_tokens that it lacks."""

    async def handle(request):
        path, payload = request.path, await request.read()
        if path.endswith("/render"):
            return web.Response(status=403)
        counts_messages = path == "/v1/messages/count_tokens"
        if counts_messages:
            path = "/v1/messages/render"
            payload = json.dumps(json.loads(payload) | {"max_tokens": 2000})
        sent = {"data": payload or None, "headers": {"Content-Type": "application/json"}}
        async with session.request(request.method, vllm.url + path, **sent) as reply:
            if counts_messages and reply.status == 200:
                return web.json_response({"input_tokens": len((await reply.json())["token_ids"])})
            return web.Response(status=reply.status, body=await reply.read())

    return f"http://127.0.0.1:{(await aiohttp_raw_server(handle)).port}"


@pytest.fixture
async def gates(vllm, as_vllm_serve, gate_for):
    """They take turns: one asks the server for every count, and one counts what it can itself."""
    if vllm.name == "gptoss":
        return [await gate_for(as_vllm_serve)]
    return [
        await gate_for(as_vllm_serve),
        await gate_for(as_vllm_serve, "--tokenizer", vllm.folder),
    ]


@pytest.mark.parametrize(("path", "schema"), list(zip(judging.APIS, _SCHEMAS, strict=True)))
async def test_the_copies(vllm, session, gates, path, schema, requests, seed):
    definitions = vllm.get("/openapi.json").json["components"]["schemas"]
    maker = Maker(definitions, f"{seed} {vllm.name}")
    oracle = Render(session, vllm.url)
    found = await judging.run(maker, {"$ref": schema}, path, gates, oracle, requests)
    judging.report(f"vLLM {vllm.get('/version').json['version']}, {vllm.name}, {path}", found)


async def test_with_the_routes_in_sight_every_count_is_exact(vllm, session, gate_for, seed):
    definitions = vllm.get("/openapi.json").json["components"]["schemas"]
    gates, oracle = [await gate_for(vllm.url)], Render(session, vllm.url)
    for path, schema in zip(judging.APIS, _SCHEMAS, strict=True):
        maker = Maker(definitions, f"{seed} in sight")
        found = await judging.run(maker, {"$ref": schema}, path, gates, oracle, 50)
        judging.report(f"With /render, {vllm.name}, {path}", found)
        assert found.outcomes["inexact"] == 0


async def test_the_agents_requests_are_exact(vllm, session, gates):
    oracle = Render(session, vllm.url)
    codex = agents.codex()
    if vllm.name == "gptoss":
        codex["tools"] = codex["tools"][:1]  # vLLM takes only plain functions for this model
    sent = agents.openai_agent(), codex, agents.claude_code()
    for path, body in zip(judging.APIS, sent, strict=True):
        truth = await oracle.tokens(path, body)
        for gate in gates:
            count = (await judging.verdict_on(gate, path, body)).count
            assert (path, count.total, count.exact) == (path, truth, True)


async def test_what_once_differed(vllm, session, gates):
    if vllm.get("/version").json["version"] < "0.36":
        pytest.skip("earlier releases lack some of these items")
    cases = [case for case in known.ON_VLLM if case.template == vllm.name]
    if not cases:
        pytest.skip("no request once differed under this template")
    oracle = Render(session, vllm.url)
    for case in cases:
        body = oracle.completed(case.path, case.body)
        truth = await oracle.tokens(case.path, body)
        assert truth, f"the server rejects {case.name}"
        for gate in gates:
            outcome = await judging.outcome_of(gate, oracle, case.path, body, truth)
            assert (case.name, outcome) == (case.name, case.outcome)
