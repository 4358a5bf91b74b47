"""Facts derived from programs: accesses, footprints, dependences, validity and matches."""
