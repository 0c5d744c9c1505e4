"""Turn requests into tokens: admission to slots, continuous batching, and sampling."""
