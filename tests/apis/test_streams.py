"""How a stream ends: held for its usage, in an error that SDKs raise, or marked as stopped."""

import asyncio
import json

import anthropic
import ollama
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from admission.apis import stops
from admission.apis.streams import ClosingEvents
from tests.standins.base import EVENTS
from tests.standins.ollama import Ollama
from tests.support.requests import CHAT, chat

TEXT = b'data: {"choices":[{"delta":{"content":"\\"finish_reason\\":\\"x"},"finish_reason":null}]}'
FINISH = b'data: {"choices":[{"finish_reason":"tool_calls"}]}'
USAGE = b'data: {"choices":[],"usage":{"prompt_tokens":%d,"completion_tokens":%d}}'
DONE = b"data: [DONE]"
SHORT = {"X-Bill": "2"}


def stream_of(*events, line_end=b"\n"):
    return b"".join(event + line_end * 2 for event in events)


@given(st.integers(1, 300), st.sampled_from([b"\n", b"\r\n"]))
def test_only_the_closing_events_are_held_however_the_stream_is_split(size, line_end):
    going = stream_of(TEXT, FINISH, TEXT, FINISH, line_end=line_end)
    closing = stream_of(FINISH, USAGE % (1, 1), DONE, line_end=line_end)
    whole, events = going + closing, ClosingEvents(one_per_line=False)
    sent = b"".join(events.feed(whole[at : at + size]) for at in range(0, len(whole), size))
    assert (sent, events.are_complete, b"".join(events.take())) == (going, True, closing)


def test_a_last_event_with_no_line_end_is_held_too():
    events = ClosingEvents(one_per_line=True)
    assert events.feed(b'{"done":false}\n{"done":true}') + events.finish() == b'{"done":false}\n'
    assert (events.are_complete, events.take()) == (True, [b'{"done":true}'])


@pytest.fixture
def server(start):
    return start.server(Ollama(512))


async def test_every_sdk_raises_on_the_error_that_ends_a_stream(serve, server):
    def read_each(url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="k", default_headers=SHORT)
        with pytest.raises(openai.APIError, match="withheld"):
            list(client.responses.create(model="smol", input="Hi", stream=True))
        counted = {"stream": True, "stream_options": {"include_usage": True}}
        with pytest.raises(openai.APIError, match="withheld"):
            list(client.chat.completions.create(**chat(), **counted))
        client = anthropic.Anthropic(base_url=url, api_key="k", default_headers=SHORT)
        with pytest.raises(anthropic.APIError, match="withheld"):
            list(client.messages.create(**chat(), max_tokens=1, stream=True))
        with pytest.raises(ollama.ResponseError, match="withheld"):
            list(ollama.Client(url, headers=SHORT).chat(**chat(), stream=True))

    proxy = await serve(server)
    await asyncio.to_thread(read_each, proxy.url)
    assert await proxy.metric("admission_count_mismatches_total") == 4


@pytest.mark.parametrize("flags", [("--on-count-mismatch", "warn"), ("--shadow",)])
async def test_two_flags_let_such_a_stream_end_as_it_would(serve, server, flags):
    proxy = await serve(server, *flags)
    reply = await proxy.post("/api/chat", chat(), SHORT)
    assert json.loads(reply.body.splitlines()[-1])["done"]
    assert await proxy.metric("admission_count_mismatches_total") == 1


@pytest.mark.parametrize("stream", [False, True])
async def test_a_response_that_stops_at_the_proxys_limit_is_incomplete(serve, server, stream):
    async def response(**limit):
        body = {"model": "smol", "input": "Hi", "stream": stream, **limit}
        parsed = json.loads((await proxy.post("/v1/responses", body)).body.removeprefix(b"data: "))
        return parsed.get("type"), parsed.get("response", parsed)

    proxy = await serve(server)
    for limit in {}, {"max_output_tokens": 4096}:
        kind, stopped = await response(**limit)
        assert kind == ("response.incomplete" if stream else None)
        assert stopped["status"] == "incomplete"
        assert stopped["incomplete_details"] == {"reason": "max_output_tokens"}
    server.answer("/v1/responses", {"status": "completed", "usage": {"output_tokens": 3}})
    assert (await response())[1]["status"] == "completed"


async def test_a_tool_call_does_not_hide_a_stop_at_the_proxys_limit(serve, server):
    proxy = await serve(server, "--default-max-tokens", 7)
    count = (await proxy.verdict(CHAT, chat()))["prompt_tokens"]
    for output, reason in (7, b"length"), (6, b"tool_calls"):
        events = stream_of(FINISH, USAGE % (count, output), DONE)
        server.answer(CHAT, events, content_type=EVENTS)
        reply = await proxy.post(CHAT, chat(stream=True))
        assert reply.body == events.replace(b"tool_calls", reason)


def test_the_name_of_an_event_follows_its_type():
    event = b'event: response.completed\ndata: {"type":"response.completed","response":{}}\n\n'
    expected = event.replace(b"completed", b"incomplete")
    assert stops.marked_event(event, stops.mark_response) == expected


@pytest.mark.parametrize("reply", [b'{"stop_reason":"%s"}', b'{"delta":{"stop_reason":"%s"}}'])
def test_a_message_is_marked_only_where_a_call_hides_the_stop(reply):
    assert stops.marked_reply(reply % b"tool_use", stops.mark_message) == reply % b"max_tokens"
    assert stops.marked_reply(reply % b"end_turn", stops.mark_message) == reply % b"end_turn"
