"""From blocks to flat loops over flat storage."""
