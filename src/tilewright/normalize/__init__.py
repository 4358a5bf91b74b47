"""Rewrites a front end's flat loops into the block program that schedules start from."""
