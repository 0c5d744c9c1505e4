"""Where downloads and imported models are kept. huggingface_hub is imported late, since the server does without it."""

from pathlib import Path

# Raise this when the importer's output changes meaning. Files under earlier values stay valid GGUF files.
IMPORT_FORMAT = "v1"
IMPORTS = "imported"
HEADER_SUFFIX = ".header"
UNFINISHED = ".fitserve.incomplete"


def hub_cache_folder(repository: str) -> Path:
    """The repository's folder in the cache that all of the hub's clients share."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")])).absolute()


def snapshot_folder(repository: str, commit: str) -> Path:
    return hub_cache_folder(repository) / "snapshots" / commit


def imports_folder(repository: str) -> Path:
    """Where the repository's imports are, in a folder for every commit."""
    return own_folder(IMPORTS, IMPORT_FORMAT) / repository.replace("/", "--")


def headers_folder(repository: str) -> Path:
    """Where the headers of files that were only planned are, in a folder for the latest commit."""
    return own_folder("headers") / repository.replace("/", "--")


def header_file(repository: str, commit: str, name: str) -> Path:
    return headers_folder(repository) / commit / f"{name}{HEADER_SUFFIX}"


def choice_file(repository: str) -> Path:
    """The file that records which quantization `auto` stands for."""
    return own_folder("chosen") / repository.replace("/", "--")


def pulls_file(repository: str) -> Path:
    """The file that records which commit every model was taken from, and what else that commit has."""
    return own_folder("pulled") / f"{repository.replace('/', '--')}.json"


def own_folder(*names: str) -> Path:
    """A folder of fitserve's own. It is under `HF_HOME`, so that one volume covers all that belongs to models."""
    from huggingface_hub import constants

    return Path(constants.HF_HOME, "fitserve", *names).absolute()


def imported_file(repository: str, commit: str) -> Path:
    return imports_folder(repository) / commit / f"{repository.partition('/')[2]}-Q8_0.gguf"
