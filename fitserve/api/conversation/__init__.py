"""The core under every dialect: from one neutral conversation to one stream of events."""
