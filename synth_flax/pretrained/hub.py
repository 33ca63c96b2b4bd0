"""Names of the form `hf:NAME` or `hf:NAME@REVISION`, their download, and a model's origin."""

import os
import re
from typing import Any

import yaml
from etils import epath

from synth_flax.errors import UserError
from synth_flax.storage import files
from synth_flax.storage.exports import CARD

PREFIX = "hf:"
# The key for a base model's licence in the header of our cards. `license` is the publisher's own.
BASE_LICENCE = "base_model_license"
_HEADER = re.compile(r"\s*---\r?\n(.*?)\n---", re.DOTALL)

TESTED = {
    "google-t5/t5-small": "T5, 61M parameters, trained on translation, GLUE and SuperGLUE",
    "google/flan-t5-small": "Gated and untied T5, 77M, trained on instructions",
    "distilbert/distilgpt2": "GPT-2, distilled to 82M",
    "openai-community/gpt2": "GPT-2, 124M",
    "HuggingFaceTB/SmolLM2-135M": "Llama, 135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "Llama, 135M, trained to chat",
    "google-bert/bert-base-uncased": "BERT, 110M",
    "FacebookAI/roberta-base": "RoBERTa, 125M",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "DistilBERT, 67M, for sentiment",
}


def absolute_model(name: str) -> str:
    """The name as it would be given from any working folder."""
    return name if name.startswith(PREFIX) else os.fspath(files.absolute(name))


def download(name: str, patterns: list[str]) -> files.Path:
    """The folder in Hugging Face's cache that has the matching files."""
    from huggingface_hub import errors, snapshot_download, utils  # Slow to import.

    class Bar(utils.tqdm):
        """The library draws its bar of files even where there is no terminal."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **{"disable": None} | options)

    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    try:
        folder = snapshot_download(
            repository, revision=revision or None, allow_patterns=patterns, tqdm_class=Bar
        )
    except errors.HFValidationError:
        raise UserError(f"{name} is not a model's name; write hf:OWNER/NAME, or a path") from None
    except errors.LocalEntryNotFoundError as error:
        raise UserError(
            f"{name} is not cached, and the Hugging Face Hub cannot be reached; "
            "open it once with a network, or give a local folder"
        ) from error
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"the Hugging Face Hub answered {error.response.status_code} for {name}; "
            "check the name, and set HF_TOKEN if it is private or gated"
        ) from error
    return files.absolute(folder)


def read_origin(name: str, folder: epath.Path) -> dict[str, str]:
    """The `base_model` and `base_licence` of a Hugging Face folder, where they are known."""
    header = _card_header(folder)
    own, passed_on = header.get("license_name") or header.get("license"), header.get(BASE_LICENCE)
    base: str | None
    if name.startswith(PREFIX):
        base, licence = name.removeprefix(PREFIX).partition("@")[0], own or passed_on
    elif BASE_LICENCE in header:  # Our own export passes its origin on.
        base, licence = header.get("base_model"), passed_on
    else:  # An export names none of its owner's paths, so this base model has no name.
        base, licence = None, own
    names = licence if isinstance(licence, list) else [licence]
    found = {"base_model": base, "base_licence": ", ".join(x for x in names if isinstance(x, str))}
    return {key: value for key, value in found.items() if value and isinstance(value, str)}


def _card_header(folder: epath.Path) -> dict[str, Any]:
    """A model opens even if its card is absent or broken."""
    try:
        match = _HEADER.match((folder / CARD).read_bytes().decode("utf-8-sig"))
        header = match and yaml.safe_load(match[1])
    except (OSError, ValueError, yaml.YAMLError):
        return {}
    return header if isinstance(header, dict) else {}
