"""Searches for faster schedules by measuring candidates."""
