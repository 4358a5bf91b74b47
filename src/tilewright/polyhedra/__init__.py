"""Answers exact questions about sets of integer points. This is the only package that imports islpy."""
