"""A request for any route that runs a prompt, around one text."""

from tests.support.requests import chat, decision

_LIMITS = {"/responses": "max_output_tokens", "/completion": "n_predict"}
# By the end of the path. The first that matches is used.
_BODIES = {
    "/batch": lambda text: chat(messages=[chat(text)["messages"]]),
    "/chat/completions": chat,
    "/api/chat": chat,
    "/messages": chat,
    "/responses": lambda text: {"input": text},
    "/api/embeddings": lambda text: {"prompt": text},
    "/v2/embed": lambda text: {"texts": [text]},
    **dict.fromkeys(("/completions", "/completion", "/generate"), lambda text: {"prompt": text}),
    **dict.fromkeys(
        ("/embeddings", "/embed", "/pooling", "/classify", "/invocations"),
        lambda text: {"input": text},
    ),
    "/rerank": lambda text: {"query": "a", "documents": [text]},
    "/score": lambda text: {"queries": "a", "documents": [text]},
    **dict.fromkeys(("/systemone", "/decisions"), decision),
}
_GENERATING = ("/completions", "/completion", "/chat", "/generate", "/messages", "/responses")


def runs_a_prompt(path):
    return path.endswith(tuple(_BODIES))


def generates(path):
    return path.endswith(_GENERATING)


def request_for(path, text, *, limit=1, stream=False, switches=()):
    body = {"model": "smol"} | next(make for end, make in _BODIES.items() if path.endswith(end))(
        text
    )
    if generates(path):
        body |= {
            "stream": stream,
            **({"stream_options": {"include_usage": True}} if stream else {}),
        }
        name = next((name for end, name in _LIMITS.items() if path.endswith(end)), "max_tokens")
        if limit:
            body |= {"options": {"num_predict": limit}} if "/api/" in path else {name: limit}
    return body | dict(switches)
