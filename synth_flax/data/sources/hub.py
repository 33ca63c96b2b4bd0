"""A data set's files on the Hugging Face Hub, read over the network with no copy on disk."""

import contextlib
import dataclasses
import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import Any

from synth_flax.data.records import listed
from synth_flax.errors import UserError

HUB_PREFIX = "hf:"
_SOURCE = re.compile(
    r"hf:(?://datasets/)?(?P<repository>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<files>.*))?"
)
_LEADING_FOLDERS = re.compile(r"(?:[^*?[/]*/)*")


@dataclasses.dataclass(frozen=True)
class HubFile:
    """`version` is the hash of the content, so a commit that leaves the file alone keeps it."""

    repository: str
    commit: str
    path: str
    size: int
    version: str

    def __str__(self) -> str:
        return f"{HUB_PREFIX}{self.repository}/{self.path}"

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @contextlib.contextmanager
    def open(self, mode: str) -> Iterator[Any]:
        from huggingface_hub import HfFileSystem  # Slow to import.

        address = f"datasets/{self.repository}@{self.commit}/{self.path}"
        with _asking_hub(str(self)), HfFileSystem().open(address, mode, size=self.size) as file:
            yield file


def list_hub_files(source: str) -> list[HubFile]:
    """The files that `hf:OWNER/NAME/GLOB` names, all at one commit."""
    from huggingface_hub import HfApi, RepoFile, errors

    parsed = _SOURCE.fullmatch(source)
    if not parsed:
        raise UserError(
            f"{source}: write hf:OWNER/NAME/FILES, such as hf:allenai/c4/en/c4-validation.*.json.gz"
        )
    repository, pattern, api = parsed["repository"], parsed["files"] or "", HfApi()
    folder = _LEADING_FOLDERS.findall(pattern)[0]
    is_deep = "/" in pattern.removeprefix(folder) or "**" in pattern
    with _asking_hub(source):
        commit = str(api.dataset_info(repository, revision=parsed["revision"], expand=["sha"]).sha)
        options: dict[str, Any] = {"repo_type": "dataset", "revision": commit, "recursive": is_deep}
        try:
            entries = list(api.list_repo_tree(repository, folder.rstrip("/") or None, **options))
        except errors.EntryNotFoundError:
            raise UserError(f"{source}: the data set has no folder {folder}") from None
    found = [
        HubFile(repository, commit, entry.path, entry.size, entry.blob_id)
        for entry in entries
        if isinstance(entry, RepoFile) and _matches(entry.path.split("/"), pattern.split("/"))
    ]
    if not found:
        present = listed(entry.path + "/" * (not isinstance(entry, RepoFile)) for entry in entries)
        raise UserError(
            f"{source} names no file; write hf:{repository}/FILES with a path or a glob. "
            f"The data set has {present}"
        )
    return sorted(found, key=str)


def _matches(names: Sequence[str], patterns: Sequence[str]) -> bool:
    """As a glob on disk does: `*` stays within a folder, and passes over hidden files."""
    if not names or not patterns:
        return not names and list(patterns) in ([], ["**"])
    if patterns[0] == "**":
        goes_deeper = not names[0].startswith(".") and _matches(names[1:], patterns)
        return goes_deeper or _matches(names, patterns[1:])
    is_hidden = names[0].startswith(".") and not patterns[0].startswith(".")
    is_match = not is_hidden and fnmatch.fnmatchcase(names[0], patterns[0])
    return is_match and _matches(names[1:], patterns[1:])


@contextlib.contextmanager
def _asking_hub(source: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        advice = "; check the name, and set HF_TOKEN if it is private or gated" * (status < 429)
        raise UserError(f"the Hugging Face Hub answered {status} for {source}{advice}") from None
    except errors.HFValidationError as error:
        raise UserError(f"{source}: {error}") from None
    # The Hub's library has changed its HTTP client before, so we go by the one that it names.
    except (errors.OfflineModeIsEnabled, errors.HTTPError) as error:
        raise UserError(
            f"{source}: the Hugging Face Hub cannot be reached ({error}); without a network, "
            "download the files and name them by their path"
        ) from None
