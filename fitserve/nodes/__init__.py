"""Use the devices of other machines, and offer this one's."""
