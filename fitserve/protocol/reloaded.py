"""What a reload of the configuration did, as its route answers and its command reads it."""

from typing import Annotated

from msgspec import Meta, Struct


class Reloaded(Struct, kw_only=True):
    success: Annotated[bool, Meta(description="False if there are problems.")]
    added: Annotated[list[str], Meta(description="The names that are new.")]
    removed: list[str]
    changed: Annotated[list[str], Meta(description="The keys that have changed, a model's as `ID: KEY, KEY`.")]
    needs_restart: Annotated[list[str], Meta(description="The keys whose new values wait for a restart.")]
    problems: Annotated[list[str], Meta(description="Why a new or changed model did not load.")]
