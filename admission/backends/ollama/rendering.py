"""Have Ollama print a prompt without running it."""

from admission.backends.ollama.models import Models
from admission.backends.ollama.native import Native, as_preflight
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject, encode

RENDER_ONLY: JsonObject = {"_debug_render_only": True}


async def render(models: Models, skeleton: Native, caller: Caller) -> str:
    """Give the text that a skeleton renders to."""
    model = await models.find(caller)
    request = as_preflight(skeleton) | RENDER_ONLY
    request["truncate"] = False
    if not skeleton.passes_think(request.get("think"), model):
        del request["think"]

    can_see = "vision" in model.capabilities
    if skeleton.path == "/api/chat":
        request.pop("images", None)  # a chat's images are read only inside a message
        for message in request["messages"]:
            _images_as_text(message, "content", can_see)
    else:
        _images_as_text(request, "prompt", can_see)

    rendered = rendered_in(await models.calls.ask(skeleton.path, encode(request), caller))
    if rendered is None:
        raise models.calls.failed(skeleton.path, "did not render the prompt")
    return rendered


def rendered_in(reply: JsonObject) -> str | None:
    """Give the rendered prompt in a reply, if it has one."""
    debug_info = reply.get("_debug_info")
    if not isinstance(debug_info, dict):
        return None
    return str(debug_info.get("rendered_template") or "")


def _images_as_text(holder: JsonObject, text_field: str, can_see: bool) -> None:
    """A skeleton's images are markers, so they go in as text, if the model can see."""
    images = holder.pop("images", None)
    if images and can_see:
        holder[text_field] = f"{holder.get(text_field) or ''} {images}"
