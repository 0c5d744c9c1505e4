"""From a name to a local GGUF file: a path, a hub repository, or a model that another program downloaded."""
