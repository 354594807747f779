"""The built-in light cone: NFW halos on a lognormal field."""
