"""How getting a model fails."""


class ModelError(Exception):
    """A model cannot be had. The message is one line with the cause and the fix."""


class ChoiceNeededError(ModelError):
    """No quantization has been chosen for `org/repo:auto`. That takes plans, which only a worker can make."""


class LargeDownloadError(ModelError):
    """A model is over the size that the caller allowed, and nothing of it has been downloaded."""

    def __init__(self, file: str, size: int) -> None:
        super().__init__(f"{file} is large")
        self.file = file
        self.size = size
