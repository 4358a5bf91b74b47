"""Each operator once, as a formula, as loops, or in terms of other operators."""
