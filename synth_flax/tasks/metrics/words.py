"""Splits text of any script into the units that metrics count."""

import regex

# These scripts put no spaces between words, so each character counts as one.
_SCRIPTS = ("Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar")
_UNSPACED = regex.compile("[" + "".join(rf"\p{{{script}}}" for script in _SCRIPTS) + r"]\p{M}*")
# Unlike `\w` in `re`, this keeps a vowel sign or an accent inside its word.
_NOT_A_WORD = regex.compile(r"[^\p{L}\p{M}\p{N}]+")


def split(text: str) -> list[str]:
    return _UNSPACED.sub(r" \g<0> ", text).split()


def without_punctuation(text: str) -> list[str]:
    return split(_NOT_A_WORD.sub(" ", text))


def mostly_unspaced(text: str) -> bool:
    return 2 * len(_UNSPACED.findall(text)) > len(split(text))
