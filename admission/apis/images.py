"""Images as a request holds them: a data URI, bare base64, or a link."""

import base64
import re

# A PNG of one pixel. Decoders ignore what follows its end.
_ONE_PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
)
_DATA_URI = re.compile(r"\s*data:image/[\w.+-]+;base64,", re.IGNORECASE)
_LINK = re.compile(r"\s*https?://", re.IGNORECASE)
# Base64 is one unbroken run, or full lines and then a last one.
_ONLY_BASE64 = re.compile(r"(?:\S{60,120}\r?\n)*+\S*+")
# So many characters of base64 tell an image from any ordinary text.
_OPENING_CHARS = 32
_URL_SAFE_TO_STANDARD = str.maketrans("-_", "+/")


def is_data_uri(text: str) -> bool:
    return _DATA_URI.match(text) is not None


def is_link(text: str) -> bool:
    return _LINK.match(text) is not None


def base64_of(image: str) -> str:
    """Give an inline image's base64, without the head of its data URI."""
    head = _DATA_URI.match(image)
    start = head.end() if head else 0
    return image[start:].strip()


def opening_of(image: str) -> str:
    """Give the start of an inline image, which stays the same when its base64 is written anew."""
    start = base64_of(image[: 8 * _OPENING_CHARS])
    return start[:_OPENING_CHARS].translate(_URL_SAFE_TO_STANDARD)


def has_words_after_it(image: str) -> bool:
    """Whether text follows an inline image. A lenient decoder takes it for more of the image."""
    return _ONLY_BASE64.fullmatch(base64_of(image)) is None


def tiny_image(number: int) -> str:
    """Make a valid image as a data URI, which differs for each number."""
    content = _ONE_PIXEL + str(number).encode()
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"
