"""Rewrites that take a front end's flat loops to the block program that schedules start from."""
