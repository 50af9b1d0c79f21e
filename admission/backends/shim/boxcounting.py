"""Count the prompts of box questions. The shim reports each one whole, image and all."""

from collections.abc import Sequence
from functools import partial

from admission.apis.images import is_link
from admission.backends.shim.rendering import BoxPrompt, Shim, chat_of
from admission.core.count import Basis, Count, Slack
from admission.core.job import Caller
from admission.core.jsonbody import JsonObject
from admission.counting.calls import map_bounded
from admission.counting.remote import RemoteTokenizer

# The text around an image's slot can be tokenized otherwise once the image is in it.
IMAGE_SEAM_TOKENS = 16


async def count_boxes(
    prompts: Sequence[BoxPrompt], shim: Shim, remote: RemoteTokenizer, caller: Caller
) -> Count:
    """Count each prompt's text, and add its image, which is sent to vLLM only once."""

    async def length(prompt: BoxPrompt, image: str | None) -> int:
        messages = [_with_image(message, image) for message in prompt.messages]
        chat = chat_of(messages, prompt.max_pixels, generates=prompt.generates)
        return len(await remote.ids(chat, caller))

    text_lengths = await map_bounded(partial(length, image=None), prompts)
    image_lengths: dict[tuple[str, int | None], int] = {}
    lengths = []
    below = above = 0
    for prompt, text_length in zip(prompts, text_lengths, strict=True):
        scaled_image = prompt.image, prompt.max_pixels
        if is_link(prompt.image):
            # It is never fetched, so it is given all that the shim allows for one image.
            image_lengths[scaled_image] = shim.tokens_allowed_per_image
            below += shim.tokens_allowed_per_image + IMAGE_SEAM_TOKENS
            above += IMAGE_SEAM_TOKENS
        elif scaled_image not in image_lengths:
            image_lengths[scaled_image] = await length(prompt, prompt.image) - text_length
        lengths.append(text_length + image_lengths[scaled_image])
        if prompt.is_optional:
            below += lengths[-1]

    count = Count.of(lengths, Basis.SERVER)
    return count.within(Slack(below, above)) if below else count


def _with_image(message: JsonObject, image: str | None) -> JsonObject:
    """Copy a message with another image in its image part, or without that part."""
    if not isinstance(message["content"], list):
        return message
    parts = []
    for part in message["content"]:
        if "image_url" not in part:
            parts.append(part)
        elif image:
            parts.append(part | {"image_url": {"url": image}})
    return message | {"content": parts}
