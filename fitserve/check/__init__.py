"""Try fitserve's assumptions on real devices, for `fitserve check`."""
