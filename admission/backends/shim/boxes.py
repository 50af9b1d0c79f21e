"""The prompts of box questions, which ask where a thing is in an image.

The shim makes these prompts one by one, as it gets the answers to earlier ones. So its own code is
run here against a `_Recorder`, which stands in for vLLM and keeps what it is sent. That is done
twice: the model finds a box, and then it finds none. A prompt that only the first run sends is
*optional*, and the reply's usage may or may not include it.
"""

import copy
from collections.abc import Sequence
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from admission.apis.images import tiny_image
from admission.backends.shim.rendering import BoxPrompt, Shim
from admission.core.errors import Refusal, invalid, uncountable
from admission.core.jsonbody import JsonObject

_A_BOX = '{"left": 0.25, "top": 0.25, "right": 0.75, "bottom": 0.75}'
_UNLIKELY = -100.0


def box_prompts(
    shim: Shim, boxes: JsonObject, state: Any, images: Sequence[str]
) -> tuple[BoxPrompt, ...]:
    """Give every prompt that the shim may send for some box questions."""
    _check_countable(shim)
    prompts = []
    for name, question in boxes.items():
        certain = _record(shim, {name: question}, state, images, finds_a_box=False)
        possible = _record(shim, {name: question}, state, images, finds_a_box=True)
        prompts += certain
        prompts += [prompt._replace(is_optional=True) for prompt in possible[len(certain) :]]
    return tuple(prompts)


def _check_countable(shim: Shim) -> None:
    contract = shim.file.contract
    if not shim.health.images:
        raise invalid("A box question needs an image, and this shim reads none.", "questions")
    if contract.box_mode == "hybrid":
        raise _not_counted("the box mode `hybrid` chooses its prompts by the model's answers")
    if contract.box_mode == "edges" and contract.box_scheme == "two_level":
        raise _not_counted("the box scheme `two_level` makes prompts from the model's answers")
    draws_the_box = contract.box_mode == "edges" or contract.box_confidence == "tightness"
    if draws_the_box and find_spec("PIL") is None:
        raise _not_counted("the shim's code draws the box, so install Pillow beside the proxy")


def _not_counted(why: str) -> Refusal:
    return uncountable("questions", why)


def _record(
    shim: Shim, box: JsonObject, state: Any, images: Sequence[str], *, finds_a_box: bool
) -> list[BoxPrompt]:
    """Run the shim's code for one box question."""
    # The code may draw on an image, and no client's image is decoded in the proxy.
    real_images = {tiny_image(number): image for number, image in enumerate(images)}
    recorder = _Recorder(real_images, finds_a_box)
    contract = copy.copy(shim.file.contract)
    contract.label_ids = {label: number for number, label in enumerate(contract.labels)}
    contract.max_pixels = shim.max_pixels or 0
    # These are all that the method uses of a running shim.
    running_shim = SimpleNamespace(
        c=contract, v=recorder, pool=SimpleNamespace(submit=None), check_chat=lambda: None
    )
    with shim.running_its_code("questions"):
        shim.file.module.Shim.decide_boxes(running_shim, box, state, list(real_images))
    return recorder.prompts


class _Recorder:
    """It has the two methods of the shim's vLLM client that a box question calls."""

    def __init__(self, real_images: dict[str, str], finds_a_box: bool) -> None:
        self._real_images = real_images
        self._finds_a_box = finds_a_box
        self.prompts: list[BoxPrompt] = []

    def chat_generate(
        self, messages: list[JsonObject], max_tokens: int, max_pixels: int, **options: object
    ) -> tuple[str, int]:
        self._keep(messages, max_pixels, generates=True)
        answer = _A_BOX if self._finds_a_box else ""
        return answer, 0

    def label_logprobs_chat(
        self, messages: list[JsonObject], ids: list[int], max_pixels: int
    ) -> tuple[dict[int, float], JsonObject]:
        # Edges that are each chosen further on make a box. Edges all in one spot make none.
        chosen = len(self.prompts) % len(ids) if self._finds_a_box else 0
        self._keep(messages, max_pixels, generates=False)
        return dict.fromkeys(ids, _UNLIKELY) | {ids[chosen]: 0.0}, {}

    def _keep(self, messages: list[JsonObject], max_pixels: int, *, generates: bool) -> None:
        (sent_image,) = (
            part["image_url"]["url"]
            for message in messages
            if isinstance(message["content"], list)
            for part in message["content"]
            if "image_url" in part
        )
        # Any other image is the last one with a box drawn on it, and so has the same size.
        image = self._real_images.get(sent_image) or self.prompts[-1].image
        self.prompts.append(BoxPrompt(messages, image, max_pixels, generates))
