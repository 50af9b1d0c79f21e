"""Arguments that a server hands to transformers' tokenizer, where they cut or pad the prompt."""

from admission.core.errors import Code, Refusal
from admission.core.jsonbody import JsonObject

TOKENIZER_SWITCHES = ("tokenize", "truncation", "max_length", "padding", "tokenizer_kwargs")
_OFF = (None, False, "do_not_truncate", "do_not_pad")


def check_switches(holder: JsonObject, name: str, within: str = "") -> None:
    """The server's count would be of the prompt already cut, so no switch may be on."""
    kwargs, door = holder.get(name), within + name
    if not isinstance(kwargs, dict):
        return
    switches = [name for name in ("truncation", "padding") if kwargs.get(name) not in _OFF]
    # A chat template turns truncation off unless it is asked for. A processor does not.
    cuts_by_default = door != "chat_template_kwargs" and kwargs.get("truncation") is None
    if cuts_by_default and kwargs.get("max_length") is not None:
        switches.append("max_length")
    if switches:
        raise Refusal(
            Code.TRUNCATION_REFUSED,
            f"`{door}.{switches[0]}` can cut or pad the prompt where no count sees it. "
            "Send the request without it.",
            param=f"{door}.{switches[0]}",
        )
    for inner in "tokenizer_kwargs", "text_kwargs":
        check_switches(kwargs, inner, f"{door}.")
