"""Arguments that a server hands to transformers' tokenizer, where they cut or pad the prompt."""

from admission.core.errors import Code, Refusal
from admission.core.jsonbody import JsonObject

TOKENIZER_SWITCHES = ("tokenize", "truncation", "max_length", "padding", "tokenizer_kwargs")
_OFF = (None, False, "do_not_truncate", "do_not_pad")


def check_switches(holder: JsonObject, name: str, within: str = "") -> None:
    """Raise if the arguments in the field `name` would cut or pad, which no count would show."""
    arguments = holder.get(name)
    if not isinstance(arguments, dict):
        return
    path = within + name
    switches_on = [key for key in ("truncation", "padding") if arguments.get(key) not in _OFF]
    # A chat template turns truncation off unless it is asked for. A processor does not.
    cuts_by_default = path != "chat_template_kwargs" and arguments.get("truncation") is None
    if cuts_by_default and arguments.get("max_length") is not None:
        switches_on.append("max_length")
    if switches_on:
        param = f"{path}.{switches_on[0]}"
        raise Refusal(
            Code.TRUNCATION_REFUSED,
            f"`{param}` can cut or pad the prompt where no count sees it. "
            "Send the request without it.",
            param=param,
        )
    for inner in "tokenizer_kwargs", "text_kwargs":
        check_switches(arguments, inner, f"{path}.")
