"""Have Ollama print a prompt without running it."""

from admission.backends.ollama.models import Models
from admission.backends.ollama.native import Native, as_preflight
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode


async def render(models: Models, prompt: Native, caller: Caller) -> str:
    model = await models.find(caller)
    asked: JsonObject = as_preflight(prompt) | {"truncate": False, "_debug_render_only": True}
    if not prompt.passes_think(asked.get("think"), model):
        del asked["think"]
    # A skeleton's images are markers, so they go in as text, if the model can see.
    holders = [one for one in (asked, *(asked.get("messages") or ())) if isinstance(one, dict)]
    for holder in holders[prompt.path == "/api/chat" :]:
        images, field = holder.pop("images", None), "prompt" if holder is asked else "content"
        if images and "vision" in model.capabilities:
            holder[field] = f"{holder.get(field) or ''} {images}"
    asked.pop("images", None)
    if (text := rendered_in(await models.calls.ask(prompt.path, encode(asked), caller))) is None:
        raise models.calls.failed(prompt.path, "did not render the prompt")
    return text


def rendered_in(reply: JsonObject) -> str | None:
    shown = reply.get("_debug_info")
    return str(shown.get("rendered_template") or "") if isinstance(shown, dict) else None
