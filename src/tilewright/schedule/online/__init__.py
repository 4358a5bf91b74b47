"""The rewrite that runs a maximum and the sums that depend on it in one pass, known as online softmax."""
