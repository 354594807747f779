"""What a study simulates: the forward model, the priors and the realisations."""
