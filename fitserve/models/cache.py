"""Where downloads and imported models are kept."""

from pathlib import Path

# Raise this when the importer's output changes meaning. Files under earlier values stay valid GGUF files.
IMPORT_FORMAT = "v1"
IMPORTS = "imported"
HEADER_SUFFIX = ".header"
UNFINISHED = ".fitserve.incomplete"


def downloads_of(repository: str) -> Path:
    """The repository's folder in the cache that all of the hub's clients share."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")])).absolute()


def imports_of(repository: str) -> Path:
    """Holds a folder for each commit."""
    return own_folder(IMPORTS, IMPORT_FORMAT) / repository.replace("/", "--")


def headers_of(repository: str) -> Path:
    """Holds a folder for the latest commit that was planned."""
    return own_folder("headers") / repository.replace("/", "--")


def choice_of(repository: str) -> Path:
    """Holds the name of the file that `auto` stands for."""
    return own_folder("chosen") / repository.replace("/", "--")


def pulls_of(repository: str) -> Path:
    """Holds which commit each file was taken from, and what else that commit has."""
    return own_folder("pulled") / f"{repository.replace('/', '--')}.json"


def own_folder(*names: str) -> Path:
    """Under `HF_HOME`, so that one volume covers all that belongs to models."""
    from huggingface_hub import constants

    return Path(constants.HF_HOME, "fitserve", *names).absolute()


def imported_file(repository: str, commit: str) -> Path:
    return imports_of(repository) / commit / f"{repository.partition('/')[2]}-Q8_0.gguf"
