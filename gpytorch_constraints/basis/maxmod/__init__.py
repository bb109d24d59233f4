"""MaxMod: a greedy search for the active inputs, the blocks and the knots."""
