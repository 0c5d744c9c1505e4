"""Where imported models are kept."""

from pathlib import Path

# Raise this when the importer's output changes meaning. Files under earlier values stay valid GGUF files.
IMPORT_FORMAT = "v1"


def imports_of(repository: str) -> Path:
    """Holds a folder for each commit. It is inside the hub's cache, so that one volume and `HF_HOME` cover both."""
    from huggingface_hub import constants

    return Path(constants.HF_HOME, "fitserve", "imported", IMPORT_FORMAT, repository.replace("/", "--"))
