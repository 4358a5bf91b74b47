"""The text, the estimates and the pictures in a kernel's report."""
