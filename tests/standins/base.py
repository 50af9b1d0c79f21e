"""What every stand-in shares. Each runs on a thread of the test, which can then look inside.

A client's request can ask for a fault in its reply. The proxy forwards such a header, and sends it
with no call of its own: `X-Bill` replaces the bill, and `Accept-Encoding` has the reply compressed.
"""

import asyncio
import json
import re
import threading
from dataclasses import dataclass

from aiohttp import web

from tests.support.proxy import Endpoint, free_port

EVENTS, LINES = "text/event-stream", "application/x-ndjson"
_SEEN = web.RequestKey("seen", object)
_BILL = re.compile(r'("(?:prompt_tokens|input_tokens|prompt_eval_count|tokens_evaluated)": )\d+')


class Rejected(Exception):
    def __init__(self, message, status=400, param=None):
        super().__init__(message)
        self.status = status
        self.param = param


@dataclass
class Seen:
    method: str
    target: str
    headers: object
    body: bytes

    @property
    def path(self):
        return self.target.partition("?")[0]

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Stream:
    """Each frame is an object, or a text that is sent as it is."""

    frames: list
    content_type: str = EVENTS


def openai_reply(body, tokens, output=1, said="Canned."):
    """For chat and for completions."""
    usage = {"prompt_tokens": tokens, "completion_tokens": output, "total_tokens": tokens + output}
    choice = {"index": 0, "text": said, "finish_reason": "stop"}
    if not body.get("stream"):
        message = {"role": "assistant", "content": said}
        return {"choices": [{**choice, "message": message}], "usage": usage}
    words = [f"{word} " for word in said.split()]
    frames = [{"choices": [{"index": 0, "text": one, "delta": {"content": one}}]} for one in words]
    if (body.get("stream_options") or {}).get("include_usage"):
        frames.append({"choices": [], "usage": usage})
    return Stream([*({"id": "simulated", **frame} for frame in frames), "[DONE]"])


def responses_reply(body, tokens, output=1, said="Canned."):
    """Like Ollama's and llama.cpp's, it is `completed` even where it stopped at its limit."""
    item = {"type": "message", "content": [{"type": "output_text", "text": said}]}
    usage = {"input_tokens": tokens, "output_tokens": output}
    reply = {"status": "completed", "output": [item], "usage": usage}
    if body.get("stream"):
        return Stream([{"type": "response.completed", "response": reply}])
    return reply


def messages_reply(body, tokens, output=1, said="Canned."):
    usage = {"input_tokens": tokens, "output_tokens": output}
    if body.get("stream"):
        return Stream([{"type": "message_delta", "usage": usage}, {"type": "message_stop"}])
    content = [{"type": "text", "text": said}]
    return {"type": "message", "stop_reason": "end_turn", "role": "assistant"} | {
        "content": content,
        "usage": usage,
    }


class StandIn(Endpoint):
    """A subclass gives `pages` for GET, and `posts`, whose functions make a reply of a body."""

    # What the proxy must be told of this kind of server.
    needs = ()
    # Fields that let it cut a prompt, where it does not do so unasked.
    switches = ()
    # The routes whose reply the proxy makes of its counting calls.
    answered_by_counts = ()
    # Whether it keeps every request in `seen`.
    remembers = True

    def __init__(self, max_model_len):
        Endpoint.__init__(self, f"http://127.0.0.1:{free_port()}")
        self.max_model_len = max_model_len
        self.seen = []
        # How many prompts it has cut, or pushed out of its window.
        self.cuts = 0
        # Handlers that answer in the stand-in's place, by path.
        self.instead = {}
        # Is shown each request once its reply has been made.
        self.afterwards = lambda seen: None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._runner = None

    @property
    def flags(self):
        return ["--upstream", self.url, *self.needs]

    def restart(self, max_model_len):
        """So quickly that no probe finds it down."""
        self.max_model_len = max_model_len

    def error(self, rejected):
        return {"error": {"message": str(rejected), "code": rejected.status}}

    def received(self, path):
        return [seen for seen in self.seen if seen.path == path]

    def answer(self, path, body, status=200, content_type="application/json"):
        async def handler(request):
            raw = body if isinstance(body, bytes) else json.dumps(body).encode()
            return web.Response(body=raw, status=status, content_type=content_type)

        self.instead[path] = handler

    def answer_briefly(self, path, status, times=1):
        async def handler(request):
            if not next(left):
                del self.instead[path]
            return web.Response(status=status)

        left = reversed(range(times))
        self.instead[path] = handler

    def start(self):
        self.call(self._start())
        return self

    def stop(self):
        if self._runner:
            self.call(self._runner.cleanup())
            self._runner = None

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def handle(self, request):
        return await self.json_route(self.posts().get(request.path))(request)

    def json_route(self, answer):
        async def route(request):
            try:
                reply, status = await self._reply(request, answer), 200
            except Exception as error:
                rejected = error if isinstance(error, Rejected) else Rejected(str(error))
                reply, status = self.error(rejected), rejected.status
            if reply is None:
                reply, status = {"detail": "Not Found"}, 404
            return await self.send_back(request, reply, status)

        return route

    async def _reply(self, request, answer):
        if request.method in ("GET", "HEAD"):
            return self.pages().get(request.path)
        return answer and answer(json.loads(await request.read()))

    async def send_back(self, request, reply, status=200):
        def text(value):
            bill, dumped = request.headers.get("X-Bill"), json.dumps(value)
            return _BILL.sub(rf"\g<1>{bill}", dumped) if bill else dumped

        self.afterwards(request[_SEEN])
        streams = isinstance(reply, Stream)
        response = (
            web.StreamResponse() if streams else web.Response(text=text(reply), status=status)
        )
        response.content_type = reply.content_type if streams else "application/json"
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            response.enable_compression(web.ContentCoding.gzip)
        if streams:
            await response.prepare(request)
            for frame in reply.frames:
                said = frame if isinstance(frame, str) else text(frame)
                framed = f"data: {said}\n\n" if reply.content_type == EVENTS else f"{said}\n"
                await response.write(framed.encode())
                await asyncio.sleep(0.001)
        return response

    async def _start(self):
        async def record(request):
            body = await request.read()
            request[_SEEN] = Seen(request.method, request.raw_path, request.headers, body)
            self.seen += [request[_SEEN]] * self.remembers
            return await self.instead.get(request.path, self.handle)(request)

        app = web.Application(client_max_size=1 << 30)
        app.router.add_route("*", "/{path:(?s:.*)}", record)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            auto_decompress=False,
            shutdown_timeout=0.01,
            max_field_size=1 << 16,
            max_line_size=1 << 16,
            max_headers=256,
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start()
