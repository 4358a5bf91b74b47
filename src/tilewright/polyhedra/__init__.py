"""Exact questions about sets of integer points. The only package that imports islpy."""
