"""Rules for any affine nest: polyhedral plans, tiles, wavefronts and index-set splitting."""
