"""One module for each suite of simulations."""
