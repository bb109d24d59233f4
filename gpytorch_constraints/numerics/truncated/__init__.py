"""The standard normal distribution on a polytope: exact draws, and the probability of the polytope."""
