"""Likelihoods and posteriors from a table of simulations, with no knowledge of maps.

A node is a simulated cosmology, a tile is one patch of the survey, and a row is the data vector of
one simulated map of one tile. Rows of one realisation (`SimulationTable.sky`) share random numbers.
Summaries are the entries of a data vector after any compression. A covariance set is a separate
set of simulations, of which only the covariance is used. The paper is Tersenov et al. (2025).
"Tuned constants" in docs/inference.md describes the benchmark that comments here cite.
"""
