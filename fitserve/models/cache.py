"""Where downloads and imported models are kept."""

from pathlib import Path

# Raise this when the importer's output changes meaning. Files under earlier values stay valid GGUF files.
IMPORT_FORMAT = "v1"


def downloads_of(repository: str) -> Path:
    """The repository's folder in the cache that all of the hub's clients share."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")])).absolute()


def imports_of(repository: str) -> Path:
    """Holds a folder for each commit. It is under `HF_HOME`, so that one volume covers downloads and imports."""
    from huggingface_hub import constants

    return Path(constants.HF_HOME, "fitserve", "imported", IMPORT_FORMAT, repository.replace("/", "--")).absolute()


def imported_file(repository: str, commit: str) -> Path:
    return imports_of(repository) / commit / f"{repository.partition('/')[2]}-Q8_0.gguf"
