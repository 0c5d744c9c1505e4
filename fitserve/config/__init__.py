"""The configuration, from flags, FITSERVE_ variables and a TOML file, in that order of precedence."""
