"""The parts of `fit_mll`."""
