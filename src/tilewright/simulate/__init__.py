"""Running the generated code of devices on the host."""
