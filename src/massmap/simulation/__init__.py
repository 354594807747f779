"""The forward model: cosmology, light cones, suites, systematic effects and surveys."""
