"""The accelerator simulator, which runs and times instructions according to the machine's description."""
