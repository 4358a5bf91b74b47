"""The tuner: sketches, search, cost model, measurement and records."""
