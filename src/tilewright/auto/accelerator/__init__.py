"""The rules for an accelerator: tiles that fit its memories, a unit for each block, and routes for the operands."""
