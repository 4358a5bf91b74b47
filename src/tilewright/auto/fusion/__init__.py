"""Rules that compute a value where it is used, so that it needs less memory or none."""
