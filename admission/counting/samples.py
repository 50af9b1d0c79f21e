"""Awkward texts, on which two tokenizers must agree before one stands in for the other."""

TEXTS = (
    "The clerk's ledger wasn't balanced; SHE'LL recheck 1234567 entries by 09:45.",
    "  two spaces,\ttab\r\nCRLF\n\n\n   indented   \u00a0no-break\u3000wide ",
    '{"id":7,"ratio":-0.250,"tags":["a_b","C-d"],"hex":"9f86d081884c7d65"}',
    "東京は晴れ。한국어 문장, Привет, مَرْحَبًا, नमस्ते दुनिया, สวัสดี",
    "naïve cafe\u0301 ﬁn Ⅻ ½ ① 👩‍🔬 🇳🇴 🙂🙂",
    "<|im_start|>user\n<s> </s><|endoftext|> [CLS] <think>\n</think><|im_end|>",
    "=" * 70 + " " * 41 + "0" * 20 + "a" * 33,
)
