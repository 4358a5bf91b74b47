"""Describes the hardware as data: memories, rates, latencies and instructions."""
