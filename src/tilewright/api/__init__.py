"""Defines the public names, as thin wrappers of the driver, the tuner and the reports."""
